"""`AudioClassifier`: batches, recordings of any length, and runs on disk."""

import copy
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import safetensors.torch
import soundfile
import soxr
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio.backbones.families import FAMILIES
from congater_audio.backbones.loading import load_backbone
from congater_audio.classifier import AudioClassifier
from congater_audio.errors import InputError
from congater_audio.wrapper.embedding import embed
from congater_audio.wrapper.wrapping import unwrap
from tests.backbones.tiny_models import AST, LABELS, WITH_CLASSIFIER, noise, tiny_classifier

KINDS = ["passt-mini", *FAMILIES, *(f"fine-tuned {model_type}" for model_type in WITH_CLASSIFIER)]
LENGTHS = [9000, 6000, 100, 9000, 6001]


@pytest.fixture
def classifier(tmp_path):
    return tiny_classifier(tmp_path, "passt-mini")


def edit_run(folder, change):
    content = json.loads((folder / "run.json").read_text())
    change(content)
    (folder / "run.json").write_text(json.dumps(content))


@pytest.mark.parametrize("kind", KINDS)
def test_each_clip_gets_its_own_result_whatever_the_padding(tmp_path, kind):
    classifier = tiny_classifier(tmp_path, kind)
    waveforms = noise(5, 9000)
    omega = torch.tensor([0.0, 1.0, 0.3, 0.6, 0.9])
    with classifier.use_omega(device=omega):
        logits, embeddings = embed(classifier, waveforms, torch.tensor(LENGTHS))
    for row, length in enumerate(LENGTHS):
        with classifier.use_omega(device=omega[row].item()):
            alone = embed(classifier, waveforms[row : row + 1, :length])
        assert_close((logits[row], embeddings[row]), (alone[0][0], alone[1][0]), atol=1e-4, rtol=1e-4)


def test_backbone_runs_once_for_each_feature_shape_after_all_front_end_calls(classifier):
    calls = []
    classifier.frontend.register_forward_hook(lambda _, args, __: calls.append(("frontend", len(args[0]))))
    classifier.backbone.register_forward_hook(lambda _, args, __: calls.append(("backbone", len(args[0]))))
    classifier(noise(5, 9000), LENGTHS)
    assert calls == [("frontend", n) for n in (2, 1, 1, 1)] + [("backbone", n) for n in (2, 2, 1)]


@pytest.mark.parametrize("kind", ["passt-mini", "whisper"])
def test_similar_lengths_run_together_and_each_as_if_alone(tmp_path, kind):
    classifier = tiny_classifier(tmp_path, kind).eval()
    calls = []
    classifier.set_omega(device=0.7)
    lengths = list(range(13_000, 26_000, 333))
    waveforms = noise(len(lengths), lengths[-1])
    alone = torch.cat([classifier(clip[None, :length]) for clip, length in zip(waveforms, lengths, strict=True)])
    classifier.backbone.register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(classifier(waveforms, lengths), alone, atol=2e-5, rtol=1e-4)
    assert len(calls) <= 6


def test_gradients_reach_the_gates_through_groups(classifier):
    classifier.set_omega(device=1.0)
    waveforms = noise(5, 9000)
    gates = classifier.gate_parameters("device")
    together = torch.autograd.grad(classifier(waveforms, LENGTHS).sum(), gates)
    alone = sum(classifier(waveforms[row : row + 1, :length]).sum() for row, length in enumerate(LENGTHS))
    assert_close(together, torch.autograd.grad(alone, gates), atol=1e-4, rtol=1e-3)


def test_unwrapped_backbone_gives_the_result_of_omega_zero(classifier, tmp_path):
    waveforms = noise(5, 9000)
    expected = embed(classifier, waveforms, LENGTHS)
    unwrap(classifier)
    assert_close(embed(classifier, waveforms, LENGTHS), expected, atol=0, rtol=0)
    classifier.save_pretrained(tmp_path / "run")
    assert_close(AudioClassifier.from_pretrained(tmp_path / "run")(waveforms, LENGTHS), expected[0])
    with pytest.raises(InputError, match="no gates"):
        classifier.set_omega(device=1.0)


