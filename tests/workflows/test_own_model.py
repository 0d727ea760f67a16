"""A user's own model goes to a dial with data as it lies."""

import shutil
from types import SimpleNamespace
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import transformers

from congater_audio import (
    AudioClassifier,
    InputError,
    PaSSTMel,
    Recolouring,
    adapt,
    audit,
    fit,
    fit_task,
    load_gates,
    load_passt,
    read_audio,
    read_manifest,
    sweep,
    tune_omega,
    wrap_transformer,
)
from congater_audio.backbones.loading import frontend_of
from congater_audio.backbones.passt_weights import SIZES
from congater_audio.data.dataset import Vocabulary, clip_loader
from congater_audio.runtime.runner import Runner
from congater_audio.wrapper.controls import controller_of
from tests.backbones.tiny_models import AST, LABELS, save_classifier, save_pretrained_model, tiny_extractor
from tests.cli.program import RATE, saved, write_clips
from tests.evaluation.conftest import rough_intervals as rough_intervals

pytestmark = pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning", "ignore:These .* clips may not do")
QUICK_SWEEP = {"omegas": [0.9], "probe": None, "progress": False}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Clips with splits as a table, and a wav2vec2 classifier whose labels are not in sorted order."""
    folder = tmp_path_factory.mktemp("corpus")
    table = write_clips(folder)
    table["path"] = f"{folder}/" + table["path"]
    save_classifier(folder / "model", "wav2vec2")
    return SimpleNamespace(folder=folder, table=table, csv=saved(table, folder / "clips.csv"))


@pytest.fixture
def small_passt(monkeypatch):
    monkeypatch.setitem(SIZES, "mini", SIZES["mini"] | {"depth": 1})
    torch.manual_seed(0)
    return load_passt(None, len(LABELS), size="mini")


def wrapped(folder):
    return wrap_transformer(transformers.AutoModelForAudioClassification.from_pretrained(folder), domains=["device"])


@torch.no_grad()
def own_logits(model, paths):
    """What the model gives behind its own feature extractor, one clip at a time."""
    extractor = tiny_extractor(model.config.model_type)
    inputs = [extractor(soundfile.read(path)[0], sampling_rate=RATE, return_tensors="pt") for path in paths]
    return torch.cat([model(**features).logits for features in inputs])


def logits_in_sweep(model, data, **options):
    """The logits and the targets that a sweep scores at ω = 0."""
    passes = []
    collect = Runner.collect

    def collect_and_remember(*arguments, **keywords):
        passes.append(collect(*arguments, **keywords))
        return passes[-1]

    with mock.patch.object(Runner, "collect", collect_and_remember):
        sweep(model, data, **QUICK_SWEEP, **options)
    return passes[0].logits[0], passes[0].columns["label"]


@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2", AST])
def test_a_classifier_gets_a_dial_a_recorder_and_a_sweep(corpus, tmp_path, model_type):
    save_classifier(tmp_path / "model", model_type)
    held_out = corpus.table[36:].drop(columns="split")
    (tmp_path / "new-phone").mkdir()
    for path in corpus.table["path"][24:36]:
        shutil.copy(path, tmp_path / "new-phone")

    model = wrapped(tmp_path / "model")
    plain = own_logits(model, held_out["path"])
    fit(model, corpus.csv)
    assert model.get_omega() == {"device": 0} and torch.equal(own_logits(model, held_out["path"]), plain)
    model.set_omega(device=0.9)
    assert not torch.allclose(own_logits(model, held_out["path"]), plain, atol=1e-3)
    adapt(model, tmp_path / "new-phone", name="phone")
    assert model.get_omega() == {"device": 0.9, "phone": 1}

    table = sweep(model, saved(held_out, tmp_path / "held-out.csv"), **QUICK_SWEEP).table
    answers = [LABELS[code] for code in own_logits(model, held_out["path"]).argmax(1)]
    is_right = held_out["label"] == answers
    assert table["accuracy[device=phone]"][1] == pytest.approx(is_right[held_out["device"] == "phone"].mean())


@pytest.mark.parametrize("model_type", ["whisper", AST])
def test_long_clips_are_cut_as_the_feature_extractor_cuts_them(tmp_path, model_type):
    save_classifier(tmp_path, model_type)
    paths = [str(tmp_path / f"{number}.wav") for number in range(6)]
    for number, path in enumerate(paths):
        soundfile.write(path, np.random.default_rng(number).normal(0, 0.1, 3 * RATE), RATE)
    model = wrapped(tmp_path)
    logits, _ = logits_in_sweep(model, pd.DataFrame({"path": paths, "label": 2 * LABELS, "device": 3 * ["a", "b"]}))
    torch.testing.assert_close(logits, own_logits(model, paths), atol=1e-3, rtol=0)


def test_every_form_of_the_data_gives_the_same_gates(corpus, tmp_path):
    for row in corpus.table.itertuples():
        shutil.copy(row.path, tmp_path / f"{row.Index:02}.wav")
    names = [f"{row:02}.wav" for row in corpus.table.index]
    saved(corpus.table.drop(columns="path").assign(file_name=names), tmp_path / "metadata.csv")
    forms = [
        corpus.csv,
        str(tmp_path),
        corpus.table,
        datasets.Dataset.from_pandas(corpus.table),
        read_manifest(corpus.csv, ["device"]),
    ]
    logits = []
    for data in forms:
        model = wrapped(corpus.folder / "model")
        fit(model, data, progress=False)
        model.set_omega(device=1)
        logits.append(own_logits(model, corpus.table["path"][:3]))
    for other in logits[1:]:
        torch.testing.assert_close(other, logits[0])


def test_label2id_gives_the_codes_whatever_the_case(corpus):
    model = wrapped(corpus.folder / "model")
    model.config.label2id = {"Rain": 0, "Bell": 1, "Dog": 2}
    _, targets = logits_in_sweep(model, corpus.csv)
    assert targets.tolist() == 4 * [2, 0, 1]
    with pytest.raises(InputError, match="'cat'"):
        fit(model, corpus.table.replace({"label": {"dog": "cat"}}))


def test_columns_are_named_as_for_read_manifest(corpus):
    model = wrapped(corpus.folder / "model")
    renamed = corpus.table.rename(columns={"label": "kind", "split": "fold"})
    logits, _ = logits_in_sweep(model, renamed, label="kind", split_column="fold", split="valid")
    torch.testing.assert_close(logits, own_logits(model, corpus.table["path"][24:36]), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="group= says how to read a table"):
        fit(model, [{"input_values": torch.zeros(2, 2000)}], group="patient")
    with pytest.raises(InputError, match="without the domain 'device'"):
        fit(model, read_manifest(corpus.csv))


@pytest.mark.parametrize(
    ("domain", "options", "is_augmented"),
    [("device", {}, True), ("device", {"augment": {}}, False), ("place", {}, False)],
)
def test_only_a_domain_called_device_is_augmented(corpus, domain, options, is_augmented):
    bare = transformers.AutoModelForAudioClassification.from_pretrained(corpus.folder / "model")
    with mock.patch.object(Recolouring, "forward", autospec=True, side_effect=Recolouring.forward) as recolour:
        fit(wrap_transformer(bare, [domain]), corpus.csv, progress=False, **options)
    assert recolour.called == is_augmented


def test_tuning_and_auditing_use_the_splits_of_their_commands(corpus):
    model = wrapped(corpus.folder / "model")
    assert audit(model, corpus.csv, ["device"], progress=False).scores["clips"].sum() == 48
    fit(model, corpus.csv, progress=False)
    assert audit(model, corpus.csv, ["device"], progress=False).scores["clips"].sum() == 12
    tuning = tune_omega(model, corpus.csv, where={"device": "tablet"}, omegas=[1])
    assert (tuning.split, tuning.clips) == ("valid", 6)


def test_gates_that_were_saved_and_loaded_still_know_the_split_that_fit_made(corpus, tmp_path):
    table = corpus.table.drop(columns="split")
    test_paths = read_manifest(table, ["device"]).select("test").table["path"]
    model = wrapped(corpus.folder / "model")
    fit(model, table, progress=False)
    model.save_gates(tmp_path)
    loaded = load_gates(transformers.AutoModelForAudioClassification.from_pretrained(corpus.folder / "model"), tmp_path)
    logits, _ = logits_in_sweep(loaded, table)
    torch.testing.assert_close(logits, own_logits(loaded, test_paths), atol=1e-4, rtol=0)


def test_passt_learns_its_task_and_its_gates_from_a_table(corpus, small_passt):
    fit_task(small_passt, corpus.csv, epochs=20, batch_size=6, progress=False)
    assert small_passt.label2id == {"bell": 0, "dog": 1, "rain": 2}
    wrap_transformer(small_passt, ["device"])
    fit(small_passt, corpus.csv, progress=False)
    two_classes = corpus.table[corpus.table["label"] != "bell"]
    logits, targets = logits_in_sweep(small_passt, two_classes)
    assert logits.argmax(1).tolist() == targets.tolist() == 4 * [1, 2]
    classifier = AudioClassifier(PaSSTMel(), small_passt, sorted(LABELS))
    first_clip = read_audio(two_classes["path"].loc[36], 32_000)[None]
    torch.testing.assert_close(logits[:1], classifier(first_clip).detach(), atol=1e-4, rtol=0)

    # Without names, sorted order is assumed only if the model's answers do not speak against it.
    del small_passt.label2id
    with pytest.raises(InputError, match="do not fit the sorted labels"):
        fit(small_passt, corpus.table.replace({"label": {"bell": "tinkle"}}))
    with pytest.raises(InputError, match="3 outputs have no names, and the data has 2"):
        fit(small_passt, two_classes)
    assert logits_in_sweep(small_passt, corpus.csv)[1].tolist() == 4 * [1, 2, 0]


def test_a_bare_encoder_needs_no_labels_but_a_feature_extractor(corpus, tmp_path):
    encoder = wrap_transformer(save_pretrained_model(tmp_path, "wav2vec2"), ["device"])
    table = corpus.table.drop(columns="label")
    with pytest.raises(InputError, match="feature_extractor="):
        fit(encoder, table)
    fit(encoder, table, feature_extractor=tiny_extractor("wav2vec2"), progress=False)
    fidelity = sweep(encoder, table, feature_extractor=tmp_path, **QUICK_SWEEP).table["fidelity"]
    assert fidelity[1] < fidelity[0] == pytest.approx(1)


def test_the_clips_of_a_clip_loader_are_remembered(corpus):
    backbone = wrapped(corpus.folder / "model")
    classifier = AudioClassifier(frontend_of(backbone), backbone, LABELS)
    manifest = read_manifest(corpus.csv, ["device"])
    vocabulary = Vocabulary.of(manifest, LABELS)

    def loader_of(split):
        return clip_loader(manifest.select(split), vocabulary, RATE, seconds=1, batch_size=8, shuffle=True)

    fit(classifier, loader_of("train"), objective="linear", progress=False)
    adapt(classifier, loader_of("test"), name="new", progress=False)
    for clips in (corpus.csv, corpus.table[:8].assign(split="test")):
        with pytest.raises(InputError, match="learnt from all"):
            sweep(classifier, clips, **QUICK_SWEEP)


def test_one_recorders_clips_need_no_column_and_the_held_out_ones_are_counted(corpus, capsys):
    model = wrapped(corpus.folder / "model")
    clips = corpus.table[["path", "label"]]
    with pytest.raises(InputError, match="one_recorder=True"):
        fit(model, clips)
    with pytest.raises(InputError, match="augmented clips"):
        fit(model, clips, one_recorder=True, augment={})
    fit(model, clips, one_recorder=True, augment={"device": lambda waveforms: waveforms.roll(7, 1) / 2})
    assert controller_of(model).dials("compensating") == ["device"]
    learnt = [clip for clip in controller_of(model).known_clips if clip["split"] == "train"]
    assert f"{len(learnt)} of its {len(clips)} clips" in capsys.readouterr().err


def test_a_run_takes_its_labels_in_another_case(corpus):
    backbone = wrapped(corpus.folder / "model")
    classifier = AudioClassifier(frontend_of(backbone), backbone, LABELS)
    _, targets = logits_in_sweep(classifier, corpus.table.assign(label=corpus.table["label"].str.upper()))
    test_labels = corpus.table["label"][corpus.table["split"] == "test"]
    assert [LABELS[code] for code in targets] == test_labels.tolist()
