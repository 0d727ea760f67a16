"""A CTC model as a task, and gates on the frames of a block."""

import json
from types import SimpleNamespace

import jiwer
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers

from congater_audio import AudioClassifier, fit, read_audio, wrap_transformer
from congater_audio.alphabet import Alphabet
from congater_audio.tasks.transcripts import Transcription
from tests.backbones.tiny_models import tiny_config, tiny_extractor
from tests.cli.program import RATE, refusal, succeed
from tests.evaluation.test_audit import Forgetful

pytestmark = pytest.mark.usefixtures("quick")
SYMBOLS = ["<pad>", "|", "A", "B", "'"]


@pytest.fixture(scope="module")
def speech(site, tmp_path_factory):
    """A recogniser of two blocks with gates behind the first. Every other transcript is what it hears, as typed."""
    folder = tmp_path_factory.mktemp("speech")
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(tiny_config("wav2vec2", vocab_size=len(SYMBOLS))).eval()
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(SYMBOLS)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    extractor = tiny_extractor("wav2vec2")
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder / "model")
    clips = [read_audio(site.folder / path, RATE).numpy() for path in site.table["path"]]
    with torch.no_grad():
        inputs = [extractor(clip, sampling_rate=RATE, return_tensors="pt") for clip in clips]
        outputs = [model(**one, output_hidden_states=True) for one in inputs]
    heard = [tokenizer.decode(output.logits[0].argmax(-1)) for output in outputs]
    said = [text if number % 2 and text else "AB A" for number, text in enumerate(heard)]
    manifest = site.variant(site.table.drop(columns="label").assign(words=[f"{s.lower()}." for s in said]), folder)
    train = ["train", manifest, "--domain", "device", "--backbone", folder / "model", "--text", "words"]
    succeed(*train, "--layer", 1, "--objective", "linear", "--open-channels", 8, "--out", folder / "run")
    frames = [output.hidden_states[1][0].numpy() for output in outputs]
    return SimpleNamespace(run=folder / "run", manifest=manifest, train=train, heard=heard, said=said, frames=frames)


def transcripts(run, manifest, *more):
    return [row["text"] for row in json.loads(succeed("predict", run, manifest, "--json", *more).out)]


def test_transcripts_are_the_models_own_at_omega_zero(speech):
    plain = transcripts(speech.run, speech.manifest, "--omega", "device=0")
    turned = transcripts(speech.run, speech.manifest)
    assert plain == [" ".join(text.split()) for text in speech.heard] != turned


def test_the_default_leaves_open_what_the_transcripts_need(speech, tmp_path):
    def error_rate(run):
        """On the training clips, which are those that the choice can see."""
        return jiwer.wer(speech.said[:24], transcripts(run, speech.manifest)[:24])

    succeed(*speech.train, "--layer", 1, "--out", tmp_path)
    assert error_rate(tmp_path) <= jiwer.wer(speech.said[:24], speech.heard[:24]) + 0.02 < error_rate(speech.run)


def test_sweep_tune_and_audit_score_word_error_rate(speech, tmp_path):
    expected = jiwer.wer(speech.said[36:], speech.heard[36:])
    shown = succeed("sweep", speech.run, speech.manifest, "--step", 1, "--out", tmp_path).out
    table = pd.read_csv(tmp_path / "sweep.csv")
    assert 0 < expected == pytest.approx(table["word_error_rate"][0], abs=1e-5)
    assert "in deviations" in shown and table["deviation_leakage[device]"].notna().all()
    shown = succeed("tune", speech.run, speech.manifest, "--split", "test", "--step", 1).out
    assert "word error rate" in shown and f"{100 * table['word_error_rate'][1]:.1f}" in shown
    shown = succeed("audit", speech.manifest, "--domain", "device", "--run", speech.run, "--out", tmp_path).out
    assert "Word error rate by device" in shown