def test_without_labels_it_embeds_and_refuses_to_predict(tmp_path):
    tiny_classifier(tmp_path / "model", "whisper", None).save_pretrained(tmp_path / "run")
    classifier = AudioClassifier.from_pretrained(tmp_path / "run")
    output, embedding = embed(classifier, noise(5, 9000), LENGTHS)
    assert (classifier.task, output.shape) == ("embedding", (5, 16))
    assert torch.equal(output, embedding)
    with pytest.raises(InputError, match="no labels"):
        classifier.predict(noise(9000), sample_rate=16_000)


@pytest.mark.parametrize("kind", ["passt-mini", "whisper", "fine-tuned wav2vec2"])
def test_compiles_as_one_graph_for_every_nonzero_omega(tmp_path, kind):
    classifier = tiny_classifier(tmp_path, kind)
    waveforms = noise(2, 8000)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(classifier, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for omega in (0.3, 0.9):
        classifier.set_omega(device=omega)
        assert_close(compiled(waveforms), classifier(waveforms))
    assert len(graphs) == 1


def test_cast_to_bfloat16_keeps_the_front_end_exact(classifier):
    waveforms = noise(2, 8000)
    narrow = copy.deepcopy(classifier).to(torch.bfloat16)
    assert torch.equal(narrow.frontend(waveforms), classifier.frontend(waveforms))
    assert_close(narrow(waveforms).float(), classifier(waveforms), atol=0.05, rtol=0)


def test_threads_predict_with_their_own_omega(classifier):
    def scores_at(omega):
        with classifier.use_omega(device=omega):
            return classifier.predict(noise(6000), sample_rate=32_000)[0].scores["dog"]

    omegas = [0.0, 0.5, 1.0] * 4
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(scores_at, omegas))
    assert threaded == pytest.approx([scores_at(omega) for omega in omegas])
    assert len({round(score, 4) for score in threaded}) == 3


@pytest.mark.parametrize(
    ("waveforms", "lengths", "cause"),
    [
        (torch.zeros(8000), None, r"\[batch, samples\]"),
        (torch.zeros(1, 8000).numpy(), None, "must be a tensor"),
        (torch.zeros(1, 8000, dtype=torch.int16), None, "floats"),
        (torch.zeros(1, 400_000), None, "12.50 s is too long"),
        (torch.zeros(2, 8000), [8000], "2 whole numbers"),
        (torch.zeros(2, 8000), [1.0, 0.5], "whole numbers"),
        (torch.zeros(2, 8000), [8000, 0], "from 1 to"),
        (torch.zeros(2, 8000), [8001, 5], "from 1 to"),
    ],
)
def test_bad_batches_are_refused(classifier, waveforms, lengths, cause):
    with pytest.raises(InputError, match=cause):
        classifier(waveforms, lengths)


def test_mismatched_parts_are_refused(classifier):
    with pytest.raises(InputError, match="sample_rate"):
        AudioClassifier(nn.Identity(), classifier.backbone, LABELS)
    with pytest.raises(InputError, match="window_seconds"):
        AudioClassifier(classifier.frontend, classifier.backbone, LABELS, window_seconds=float("nan"))
    with pytest.raises(InputError, match="3 logits for 2 labels"):
        AudioClassifier(classifier.frontend, classifier.backbone, ["a", "b"])(noise(1, 8000))
    with classifier.use_omega(device=torch.ones(6)), pytest.raises(InputError, match="6 values for 5 clips"):
        classifier(noise(5, 9000), LENGTHS)


