"""A wrapped model in transformers' and accelerate's own workflows, and under DDP."""

import copy
import shutil

import pytest
import torch
import transformers
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_submodules
from torch.testing import assert_close

from congater_audio import InputError, embed, get_omega, load_gates, set_omega, unwrap, use_omega
from congater_audio.hooks.weights import backbone_state
from congater_audio.wrapper.controls import controller_of, is_wrapped
from tests.backbones.tiny_models import AST, save_classifier, with_random_gates
from tests.gating.every_place import with_every_place
from tests.gating.zoo import bare, gated, inputs_of, loss_of, noise, run, with_gates
from tests.released.recording import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:from_pretrained will restore")


def turned_up(name):
    model = gated(name)
    model.set_omega(device=0.8, place=0.3)
    return model


def test_the_pipeline_follows_the_dial():
    model, extractor, wave = gated("wav2vec2"), transformers.Wav2Vec2FeatureExtractor(), noise(400).numpy()
    classify = transformers.pipeline("audio-classification", model=model, feature_extractor=extractor, device="cpu")
    scores = []
    for omega in (0, 1):
        model.set_omega(device=omega)
        scores.append([result["score"] for result in classify(wave)])
        logits = model(**extractor(wave, sampling_rate=16000, return_tensors="pt")).logits[0]
        assert scores[-1] == pytest.approx(logits.softmax(0).sort(descending=True).values.tolist(), abs=1e-5)
    assert scores[0] != pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("name", ["ast", "wav2vec2", "whisper", "clap", "conformer-encoder"])
def test_save_pretrained_stores_the_gates_and_says_how_to_get_them_back(name, tmp_path):
    model = turned_up(name)
    with pytest.warns(UserWarning, match="load_gates"):
        model.save_pretrained(tmp_path)
    restored = type(model).from_pretrained(tmp_path)
    assert_close(run(restored, name), run(bare(name), name))
    assert_close(run(load_gates(restored, tmp_path), name), run(model, name))


@pytest.mark.filterwarnings("error:.*another task head")
@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2", AST])
def test_a_saved_folder_gives_a_pipeline_with_the_gated_outputs(model_type, tmp_path):
    save_classifier(tmp_path / "original", model_type)
    model = with_random_gates(transformers.AutoModelForAudioClassification.from_pretrained(tmp_path / "original"))
    model.set_omega(device=0.9)
    model.save_pretrained(tmp_path / "gated")
    pipe = transformers.pipeline("audio-classification", str(tmp_path / "gated"), device="cpu")
    clip = noise(8000).numpy()
    logits = model(**pipe.feature_extractor(clip, sampling_rate=16_000, return_tensors="pt")).logits[0]
    expected = pytest.approx(dict(zip(model.config.id2label.values(), logits.softmax(0).tolist(), strict=True)))
    assert {result["label"]: result["score"] for result in pipe(clip)} != expected
    load_gates(pipe.model, tmp_path / "gated")
    assert {result["label"]: result["score"] for result in pipe(clip)} == expected


