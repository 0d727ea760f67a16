"""`adapt`, and a dial from one recorder, from the command line."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from congater_audio import AudioClassifier, InputError, load_backbone, wrap_transformer
from congater_audio.backbones.families import FAMILIES
from tests.backbones.tiny_models import LABELS, tiny_classifier
from tests.cli.program import RATE, refusal, saved, succeed, write_clips
from tests.released.recording import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:These .* clips may not do")


@pytest.fixture(scope="module")
def phone(tmp_path_factory):
    """Other clips of the site's classes, through a muffled recorder."""
    folder = tmp_path_factory.mktemp("phone")
    write_clips(folder, seed=1)
    for path in (folder / "audio").iterdir():
        soundfile.write(path, np.convolve(soundfile.read(path)[0], [0.3, 0.4, 0.3], "same"), RATE)
    return folder / "audio"


def scores(run, clip, *more):
    return json.loads(succeed("predict", run, clip, "--json", *more).out)[0]["scores"]


def test_an_adapted_dial_is_stored_at_one_and_can_be_turned_off(site, run, phone):
    before = scores(run, phone / "1.wav")
    assert "device=1 place=1 phone=1" in succeed("adapt", run, phone, "--name", "phone").out
    assert AudioClassifier.from_pretrained(run).get_omega() == {"device": 1, "place": 1, "phone": 1}
    assert scores(run, phone / "1.wav", "--omega", "phone=0") == before != scores(run, phone / "1.wav")
    assert "--overwrite" in refusal("adapt", run, phone, "--name", "phone")
    assert "already has a domain" in refusal("adapt", run, phone, "--name", "device", "--overwrite")


def test_predict_names_the_recorder_of_each_clip(site, run, phone, tmp_path):
    for number in range(32):
        samples = soundfile.read(phone / f"{number}.wav")[0]
        soundfile.write(
            tmp_path / f"{number}.wav", samples / 50 + np.random.default_rng(number).normal(0, 0.2, len(samples)), RATE
        )
    succeed("adapt", run, *(tmp_path / f"{number}.wav" for number in range(24)), "--name", "noisy")
    mixed = [folder / f"{number}.wav" for number in range(24, 32) for folder in (tmp_path, site.folder / "audio")]
    named = [row["recorder"] for row in json.loads(succeed("predict", run, *mixed, "--json").out)]
    assert named[::2].count("noisy") >= 6 and named[1::2].count(None) >= 6


def test_sweep_and_tune_turn_an_adapted_dial_only_when_it_is_named(site, run, phone):
    succeed("adapt", run, phone, "--name", "phone")
    sweep = ["sweep", run, site.manifest, "--step", 1, "--probe", "none"]
    assert "Turning phone" not in succeed(*sweep).out
    assert "Turning phone" in succeed(*sweep, "--domain", "phone").out
    succeed("tune", run, site.manifest, "--step", 1, "--store")
    assert AudioClassifier.from_pretrained(run).get_omega()["phone"] == 1
    assert "needs labels" in refusal("tune", run, site.folder / "audio/47.wav")


def test_rows_marked_test_are_not_scored_once_a_dial_has_learnt_from_them(site, run, tmp_path):
    succeed("adapt", run, site.variant(site.table[42:], tmp_path), "--name", "new")
    outcome = succeed("tune", run, site.manifest, "--split", "test", "--step", 1)
    assert " 6 test clips" in outcome.out and "learnt from 6 of these 12" in outcome.err
    succeed("adapt", run, site.variant(site.table[36:42], tmp_path), "--name", "other")
    assert "learnt from all these 12" in refusal("sweep", run, site.manifest)
    assert "learnt from all these 12" in refusal("audit", site.manifest, "--run", run, "--domain", "device")


def test_a_run_of_format_one_needs_its_training_data_once(site, phone, tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "whisper-run", tmp_path / "run")
    before = scores(run, phone / "1.wav")
    assert "--train" in refusal("adapt", run, phone, "--name", "phone")
    succeed("adapt", run, phone, "--name", "phone", "--train", site.manifest)
    succeed("adapt", run, phone / "1.wav", phone / "2.wav", "--name", "other")
    assert list(AudioClassifier.from_pretrained(run).get_omega()) == ["device", "speaker", "phone", "other"]
    assert scores(run, phone / "1.wav", "--omega", "phone=0", "--omega", "other=0") == before


def test_a_bad_file_is_named_and_skipped_and_nothing_else_leaves_the_run_as_it_was(run, phone, tmp_path):
    (broken := tmp_path / "broken.wav").write_text("no audio")
    stored = (run / "gates.json").read_bytes()
    assert "broken.wav" in refusal("adapt", run, broken, "--name", "phone")
    assert (run / "gates.json").read_bytes() == stored
    soundfile.write(tmp_path / "nan.wav", np.full(2000, np.nan), RATE, "FLOAT")
    outcome = succeed("adapt", run, phone, broken, tmp_path / "nan.wav", "--name", "phone")
    assert outcome.err.count("nan.wav") == outcome.err.count("broken.wav") == 1
    assert "on these 48 clips could not be measured" in outcome.err