def test_long_audio_scores_are_the_length_weighted_mean_of_its_windows(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("congater_audio.data.windows._BATCH_WINDOWS", 8)
    classifier.window_seconds = 0.25
    waveform = noise(86_000) * torch.linspace(0.01, 3, 86_000)
    soundfile.write(tmp_path / "long.wav", waveform.numpy(), 32_000, subtype="FLOAT")
    expected = sum(classifier(window[None]).softmax(1)[0] * len(window) for window in waveform.split(8000)) / 86_000
    batch_sizes = []
    classifier.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    for prediction in classifier.predict([tmp_path / "long.wav", waveform.numpy()], sample_rate=32_000):
        assert prediction.scores == pytest.approx(dict(zip(LABELS, expected.tolist(), strict=True)), abs=1e-5)
        assert (prediction.label, prediction.tags) == (LABELS[expected.argmax()], [])
    assert batch_sizes == [8, 8, 6]


def test_like_lengths_run_together_and_results_keep_the_given_order(classifier, monkeypatch):
    monkeypatch.setattr("congater_audio.data.windows._BATCH_WINDOWS", 2)
    clips = [noise(size) for size in (6000, 9000, 6000, 9000)]
    omega = torch.tensor([0.0, 0.3, 0.6, 1.0])
    expected = []
    for clip, value in zip(clips, omega, strict=True):
        with classifier.use_omega(device=float(value)):
            expected.append(classifier.embed(clip, sample_rate=32_000)[0])
    lengths = []
    classifier.register_forward_pre_hook(lambda _, args: lengths.append(args[1]))
    with classifier.use_omega(device=omega):
        torch.testing.assert_close(
            classifier.embed(clips, sample_rate=32_000), torch.stack(expected), atol=1e-5, rtol=1e-4
        )
    assert lengths == [[9000, 9000], [6000, 6000]]


def test_predict_takes_one_item_at_any_rate(classifier, tmp_path):
    stereo = noise(4000, 2).numpy()
    soundfile.write(tmp_path / "clip.wav", stereo, 8000, subtype="FLOAT")
    expected = classifier(torch.from_numpy(soxr.resample(stereo.mean(1), 8000, 32_000))[None]).softmax(1)[0].tolist()
    for item in (str(tmp_path / "clip.wav"), tmp_path / "clip.wav", stereo, torch.from_numpy(stereo.T)):
        (prediction,) = classifier.predict(item, sample_rate=8000)
        assert list(prediction.scores.values()) == pytest.approx(expected, abs=1e-4)
    assert classifier.predict([]) == []


def test_predict_gives_each_recording_its_own_omega(classifier):
    classifier.window_seconds = 0.25
    clip = noise(20_000)
    with classifier.use_omega(device=torch.tensor([0.0, 1.0])):
        off, on = classifier.predict([clip, clip], sample_rate=32_000)
    assert off.scores == pytest.approx(classifier.predict(clip, sample_rate=32_000)[0].scores, abs=1e-5)
    classifier.set_omega(device=1.0)
    assert on.scores == pytest.approx(classifier.predict(clip, sample_rate=32_000)[0].scores, abs=1e-5)


def test_tags_are_the_labels_over_one_half(tmp_path):
    classifier = tiny_classifier(tmp_path, "passt-mini", multi_label=True)
    logits = torch.tensor([0.5, -1.0, 2.0])
    classifier.backbone.head[1].weight.data.zero_()
    classifier.backbone.head[1].bias.data = logits
    (prediction,) = classifier.predict(torch.zeros(10), sample_rate=32_000)
    assert (prediction.label, prediction.tags) == ("bell", ["bell", "dog"])
    assert list(prediction.scores.values()) == pytest.approx(logits.sigmoid().tolist())


def test_predict_runs_in_eval_mode_and_restores_each_modules_mode(classifier):
    expected = classifier.predict(noise(8000), sample_rate=32_000)
    classifier.backbone.patchout_freq = 6
    classifier.train().backbone.head.eval()
    assert classifier.predict(noise(8000), sample_rate=32_000) == expected
    assert (classifier.backbone.training, classifier.backbone.head.training) == (True, False)


@pytest.mark.parametrize(
    ("item", "cause"), [(noise(8000), "sample_rate=16000"), ([0.1, 0.2], "no recording"), ("absent.wav", "missing")]
)
def test_predict_refuses_what_is_no_recording(classifier, item, cause):
    with pytest.raises(InputError, match=cause):
        classifier.predict(item)


@pytest.mark.parametrize("kind", KINDS)
def test_run_is_self_contained(tmp_path, kind):
    metadata = {"seen": {"device": ["a", "é"]}}
    classifier = tiny_classifier(tmp_path / "model", kind, multi_label=True, window_seconds=0.5, metadata=metadata)
    classifier.set_omega(device=0.7)
    classifier.save_pretrained(tmp_path / "run")
    shutil.rmtree(tmp_path / "model", ignore_errors=True)
    random_state = torch.get_rng_state()
    loaded = AudioClassifier.from_pretrained(tmp_path / "run")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (loaded.labels, loaded.multi_label, loaded.window_seconds, loaded.metadata) == (LABELS, True, 0.5, metadata)
    assert (loaded.get_omega(), type(loaded.backbone)) == ({"device": 0.7, "place": 0.0}, type(classifier.backbone))
    assert not any(module.training for module in loaded.modules())
    assert_close(loaded(noise(2, 8000)), classifier(noise(2, 8000)), atol=1e-6, rtol=1e-6)


def test_loaded_run_can_be_saved_over_itself(classifier, tmp_path):
    classifier.save_pretrained(tmp_path / "run")
    loaded = AudioClassifier.from_pretrained(tmp_path / "run")
    loaded.set_omega(place=0.4)
    loaded.save_pretrained(tmp_path / "run")
    files = sorted(path.name for path in (tmp_path / "run").iterdir())
    assert files == ["gates.json", "gates.safetensors", "model.safetensors", "run.json"]
    assert AudioClassifier.from_pretrained(tmp_path / "run").get_omega() == {"device": 0.0, "place": 0.4}


def test_run_loads_from_a_hub_id(classifier, tmp_path, monkeypatch):
    classifier.save_pretrained(tmp_path / "run")
    asked = []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda repo, revision, **_: asked.append((repo, revision)) or tmp_path / "run",
    )
    assert AudioClassifier.from_pretrained("someone/run", revision="v2").labels == LABELS
    assert asked == [("someone/run", "v2")]