def test_save_pretrained_does_not_replace_a_runs_weights(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1" / "passt-run", tmp_path / "run")
    with pytest.raises(InputError, match="holds a run"):
        gated("ast").save_pretrained(folder)
    assert not (folder / "config.json").exists()


def test_save_pretrained_does_not_upload_without_the_gates(tmp_path, monkeypatch):
    model = gated("ast")
    monkeypatch.setattr(type(model), "save_pretrained", lambda *_, **__: pytest.fail("it went on to upload"))
    with pytest.raises(InputError, match="push_to_hub"):
        model.save_pretrained(tmp_path, push_to_hub=True)


def trained(model, name, folder, resume=None):
    inputs = inputs_of(name)
    clips = [{key: batch[row] for key, batch in inputs.items()} | {"labels": row} for row in range(3)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=1e-2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=clips).train(resume_from_checkpoint=resume)
    return model.eval()


@pytest.mark.parametrize("name", ["wav2vec2", "ast"])
def test_trainer_trains_checkpoints_and_resumes_the_gates(name, tmp_path):
    model = trained(turned_up(name), name, tmp_path / "whole")
    assert not any(map(torch.equal, model.gate_parameters(), gated(name).gate_parameters()))
    resumed = trained(turned_up(name), name, tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert_close(resumed.gate_parameters(), model.gate_parameters(), atol=1e-4, rtol=1e-4)
    last = tmp_path / "whole/checkpoint-4"
    assert_close(run(load_gates(type(model).from_pretrained(last), last), name), run(model, name))


def with_training_data(model):
    controller = controller_of(model)
    controller.statistics = {"means": torch.arange(6.0)}
    controller.known_clips = [{"path": "patient-7.wav", "split": "train"}]
    return model


def files_on_training_data(folder):
    """The files that name a training clip or hold a tensor of the statistics."""
    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    return sorted(name for name, content in contents.items() if b"patient-7" in content or b'means"' in content)


@pytest.mark.parametrize("with_state_dict", [False, True])
def test_what_trainer_uploads_tells_nothing_of_the_training_clips(tmp_path, with_state_dict):
    model = with_training_data(turned_up("wav2vec2"))
    folder = tmp_path / "output"
    model.save_pretrained(folder, state_dict=model.state_dict() if with_state_dict else None)
    private_files = files_on_training_data(folder)
    assert len(private_files) == 2 and all(name.startswith("_") for name in private_files)
    restored = controller_of(load_gates(bare("wav2vec2"), folder))
    assert restored.known_clips == controller_of(model).known_clips
    assert_close(restored.statistics, controller_of(model).statistics)

    uploaded = shutil.copytree(folder, tmp_path / "uploaded", ignore=shutil.ignore_patterns("_*"))
    assert_close(run(load_gates(bare("wav2vec2"), uploaded), "wav2vec2"), run(model, "wav2vec2"))
    model.save_pretrained(tmp_path / "checkpoint-2")
    assert not files_on_training_data(tmp_path / "checkpoint-2")
    turned_up("wav2vec2").save_pretrained(folder)
    assert not files_on_training_data(folder)


def test_a_frozen_conformer_is_still_itself_at_zero_after_trainer(tmp_path):
    model = turned_up("conformer").requires_grad_(False)
    for weight in model.gate_parameters():
        weight.requires_grad_()
    trained(model, "conformer", tmp_path)
    assert_close(backbone_state(model), dict(bare("conformer").state_dict()), atol=0, rtol=0)
    assert all(module.training for module in model.requires_grad_().train().modules())


def test_init_weights_passes_the_gates_by():
    model = gated("wav2vec2")
    model.init_weights()
    model.apply(model._init_weights)
    assert all(map(torch.equal, model.gate_parameters(), gated("wav2vec2").gate_parameters()))


@pytest.mark.parametrize("hooks_first", [True, False])
def test_gates_outlast_accelerates_hooks(hooks_first):
    def hooked(model):
        for module in model.modules():
            add_hook_to_module(module, ModelHook())
        return model

    model = with_every_place(hooked(bare("whisper"))) if hooks_first else hooked(with_every_place(bare("whisper")))
    expected = run(with_every_place(bare("whisper")), "whisper")
    assert torch.equal(run(model, "whisper"), expected)
    for twin in (copy.deepcopy(model), unwrap(copy.deepcopy(model))):
        remove_hook_from_submodules(twin)
        assert torch.equal(run(twin, "whisper"), expected if is_wrapped(twin) else run(bare("whisper"), "whisper"))


def offloaded(model):
    return cpu_offload(model, execution_device="cpu")


def quantised(model):
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(("shrunk", "tolerance"), [(offloaded, 1e-6), (quantised, 0.05)])
def test_a_model_is_offloaded_or_quantised_after_it_has_its_gates(shrunk, tolerance, tmp_path):
    model = with_every_place(bare("whisper"))
    model.save_gates(tmp_path)
    loaded = shrunk(load_gates(bare("whisper"), tmp_path))
    assert_close(run(loaded, "whisper"), run(model, "whisper"), atol=tolerance, rtol=0)
    assert not torch.allclose(run(loaded, "whisper"), run(bare("whisper"), "whisper"), atol=0.1)
    for refused in (
        lambda: load_gates(shrunk(bare("whisper")), tmp_path),
        lambda: with_gates(shrunk(bare("whisper"))),
        lambda: loaded.save_gates(tmp_path),
    ):
        with pytest.raises(InputError, match=shrunk.__name__):
            refused()


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused_unless_omega_is_to_be_fixed():
    model, (x,) = turned_up("vit"), inputs_of("vit").values()
    with pytest.raises(InputError, match="export_onnx"):
        torch.jit.trace(model, x)
    with torch.no_grad():
        assert_close(torch.jit.trace(model, x)(2 * x), model(2 * x))


def test_ddp_trains_one_domain_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(gated("vit"), find_unused_parameters=True)
        for domain in get_omega(model):
            with use_omega(model, {domain: 1}):
                loss_of(embed(model, **inputs_of("vit"))[0]).backward()
            assert all(parameter.grad.any() for parameter in model.module.gate_parameters(domain))
        set_omega(model, device=0.5)
        assert torch.equal(embed(model, **inputs_of("vit"))[1], embed(model.module, **inputs_of("vit"))[1])
    finally:
        torch.distributed.destroy_process_group()
