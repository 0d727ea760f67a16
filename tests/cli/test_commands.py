"""Every command with its flags, and the jobs that users bring."""

import json
import re
import shutil

import pandas as pd
import pytest
import soundfile
import torch
import transformers

from congater_audio import AudioClassifier, Columns, Training, TrainSettings, __version__
from congater_audio.cli import run_folder
from tests.backbones.tiny_models import LABELS, tiny_extractor
from tests.cli.program import DIALS_OFF, RATE, refusal, saved, succeed, write_clips

pytestmark = pytest.mark.usefixtures("quick")


def swept(run, manifest, *more):
    shown = succeed("sweep", run, manifest, "--step", 1, "--out", run / "swept", *more).out
    return pd.read_csv(run / "swept" / "sweep.csv"), shown


def scores(run, *more):
    return [row["scores"] for row in json.loads(succeed("predict", run, *more, "--json").out)]


def own_logits(site, path):
    inputs = tiny_extractor("wav2vec2")(soundfile.read(path)[0], sampling_rate=RATE, return_tensors="pt")
    return site.model(**inputs).logits[0].detach()


def test_help_lists_the_commands_and_version_prints():
    shown = succeed("--help").out
    assert all(f"  {name} " in shown for name in ("demo", "train", "sweep", "tune", "predict", "export"))
    assert succeed("--version").out == f"{__version__}\n"


def test_train_shows_counts_by_split_label_and_domain(site):
    assert "24 train, 12 valid, 12 test clips" in site.shown
    for row in ("dog +8 +4 +4", "tablet +12 +6 +6", "out +12 +6 +6"):
        assert re.search(row, site.shown)


def test_a_kept_head_gives_the_folders_logits_at_omega_zero(site):
    files = [site.folder / f"audio/{number}.wav" for number in (0, 7, 14)]  # of three lengths, in one batch
    found = scores(site.run, *files, *DIALS_OFF)
    for path, row in zip(files, found, strict=True):
        assert list(row) == LABELS
        assert list(row.values()) == pytest.approx(own_logits(site, path).softmax(0).tolist(), abs=1e-5)
    assert scores(site.run, *files) != found
    best = max(found[0], key=found[0].get)
    assert succeed("predict", site.run, files[0], *DIALS_OFF).out == f"{files[0]}: {best} ({found[0][best]:.1%})\n"


def test_a_run_is_stored_at_omega_one_and_every_command_says_which_it_used(site, run, tmp_path):
    assert AudioClassifier.from_pretrained(run).get_omega() == {"device": 1, "place": 1}
    assert "device=1 place=1" in site.shown
    clip = site.folder / "audio/0.wav"
    assert "device=1 place=0.5" in succeed("predict", run, clip, "--omega", "place=0.5").err
    assert "device=1 place=1" in succeed("embed", run, clip, "--out", tmp_path / "e.npz").out
    assert "device=1 place=1" in swept(run, site.manifest, "--probe", "none")[1]


def test_a_head_is_kept_whatever_the_case_of_the_labels_and_replaced_on_request(site, tmp_path):
    manifest = site.variant(site.table[:24].assign(label=site.table["label"].str.title()), tmp_path)
    train = site.train(tmp_path / "run", "--objective", "linear", "--overwrite", manifest=manifest)
    succeed(*train)
    assert AudioClassifier.from_pretrained(tmp_path / "run").labels == ["Dog", "Rain", "Bell"]
    succeed(*train, "--new-head")
    assert AudioClassifier.from_pretrained(tmp_path / "run").labels == ["Bell", "Dog", "Rain"]


def test_python_trains_what_the_command_trains(site):
    settings = TrainSettings(
        domains=["device", "place"],
        backbone=str(site.folder / "model"),
        columns=Columns(group="patient"),
        fit_options={"epochs": 2},
    )
    classifier = Training(site.manifest, settings).run(progress=False)
    clip = site.folder / "audio/40.wav"
    assert classifier.predict(clip)[0].scores == pytest.approx(scores(site.run, clip)[0], abs=1e-6)


def test_a_head_that_has_learnt_nothing_is_named_as_such(site, tmp_path):
    classifier = transformers.AutoModelForAudioClassification.from_pretrained(site.folder / "model")
    classifier.classifier.weight.data.zero_()
    classifier.save_pretrained(tmp_path / "model")
    tiny_extractor("wav2vec2").save_pretrained(tmp_path / "model")
    shown = succeed(*site.train(tmp_path / "run", "--backbone", tmp_path / "model", "--objective", "linear")).out
    assert "learnt nothing" in shown


