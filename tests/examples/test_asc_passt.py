"""The paper's recipe, on generated audio in TAU's layout."""

import json
import shutil
import statistics
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import congater_audio as ca
from congater_audio.backbones.passt_weights import SIZES
from examples import asc_passt
from tests.data.tau_folder import DEVICES, SCENES, write_tau_folder
from tests.haste import few_resamples, rough_reports

pytestmark = pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")

SMALL = "--backbone passt-mini --epochs 2 --runs 1 --batch-size 30 --seconds 0.2 --step 1 --probe paper --workers 0"


@pytest.fixture(scope="module", autouse=True)
def smaller():
    with few_resamples(), mock.patch.dict(SIZES["mini"], width=12, depth=2):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tau_folder(tmp_path_factory.mktemp("tau"))


def arguments(data, out, *more):
    return [str(data), "--out", str(out), *SMALL.split(), "--precision", "no", *map(str, more)]


def recipe(data, out, *more):
    return asc_passt.Recipe(asc_passt.parse_arguments(arguments(data, out, *more)), ca.make_accelerator())


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refuse(*arguments, **options):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    asc_passt.main(arguments(data, out, "--log-with", "tensorboard"))
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_the_defaults_are_the_papers():
    args = asc_passt.parse_arguments(["data", "--out", "out"])
    assert (args.backbone, args.epochs, args.runs, args.batch_size, args.step) == ("passt", 25, 3, 100, 0.1)
    assert (args.gate_reads, args.mixstyle, args.responses) == ("output", False, None)