def test_a_table_gives_its_labels_and_segments(site, run, phone, tmp_path):
    table = site.table.assign(path=f"{phone}/" + site.table["path"].str[6:], start=0.01, end=0.09)
    table.loc[20:, "label"], table.loc[47, "label"], table.loc[0, "end"] = "", "unicorn", 5
    (tmp_path / "shards").mkdir()
    table.to_parquet(tmp_path / "shards" / "train-00000.parquet")
    for data in (saved(table, tmp_path / "new.csv"), tmp_path / "shards"):
        outcome = succeed("adapt", run, data, "--name", "phone", "--overwrite")
        assert all(part in outcome.err for part in (" 19 clips", "unicorn", "0.wav"))
    assert "no labels" in succeed("adapt", run, data, "--name", "phone", "--overwrite", "--label", "").err
    assert "column 'kind'" in refusal("adapt", run, data, "--name", "other", "--label", "kind")


@pytest.mark.parametrize(
    ("options", "labels", "metric"),
    [
        ({}, LABELS, "accuracy"),
        ({"multi_label": True}, [LABELS[:2], LABELS[2:], []], "mean average precision"),
        ({"regression": True}, [0.5, 2, "3,5"], "R²"),
    ],
)
def test_labels_from_python_are_classes_tags_or_numbers(site, phone, capsys, options, labels, metric):
    names = ["age"] if "regression" in options else LABELS
    backbone = load_backbone("passt-mini", names)
    classifier = AudioClassifier(backbone.frontend, wrap_transformer(backbone.model, ["device"]), names, **options)
    cells = [";".join(one) or "-" if isinstance(one, list) else str(one).replace(",", ".") for one in labels]
    train = pd.DataFrame({"path": [str(site.folder / f"audio/{n}.wav") for n in range(12)], "label": 4 * cells})
    paths, given = [phone / f"{number}.wav" for number in range(10)], [*3 * [*labels[:2], cells[2]], None]
    classifier.adapt(paths, name="phone", labels=given, train=train)
    assert f"On 9 clips that were held out in turn, it took the {metric}" in capsys.readouterr().err
    for wrong, message in ((given[1:], "9 labels for 10 clips"), (["unicorn"] * 10, "unicorn")):
        with pytest.raises(InputError, match=message):
            classifier.adapt(paths, name="phone", labels=wrong)


# A random Wav2Vec2-BERT tells nothing of these clips' classes, so it gets the equaliser.
@pytest.mark.parametrize(
    ("kind", "labelled"),
    [*((kind, kind != "wav2vec2-bert") for kind in ("passt-mini", *FAMILIES)), ("whisper", False), ("hubert", False)],
)
def test_every_family_adapts_in_memory_and_stores_it(kind, labelled, site, phone, tmp_path):
    classifier = tiny_classifier(tmp_path / "model", kind)
    few = pd.DataFrame({"path": [str(site.folder / f"audio/{number}.wav") for number in range(12)]})
    clips = sorted(phone.glob("?.wav"))
    labels = [LABELS[code] for code in pd.factorize(site.table["label"])[0][:12]]
    options = {"train": few.assign(label=labels), "labels": labels[:10]} if labelled else {"train": few}
    classifier.adapt(clips, name="phone", **options)
    assert classifier.get_omega()["phone"] == labelled  # an equaliser acts on every clip, so it starts off
    classifier.set_omega(phone=1)
    classifier.save_pretrained(tmp_path / "run")
    loaded, adapted = AudioClassifier.from_pretrained(tmp_path / "run"), classifier.eval().predict(clips[:2])
    assert loaded.predict(clips[:2]) == adapted
    loaded.set_omega(phone=0)
    assert loaded.predict(clips[:2]) != adapted


@pytest.mark.parametrize("has_column", [True, False])
def test_train_fits_a_dial_from_one_recorder(site, tmp_path, has_column, quick):
    table = site.table.assign(device="studio") if has_column else site.table.drop(columns="device")
    manifest = site.variant(table, tmp_path)
    train = site.train(tmp_path / "run", "--backbone", "passt-mini", "--task-epochs", 1, manifest=manifest)
    if not has_column:
        assert "--one-recorder" in refusal(*train)
    said = succeed(*train, *["--one-recorder"] * (not has_column)).out
    assert "makes up for other recorders" in said and " 24 training clips" in said
    stored = json.loads((tmp_path / "run" / "gates.json").read_text())
    assert stored["dials"]["device"]["role"] == "compensating" and "depth" in [gate["kind"] for gate in stored["gates"]]
    assert "hides nothing" in succeed("sweep", tmp_path / "run", manifest, "--step", 1, "--probe", "none").out