def test_sweep_scores_the_asked_split_as_the_model_alone_would(site, run):
    shown = succeed("sweep", run, site.manifest, "--split", "valid", "--domain", "device", "--step", 0.4).out
    table = pd.read_csv(run / "sweep-valid" / "sweep.csv")
    rows = site.table[site.table["split"] == "valid"]
    right = rows["label"] == [LABELS[own_logits(site, site.folder / path).argmax()] for path in rows["path"]]
    assert table["omega[device]"].tolist() == [0, 0.4, 0.8, 1]
    assert table["accuracy[device=phone]"][0] == pytest.approx(right[rows["device"] == "phone"].mean(), abs=1e-5)
    assert "Turning device" in shown and "Turning place" not in shown
    assert (run / "sweep-valid" / "sweep.png").exists()


def test_sweep_makes_a_grid_with_balanced_accuracy_and_recalls(site, run):
    table, shown = swept(run, site.manifest, "--grid", "--balanced", "--per-class", "--probe", "paper")
    assert len(table) == 4 and table["leakage_paper[place]"].notna().all()
    recalls = table[[f"recall[{label}]" for label in LABELS]].mean(axis=1)
    assert table["balanced_accuracy"].tolist() == pytest.approx(recalls.tolist(), abs=1e-5)
    assert "Recall by class" in shown and (run / "swept" / "grid.png").exists()


def test_speaker_disjoint_splits_are_probed_inside_the_split(site, run, tmp_path):
    manifest = site.variant(site.table.assign(device=site.table["device"] + site.table["split"]), tmp_path)
    table, shown = swept(run, manifest, "--domain", "device")
    assert "split that group" not in shown and table["chance[device]"][0] == 0.5
    assert table["accuracy[device unseen]"].equals(table["accuracy"])


def test_tune_takes_the_rows_that_match(site):
    shown = succeed("tune", site.run, site.manifest, "--where", "device=tablet", "--step", 0.5).out
    assert "6 valid clips" in shown and "6 groups" in shown


def test_tune_stores_the_choice_for_a_new_device_with_a_bare_manifest(run, tmp_path):
    classifier = AudioClassifier.from_pretrained(run)
    for weight in classifier.gate_parameters("device"):  # so that ω = 0 is better than the stored 1
        weight.data.fill_(-1)
    classifier.save_pretrained(run)
    table = write_clips(tmp_path / "new", 24, seed=1)
    files = [tmp_path / "new" / path for path in table["path"]]
    before = pd.DataFrame(scores(run, *files))
    after = pd.DataFrame(scores(run, *files, "--omega", "device=0"))
    clips = saved(table[["path", "label"]], tmp_path / "new/clips.csv")
    command = ["tune", run, clips, "--domain", "device", "--step", 1]

    outcome = succeed(*command)
    assert "24 test clips" in outcome.out and "device=0 place=1" in outcome.out and "--store" in outcome.out
    assert "no column 'patient'" in outcome.err and "--group" in outcome.err
    assert pd.DataFrame(scores(run, *files)).equals(before)
    with run_folder.locked(run):
        assert "Another command" in refusal(*command, "--store")
    succeed(*command, "--store")
    assert pd.DataFrame(scores(run, *files)).equals(after)
    assert "--store" not in succeed(*command).out
    assert "no column 'patient'" in refusal(*command, "--group", "patient")


def test_a_made_split_is_saved_and_reused(site, tmp_path):
    corpus = tmp_path / "corpus"
    run = tmp_path / "run"
    table = write_clips(corpus).drop(columns="split")
    manifest = saved(table, corpus / "clips.csv")
    assert "these were made" in succeed(*site.train(run, "--seed", 5, "--group", "patient", manifest=manifest)).out
    table["split"] = pd.read_csv(run / "split.csv")["split"]
    assert table.groupby("patient")["split"].nunique().max() == 1
    expected = swept(run, saved(table, corpus / "given.csv"))[0]

    # The clips are known again after a move, and from a manifest that spells their paths otherwise.
    shutil.move(corpus, tmp_path / "moved")
    moved = saved(table.drop(columns="split").assign(path="moved/" + table["path"]), tmp_path / "clips.csv")
    assert swept(run, moved)[0].equals(expected)
    assert f" {(table['split'] == 'valid').sum()} valid clips" in succeed("tune", run, moved, "--step", 1).out

    namesakes = saved(write_clips(tmp_path / "new", 12, seed=1).drop(columns="split"), tmp_path / "new/clips.csv")
    assert " 12 test clips" in succeed("tune", run, namesakes, "--step", 1).out
    (run / "split.csv").unlink()
    assert "split.csv" in refusal("sweep", run, moved)