def test_one_command_gives_a_run_figures_and_logs(data, finished):
    run, sweep = finished / "seed-0", finished / "seed-0/sweep-1-paper"
    model = ca.AudioClassifier.from_pretrained(run)
    assert model.labels == list(SCENES) and model.predict(next(data.glob("audio/*")))[0].label in SCENES
    assert (model.frontend.fmax, model.backbone.patchout_freq) == (15_500, 6)
    assert all(weight.any() for weight in model.gate_parameters())
    assert all((sweep / name).read_bytes().startswith(b"\x89PNG") for name in ("sweep.png", "grid.png"))
    grid = pd.read_csv(sweep / "sweep.csv")
    assert len(grid) == 16 and grid[["leakage[device]", "leakage[location]"]].notna().all(axis=None)
    assert not (run / "checkpoint").exists()
    logged = EventAccumulator(str(run / "logs/asc_passt")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([epoch["loss"] for epoch in model.metadata["history"]])


def test_a_second_call_only_prints_the_table(data, out, monkeypatch, capsys):
    before = contents(out)
    monkeypatch.setattr(ca, "fit", refuse)
    monkeypatch.setattr(ca, "sweep", refuse)
    asc_passt.main(arguments(data, out))
    assert contents(out) == before
    assert "published 72.6 63.5 67.5 58.0 55.6 58.2 56.9 57.3 50.9 55.1 60.1" in " ".join(
        capsys.readouterr().out.split()
    )


@pytest.mark.parametrize("change", [["--epochs", "3"], ["--mixstyle"], ["--gate-reads", "input"]], ids=" ".join)
def test_other_settings_never_replace_a_run_unasked(data, out, change):
    before = contents(out)
    with pytest.raises(ca.InputError, match="--overwrite"):
        asc_passt.main(arguments(data, out, *change))
    assert contents(out) == before


def test_overwrite_replaces_the_runs_and_nothing_else(data, out, monkeypatch):
    (out / "seed-0-notes.txt").write_text("mine")
    monkeypatch.setattr(ca, "sweep", refuse)
    with pytest.raises(KeyboardInterrupt):
        asc_passt.main(arguments(data, out, "--overwrite", "--gate-reads", "input", "--epochs", 1, "--workers", 1))
    assert json.loads((out / "seed-0/gates.json").read_text())["options"]["reads"] == "input"
    assert {path.name for path in out.iterdir()} == {"seed-0", "seed-0-notes.txt", "settings.json"}
    assert not (out / "seed-0/sweep-1-paper").exists()


def test_overwrite_with_a_wrong_backbone_deletes_nothing(data, out):
    before = contents(out)
    with pytest.raises(ca.InputError, match="does not exist"):
        asc_passt.main(arguments(data, out, "--overwrite", "--backbone", out / "missing.pt"))
    assert contents(out) == before


def test_an_interrupted_run_resumes_to_the_same_files(data, finished, tmp_path, monkeypatch):
    features, calls = asc_passt.Recipe.features, []

    def stop_in_the_second_epoch(self, batch):
        calls.append(batch)
        return refuse() if len(calls) == 5 else features(self, batch)

    monkeypatch.setattr(asc_passt.Recipe, "features", stop_in_the_second_epoch)
    monkeypatch.setattr(ca, "sweep", refuse)
    for stopped_before in ("run.json", "sweep-1-paper"):
        with pytest.raises(KeyboardInterrupt):
            asc_passt.main(arguments(data, tmp_path))
        assert not (tmp_path / "seed-0" / stopped_before).exists()
    assert len(calls) == 5 + 3  # a trial batch and the second epoch
    for name in ("model.safetensors", "gates.safetensors"):
        assert (tmp_path / "seed-0" / name).read_bytes() == (finished / "seed-0" / name).read_bytes()


def able_classifier(seed, clips):
    """A model whose answers depend on ω and on the device, as one trained for two epochs' would not."""
    torch.manual_seed(seed)
    passt = ca.wrap_transformer(ca.PaSST(len(SCENES), width=24, depth=1, heads=1), ["device", "location"])
    model = ca.AudioClassifier(ca.PaSSTMel(), passt, SCENES).eval()
    with torch.no_grad():
        for weight in model.gate_parameters():
            weight.normal_(std=0.3)
        with model.use_omega(device=0.9):
            embeddings = passt.head[0](ca.embed(model, clips["waveforms"])[1])
        solution = torch.linalg.pinv(embeddings, rtol=1e-3) @ torch.eye(len(SCENES))[clips["label"]]
        passt.head[1].weight.copy_(10 * solution.T)
        passt.head[1].bias.zero_()
    return model


def test_the_table_holds_each_devices_accuracy_over_the_runs(data, tmp_path):
    tau = recipe(data, tmp_path, "--batch-size", 90)
    (train,), (test,) = (tau.loader(tau.tau.select(split)) for split in ("train", "test"))
    models = [able_classifier(seed, train) for seed in range(2)]
    for seed, model in enumerate(models):
        model.save_pretrained(tmp_path / f"seed-{seed}")
    with rough_reports():
        asc_passt.main(arguments(data, tmp_path, "--runs", 2, "--probe", "none", "--batch-size", 90))
    table = pd.read_csv(tmp_path / "table.csv", index_col=[0, 1])

    parts = {name.upper(): test["device"] == code for code, name in enumerate(DEVICES)}
    parts |= {"Unseen": test["device"] >= DEVICES.index("s4"), "Overall": test["device"] >= 0}
    for device, location in [(0, 0), (0.9, 0), (1, 0.1)]:
        hits = []
        for model in models:
            with torch.no_grad(), model.use_omega(device=device, location=location):
                hits.append(100.0 * (model(test["waveforms"]).argmax(1) == test["label"]))
        for figure, function in {"mean": statistics.mean, "deviation": statistics.stdev}.items():
            expected = {name: function([one[rows].mean().item() for one in hits]) for name, rows in parts.items()}
            found = table.loc[f"ω device {device}, location {location}", figure]
            assert found.to_dict() == pytest.approx(expected, abs=0.01)
    means = table.xs("mean", level="figure")
    assert means["Overall"].iloc[:3].nunique() > 1 and means.iloc[0].nunique() > 2

    tunings = [json.loads(path.read_text()) for path in tmp_path.glob("seed-*/sweep-1-none/tuning.json")]
    tuned = [50 * sum(tuning[device]["score_after"] for tuning in tunings) for device in DEVICES]
    assert means.loc["ours, blind"].between(0, 100).all()
    assert means.loc["ours, adapted"].between(0, 100).all()
    assert means.loc["device-specific ω"].tolist() == pytest.approx(
        [*tuned, np.mean(tuned[6:]), np.mean(tuned)], abs=0.01
    )
    # Ten recording places a device, whatever the number of clips.
    assert {tuning["s6"]["groups"] for tuning in tunings} == {10}
    assert any(one["score_after"] != one["score_before"] for one in tunings[0].values())


def test_the_rows_for_new_recorders_keep_the_precision(data, finished, monkeypatch):
    monkeypatch.setattr(ca, "fit", fit := mock.Mock())
    monkeypatch.setattr(ca, "sweep", sweep := mock.Mock(side_effect=KeyboardInterrupt))
    tau, model = recipe(data, finished, "--precision", "bf16"), ca.AudioClassifier.from_pretrained(finished / "seed-0")
    with pytest.raises(KeyboardInterrupt):
        tau.rows_of_our_dials(model, tau.tau)
    assert fit.call_args.kwargs["mixed_precision"] == sweep.call_args.kwargs["mixed_precision"] == "bf16"


def test_responses_reach_device_a_only_and_mixstyle_some_batches(data, tmp_path):
    soundfile.write(tmp_path / "microphone.wav", np.hanning(32) / 2, 32_000)
    plain = recipe(data, tmp_path, "--batch-size", 60)
    (batch,) = plain.loader(plain.tau.select("train"))
    batch = {key: value.to(plain.accelerator.device) for key, value in batch.items()}

    def shares_changed(*switches):
        augmenting, mel = recipe(data, tmp_path, *switches), plain.features(batch)["mel"]
        return torch.stack([(augmenting.features(batch)["mel"] != mel).flatten(1).any(1) for _ in range(20)]).float()

    torch.manual_seed(0)
    convolved = shares_changed("--responses", tmp_path)
    assert not convolved[:, batch["device"] != 0].any() and 0.45 < convolved[:, batch["device"] == 0].mean() < 0.75
    assert 0.1 < shares_changed("--mixstyle").amax(1).mean() < 0.7


def test_the_full_size_model_takes_two_steps(data, tmp_path):
    full = recipe(data, tmp_path, "--backbone", "passt-random", "--seconds", 1, "--batch-size", 60)
    (clips,) = full.loader(full.tau.select("train"))
    rows = [
        0,
        int(((clips["device"] != clips["device"][0]) & (clips["location"] != clips["location"][0])).nonzero()[0]),
    ]
    passt = full.backbone(seed=0)
    assert sum(weight.numel() for weight in passt.gate_parameters()) == 2 * 12 * (768 * 768 + 768)
    before = passt.cls_token.detach().clone()
    batch = {key: value[rows] for key, value in clips.items()}
    history = ca.fit(passt, [batch], mode="joint", epochs=2, transform=full.features, progress=False)
    assert np.isfinite([epoch["loss"] for epoch in history]).all()
    assert not torch.equal(passt.cls_token.cpu(), before)
    assert all(weight.any() and weight.isfinite().all() for weight in passt.gate_parameters())