def test_ast_run_with_the_older_tensor_names_loads(tmp_path):
    classifier = tiny_classifier(tmp_path / "model", f"fine-tuned {AST}")
    classifier.save_pretrained(tmp_path / "run")
    # transformers still writes its checkpoints under the older names.
    older = safetensors.torch.load_file(tmp_path / "model" / "model.safetensors")
    assert any("encoder.layer.0.attention.attention.query" in name for name in older)
    safetensors.torch.save_file(older, tmp_path / "run" / "model.safetensors")
    assert_close(AudioClassifier.from_pretrained(tmp_path / "run")(noise(1, 8000)), classifier(noise(1, 8000)))


def test_passt_run_loads_with_the_base_install_alone(classifier, tmp_path):
    classifier.save_pretrained(tmp_path / "run")
    script = (
        "import sys, torch; sys.modules.update(dict.fromkeys(['transformers', 'soundfile', 'pandas', 'onnxscript']));"
        "from congater_audio.classifier import AudioClassifier; import congater_audio.backbones.loading;"
        "print(AudioClassifier.from_pretrained(sys.argv[1])(torch.zeros(1, 8000))[0].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "run"], capture_output=True, check=True).stdout
    assert json.loads(printed) == pytest.approx(classifier(torch.zeros(1, 8000))[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "gates.json", "gates.safetensors"])
def test_truncated_or_missing_files_are_named(classifier, tmp_path, name):
    classifier.save_pretrained(tmp_path / "run")
    file = tmp_path / "run" / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        AudioClassifier.from_pretrained(tmp_path / "run")
    file.unlink()
    with pytest.raises(InputError, match=name):
        AudioClassifier.from_pretrained(tmp_path / "run")


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("passt-mini", lambda run: run.update(format_version=2), "Upgrade"),
        ("passt-mini", lambda run: run.pop("labels"), "damaged"),
        ("passt-mini", lambda run: run.update(labels=["dog"]), "3 outputs"),
        ("passt-mini", lambda run: run.update(task="other"), "task"),
        ("passt-mini", lambda run: run.update(window_seconds=1e9), "at most 600"),
        ("passt-mini", lambda run: run["model"].update(kind="os.system"), "unknown"),
        ("passt-mini", lambda run: run["frontend"].update(kind="os.system"), "unknown"),
        ("passt-mini", lambda run: run["model"]["options"].update(width=960_000), "do not fit"),
        ("passt-mini", lambda run: run["model"]["options"].update(depth=10**5), "256 layers"),
        ("whisper", lambda run: run["frontend"]["options"].update(fft_size=10**9), "fft_size"),
        ("whisper", lambda run: run["model"]["config"].update(encoder_layers=10**5), "256 layers"),
        ("whisper", lambda run: run["model"]["config"].update(d_model="wide"), "damaged"),
        ("whisper", lambda run: run["model"].update(model_type="llama"), "cannot serve"),
        (AST, lambda run: run["frontend"]["options"]["settings"].update(max_length=10**9), "max_length"),
        ("wav2vec2", lambda run: run["model"]["config"].update(hidden_size=10**12), "too large"),
    ],
)
def test_damaged_or_oversized_configuration_is_refused(tmp_path, kind, change, cause):
    tiny_classifier(tmp_path / "model", kind).save_pretrained(tmp_path / "run")
    edit_run(tmp_path / "run", change)
    with pytest.raises(InputError, match=cause):
        AudioClassifier.from_pretrained(tmp_path / "run")