def test_frames_are_those_of_the_block_and_the_embedding_is_their_mean(speech, tmp_path):
    def written(name, *more):
        succeed("embed", speech.run, speech.manifest, "--out", tmp_path / name, *more)
        return dict(np.load(tmp_path / name)) if name.endswith("npz") else pd.read_parquet(tmp_path / name)

    plain = written("a.npz", "--frames", "--omega", "device=0")
    gated = written("b.npz", "--frames")
    assert plain["lengths"].tolist() == list(map(len, speech.frames))
    assert np.allclose(plain["frames"], np.concatenate(speech.frames), atol=1e-4)
    assert np.linalg.matrix_rank(gated["frames"] - gated["frames"].mean(0), tol=1e-3) < 15
    assert np.allclose(written("c.npz")["embeddings"], gated["embeddings"], atol=1e-4)
    assert np.allclose(
        np.stack(written("d.parquet", "--frames", "--omega", "device=0")["frames"][7]), speech.frames[7], atol=1e-4
    )


def test_block_gates_learn_through_the_ctc_loss(speech, tmp_path):
    succeed(*speech.train, "--epochs", 1, "--out", tmp_path)
    classifier = AudioClassifier.from_pretrained(tmp_path)
    (epoch,) = classifier.metadata["history"]
    assert np.isfinite([epoch["loss"], epoch["word_error_rate"]]).all()
    matrices = [weight for weight in classifier.gate_parameters("device") if weight.ndim == 2]
    assert matrices and all(matrix.any() for matrix in matrices)


def test_what_cannot_work_is_refused(site, speech, tmp_path):
    train = [*speech.train, "--out", tmp_path / "run"]
    assert "has 2 blocks" in refusal(*train, "--layer", 3)
    assert "no CTC head" in refusal(*train, "--backbone", site.folder / "model")
    assert "check --text" in refusal(*train, "--text", "transcript")
    assert "with --layer" in refusal("embed", site.run, site.manifest, "--frames", "--out", tmp_path / "a.npz")
    assert not list(tmp_path.iterdir())


def test_padding_changes_no_loss_and_unknown_letters_count_as_errors():
    alphabet = Alphabet(("", " ", "A", "B", "'"), 0)
    task = Transcription.of("label", alphabet, None)
    logits = 5 * torch.eye(5)[[2, 2, 0, 2, 1, 3, 4, 2]].repeat(3, 1, 1)
    texts = ["Aa, b\u2019a!", "aa b'a 7", ""]
    targets = torch.tensor([[*map(ord, text), *[-1] * (9 - len(text))] for text in texts])
    losses = task.clip_losses(logits, targets)
    assert (
        torch.allclose(task.clip_losses(task.joined([logits, torch.zeros(0, 20, 5)]), targets), losses)
        and losses[2] == 0 < losses[0]
    )
    assert task.score(logits, targets) == 1 / 5 == task.scorer(logits, targets)(torch.arange(3))


def test_a_recogniser_exports_with_its_alphabet(speech, tmp_path):
    succeed("export", speech.run, tmp_path / "model.onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["alphabet"]) == {"symbols": ["", " ", "A", "B", "'"], "blank": 0}


def test_a_gate_on_frames_keeps_what_varies_within_clips():
    codes = torch.arange(64) % 2
    model = wrap_transformer(Forgetful(), ["device"], blocks=[0], dim=16)
    frames = 0.1 * torch.randn(64, 1, 16, generator=torch.Generator().manual_seed(0)).repeat(1, 4, 1)
    frames[:, :, 0] = torch.tensor([1, -1, 1, -1])  # the same mean in every clip
    frames[:, :, 5] += codes[:, None]
    fit(model, [{"frames": frames, "device": codes}], objective="linear", on_frames=True, target=None)
    model.set_omega(device=1)
    gated = model.blocks[0](frames)
    assert torch.allclose(gated[..., 0], frames[..., 0], atol=0.01) and gated[..., 5].std() < 0.1