def test_other_columns_are_named_once_and_users_text_stays_text(site, tmp_path):
    labels = dict(zip(LABELS, ["[/b]$x", "=1+1", ":dog:\x1b[2J"], strict=True))
    table = site.table.replace({"label": labels}).rename(columns={"label": "kind", "split": "fold", "device": "../$.$"})
    manifest = site.variant(table, tmp_path)
    run = tmp_path / "my [run]"
    options = ["--label", "kind", "--split-column", "fold"]
    shown = succeed(*site.train(run, *options, manifest=manifest, domain="../$.$")).out
    shown_by_sweep = swept(run, manifest, "--per-class")[1]
    for text in (shown, shown_by_sweep):
        assert all(label in text for label in ("[/b]$x", "=1+1", ":dog:\\x1b[2J")) and "\x1b" not in text
    assert set(scores(run, site.folder / "audio/0.wav", "--omega", "../$.$=1")[0]) == set(labels.values())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my [run]", "variant.csv"]


def test_tags_get_sigmoid_scores_and_mean_average_precision(site, tmp_path):
    manifest = site.variant(site.table.assign(label=site.table["label"] + ";" + site.table["place"]), tmp_path)
    run = tmp_path / "run"
    assert "--multi-label" in refusal(*site.train(run, manifest=manifest))
    succeed(*site.train(run, "--multi-label", "--class-weights", manifest=manifest))
    classifier = AudioClassifier.from_pretrained(run)
    path = site.folder / "audio/0.wav"
    logits = classifier(torch.tensor(soundfile.read(path, dtype="float32")[0])[None])[0]
    (row,) = json.loads(succeed("predict", run, path, "--json").out)
    assert classifier.task == "multi_label" and len(row["scores"]) == 5
    assert list(row["scores"].values()) == pytest.approx(logits.sigmoid().tolist(), abs=1e-5)
    assert set(row["tags"]) == {tag for tag, score in row["scores"].items() if score > 0.5}
    assert {"mean_average_precision", "average_precision[out]"} <= set(swept(run, manifest, "--per-class")[0])


def test_unlabelled_clips_of_a_new_microphone_join_the_training(site, tmp_path):
    table = site.table.copy()
    table.loc[:5, ["label", "device"]] = "", "watch"
    options = ["--conditional", "device", "--class-weights", "--rank", 4, "--last-blocks", 1, "--augment", "mixstyle"]
    succeed(*site.train(tmp_path / "run", *options, manifest=site.variant(table, tmp_path)))
    assert AudioClassifier.from_pretrained(tmp_path / "run").metadata["history"][-1]["chance[device]"] == 1 / 3


def test_the_top_block_is_gated_and_the_open_channels_are_stored(site, tmp_path):
    succeed(*site.train(tmp_path / "run", "--backbone", "passt-mini", "--task-epochs", 1, "--open-channels", 6))
    passt = AudioClassifier.from_pretrained(tmp_path / "run").backbone
    assert [hasattr(block, "congater") for block in passt.blocks] == [False, False, False, True]
    assert passt.congater_embedding.gate("device", "projection").open_channels == 6


def test_an_encoder_trains_without_labels_and_is_probed_for_them_afterwards(site, tmp_path):
    run = tmp_path / "run"
    manifest = site.variant(site.table.drop(columns="label"), tmp_path)
    succeed(*site.train(run, "--no-labels", manifest=manifest))
    table, shown = swept(run, manifest)
    assert table["fidelity"][0] == 1 > table["fidelity"][1] and "leakage[device]" in table and "accuracy" not in shown
    assert swept(run, site.manifest, "--label", "label")[0]["label_probe_accuracy"][0] > 0.6
    assert "no labels to predict" in refusal("predict", run, site.folder / "audio/0.wav")
    assert "no task to tune for" in refusal("tune", run, site.manifest)


def test_joint_training_stores_the_changed_backbone(site, tmp_path):
    succeed(*site.train(tmp_path / "run", "--mode", "joint", "--batch-size", 8, "--seconds", 0.1))
    weights = AudioClassifier.from_pretrained(tmp_path / "run").backbone.projector.weight
    assert not torch.equal(weights, site.model.projector.weight)


def test_export_writes_a_model_and_names_its_inputs(site, tmp_path):
    shown = succeed("export", site.run, tmp_path / "model.onnx").out
    assert (tmp_path / "model.onnx").exists() and re.search(r"Inputs: .*16000 Hz.*device.*place", shown)
    assert "device=1 place=1" in shown


def test_tune_takes_a_manifest_too_small_to_split(run, tmp_path):
    table = write_clips(tmp_path / "new", 24, seed=1)[["path", "label"]].head(2)
    shown = succeed("tune", run, saved(table, tmp_path / "new/clips.csv"), "--step", 1).out
    assert re.search(" 2 (test )?clips", shown)