def test_tables_that_no_weights_account_for_are_limited(tmp_path, monkeypatch):
    tiny_classifier(tmp_path / "model", "wav2vec2-conformer").save_pretrained(tmp_path / "run")
    edit_run(tmp_path / "run", lambda run: run["model"]["config"].update(max_source_positions=50_000))
    monkeypatch.setattr("congater_audio.backbones.descriptions.MAX_UNSTORED_VALUES", 1_000_000)
    with pytest.raises(InputError, match="beyond its weights"):
        AudioClassifier.from_pretrained(tmp_path / "run")


def test_stored_configuration_cannot_choose_code(tmp_path):
    classifier = tiny_classifier(tmp_path / "model", "fine-tuned wav2vec2")
    classifier.save_pretrained(tmp_path / "run")
    settings = {"attn_implementation": "unknown", "_attn_implementation": "unknown", "return_dict": False}
    edit_run(tmp_path / "run", lambda run: run["model"]["config"].update(settings))
    config = AudioClassifier.from_pretrained(tmp_path / "run").backbone.config
    assert (config._attn_implementation, config.return_dict) == ("sdpa", True)


def test_weights_of_another_run_are_refused(classifier, tmp_path):
    classifier.save_pretrained(tmp_path / "run")
    safetensors.torch.save_file(
        load_backbone("passt-mini", LABELS).model.state_dict(), tmp_path / "run" / "model.safetensors"
    )
    with pytest.raises(InputError, match="another backbone"):
        AudioClassifier.from_pretrained(tmp_path / "run")


def test_what_could_not_be_loaded_is_not_saved(classifier, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(InputError, match="cannot store a Linear"):
        AudioClassifier(classifier.frontend, nn.Linear(2, 3), LABELS).save_pretrained(run)
    with pytest.raises(InputError, match="not JSON"):
        AudioClassifier(classifier.frontend, classifier.backbone, LABELS, metadata={"when": object()}).save_pretrained(
            run
        )
    with pytest.raises(InputError, match="3 outputs"):
        AudioClassifier(classifier.frontend, classifier.backbone, ["dog"]).save_pretrained(run)
    classifier.backbone.head = nn.Linear(96, 3)
    with pytest.raises(InputError, match=r"not saved.*head"):
        classifier.save_pretrained(run)
    assert not run.exists()
