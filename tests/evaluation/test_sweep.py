"""A sweep's figures, warnings, tables and files."""

import csv
import math
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from matplotlib.image import imread

from congater_audio import InputError, SweepWarning, get_omega, sweep, tune_omega, use_omega
from congater_audio.evaluation import sweeping
from congater_audio.evaluation.report import Report
from congater_audio.runtime import clips as clip_tables
from tests.evaluation.toys import clips, dictated, loader, sure_of, toy, with_adapted_dials
from tests.haste import rough_reports

pytestmark = pytest.mark.filterwarnings("ignore:.*never trained", "ignore::congater_audio.SweepWarning")


def run(columns, train=None, **options):
    options = {"forward": dictated, "omegas": [1], "probe": "linear", "progress": False} | options
    return sweep(toy(), loader(columns, 50), train and loader(train, 50), **options)


def leaking(values=2, first=0, count=120, seed=0):
    """Clips whose embedding gives the device away at ω = 0 and is noise at ω = 1."""
    generator = torch.Generator().manual_seed(seed)
    device = torch.arange(count) % values
    label = torch.arange(count) // values % 2
    noise = torch.randn(count, 32, generator=generator)
    z = noise + 3 * sure_of(device, 32)
    return {"z": z, "z_turned": noise, "logits": sure_of(label), "label": label, "device": device + first}


def test_scores_by_value_match_a_count_by_hand():
    columns = {
        "label": torch.tensor([0, 0, 0, 1, 0, 1, 1, 0, -1]),
        "logits": sure_of([0, 0, 1, 1, 1, 0, 1, 0, 0]),
        "logits_turned": sure_of([0, 1, 1, 1, 0, 1, 1, 1, 0]),
        "device": torch.tensor([0, 0, 1, 1, 2, 2, 2, -1, 0]),
        "z": torch.eye(9),
    }
    names = {"device": ["a", "b", "c"], "label": ["dog", "rain"]}
    table = run(columns, leaking(), probe=None, names=names, per_class=True).table
    expected = {
        "omega[device]": [0, 1],
        "accuracy": [5 / 8, 5 / 8],
        "accuracy[device seen]": [3 / 4, 2 / 4],
        "accuracy[device unseen]": [1 / 3, 1],
        "accuracy_constant": [5 / 8] * 2,
        "accuracy_constant[device seen]": [3 / 4] * 2,
        "accuracy_constant[device unseen]": [2 / 3] * 2,
        "accuracy_constant[device=b]": [1 / 2] * 2,
        "accuracy[device=a]": [1, 1 / 2],
        "accuracy[device=b]": [1 / 2, 1 / 2],
        "accuracy[device=c]": [1 / 3, 1],
        "recall[dog]": [3 / 5, 2 / 5],
        "recall[rain]": [2 / 3, 1],
    }
    for column, values in expected.items():
        assert table[column].tolist() == pytest.approx(values), column
    balanced = run(columns, probe=None, metric="balanced_accuracy").table["balanced_accuracy"]
    assert balanced.tolist() == pytest.approx([(3 / 5 + 2 / 3) / 2, (2 / 5 + 1) / 2])


def test_the_seen_values_can_be_named_without_the_trainings_clips():
    columns = leaking(4)
    columns["logits"] = sure_of(columns["label"] * (columns["device"] < 3))
    row = run(columns, probe=None, seen={"device": [0, 1, 2]}).table.iloc[0]
    assert (row["accuracy[device seen]"], row["accuracy[device unseen]"]) == (1, 0.5)


def skewed():
    """Of 140 clips 20 are ill, but only 3 of them on the second device. The head always answers that they are well."""
    columns = leaking(count=140)
    ill = torch.tensor([*range(0, 34, 2), 1, 3, 5])
    label = torch.zeros(140, dtype=torch.long).index_fill(0, ill, 1)
    return columns | {"label": label, "logits": sure_of(torch.zeros_like(label))}


def test_a_head_that_always_answers_the_commonest_class_gets_no_advice(capsys):
    with pytest.warns(SweepWarning, match="learnt nothing"):
        result = run(skewed())
    row = result.table.iloc[0]
    assert result.metric == "balanced_accuracy"
    assert row["balanced_accuracy"] == row["balanced_accuracy_constant"] == 0.5
    assert row["accuracy"] == pytest.approx(120 / 140) and row["worst_recall[device]"] == 0
    assert result.verdict == result.headlines == [result.learnt_nothing]
    result.show()
    shown = capsys.readouterr().out
    assert shown.count("learnt nothing") == 1 and "use ω" not in shown and "leave device" not in shown


def test_a_head_that_works_only_with_the_dial_up_has_learnt_something():
    columns = skewed()
    result = run(columns | {"logits_turned": sure_of(columns["label"])}, probe=None)
    assert result.learnt_nothing is None and "turn device to ω = 1" in result.verdict[0]
    (headline,) = result.headlines
    assert "from 50.0% to 100.0%" in headline and "commonest class gets 50.0%" in headline


def test_a_pair_of_three_clips_can_be_the_worst():
    columns = skewed()
    columns["logits"] = sure_of(columns["label"] * (columns["device"] == 0))
    result = run(columns, probe=None, names={"label": ["well", "ill"], "device": ["a", "b"]})
    assert result.table["worst_recall[device]"][0] == 0
    assert result.worst_pairs["device"][0] == "ill on b, 3 clips"
    assert any("1 have under 5 clips" in note for note in result.notes)


def test_thirty_recorders_leak_and_then_do_not(capsys):
    result = run(leaking(30, count=300, seed=1), leaking(30, count=300), probe="converged", probe_within=False)
    table = result.table
    assert table["chance[device]"].tolist() == pytest.approx([1 / 30] * 2)
    assert table["leakage[device]"].equals(table[["leakage_linear[device]", "leakage_two_layer[device]"]].max(axis=1))
    assert table["leakage[device]"][0] > 0.99 and result.removed("device") > 0.9
    assert "flatters" in result.notes[1] and not result.warnings
    result.show()
    rows = [line.split()[1:] for line in capsys.readouterr().out.splitlines()]
    assert rows.count(["100.0", "100.0", "50.0"]) == 30


def test_disjoint_splits_are_probed_inside_the_evaluated_one():
    result = run(leaking(4, first=2), leaking(2), omegas=[0])
    assert result.table["chance[device]"][0] == 0.25 and result.table["leakage[device]"][0] > 0.95
    assert "120 clips, with the linear and whitened linear probes" in result.notes[0]
    assert "cross-validated inside the evaluated split" in result.notes[1]


def test_a_probe_cannot_pass_by_knowing_the_patient():
    group = torch.arange(160) // 4
    patients = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))
    columns = leaking(count=160) | {"z": patients[group] + 0.1 * torch.randn(160, 32), "device": group % 2}
    assert run(columns, omegas=[0]).table["leakage[device]"][0] > 0.9
    assert run(columns | {"group": group}, omegas=[0]).table["leakage[device]"][0] < 0.75


def test_the_papers_probe_is_an_option():
    table = run(leaking(), leaking(), probe="paper", omegas=[0.5]).table
    assert [column for column in table if "leakage" in column and "_low" not in column and "_high" not in column] == [
        "leakage[device]",
        "leakage_paper[device]",
    ]


def test_failed_removal_is_warned_of():
    columns = leaking()
    del columns["z_turned"]
    with pytest.warns(SweepWarning, match="Removal of device has failed") as caught:
        result = run(columns, columns)
    assert result.warnings == [str(warning.message) for warning in caught]
    assert caught[0].filename == __file__


def test_gates_that_only_fit_their_own_clips_get_no_credit():
    new = leaking(seed=1)
    del new["z_turned"]
    assert run(new, leaking(), probe_within=False).removed("device") > 0.3
    assert run(new, leaking()).removed("device") < 0.01


def test_no_share_is_given_of_leakage_within_noise(capsys):
    columns = leaking(count=60)
    result = run(columns | {"z": leaking(count=60, seed=3)["z_turned"]})
    result.show()
    assert result.table.filter(like="removed").isna().all().all() and math.isnan(result.removed("device"))
    assert "no clear leakage to remove" in capsys.readouterr().out and "within noise" in result.warnings[0]
    assert result.verdict[0].startswith(result.unmeasured["device"]) and result.warnings == [
        result.unmeasured["device"]
    ]


def test_leakage_far_below_chance_is_no_proof_of_removal():
    columns = leaking(4)
    words = torch.eye(32)[torch.arange(120) // 4] + 0.01 * columns["z_turned"]  # each device has each word once
    assert "far below chance" in run(columns | {"z_turned": words}).warnings[0]


def test_one_clip_a_value_cannot_be_measured_and_the_result_says_so():
    result = run(leaking(8, count=8))
    assert "on 8 clips: fewer than two of its values" in result.unmeasured["device"] in result.warnings
    assert not run(leaking(8, count=8), probe=None).unmeasured


def speakers(numbers):
    """The device is one of two for each speaker, whose own voice is louder than it."""
    group = torch.tensor(numbers).repeat_interleave(20)
    voices = torch.randn(40, 32, generator=torch.Generator().manual_seed(1))
    columns = leaking(count=len(group), seed=numbers[0])
    turned = 0.5 * columns["z_turned"] + voices[group]
    return columns | {"z": turned + sure_of(group % 2, 32), "z_turned": turned, "device": group % 2, "group": group}


def test_a_column_that_is_constant_within_few_groups_is_learnt_from_the_trainings_groups():
    test = speakers(range(4))
    train = speakers(range(4, 40))
    result = run(test, train)
    alone = run(test, omegas=[0])
    assert result.table["leakage[device]"][0] > 0.95 > alone.table["leakage[device]"][0]
    assert 0.5 < result.removed("device") <= 1 and result.table["removed_high[device]"][1] <= 1
    assert "training's groups" in result.notes[1] and "too low" in alone.notes[1]


def test_the_verdict_names_an_omega_for_hiding_and_one_for_the_unseen_values(capsys):
    columns = leaking(4, count=200)
    lead = torch.where(columns["device"] < 2, 1, torch.tensor([-1.0, 3]).repeat_interleave(100))[:, None]
    columns |= {"logits": lead * columns["logits"], "logits_turned": (2 - lead) * columns["logits"]}
    result = run(columns, leaking(2), omegas=[0.5, 1])
    (verdict,) = result.verdict
    assert verdict.startswith("To hide device, use ω = 1. A probe then reads") and "instead of 100%" in verdict
    assert "on unseen values of device, turn device to ω = 0.5: it goes from 50.0% to 100.0%" in verdict
    result.show()
    assert capsys.readouterr().out.startswith(verdict)
    assert "leave device at ω = 0" in run(leaking(), probe=None).verdict[0]


def test_the_worst_pair_of_label_and_domain_is_shown(capsys):
    columns = leaking()
    wrong = (columns["label"] == 1) & (columns["device"] == 0) & (torch.arange(120) < 96)
    columns["logits_turned"] = columns["logits"]
    columns["logits"] = sure_of(columns["label"] * ~wrong)
    result = run(columns, probe=None, names={"label": ["well", "ill"], "device": ["a", "b"]})
    result.show()
    assert result.table["worst_recall[device]"].tolist() == pytest.approx([0.2, 1])
    assert "20.0 ill on a, 30 clips" in " ".join(capsys.readouterr().out.split())


def test_kept_columns_show_a_loss_that_the_variance_does_not():
    columns = leaking(count=300)
    mood = torch.randint(3, (300,))
    age = columns["z"][:, 5].clone()
    columns["z"] = torch.cat([columns["z"], 0.01 * sure_of(mood, 3)], 1)
    columns["z_turned"] = torch.cat([columns["z_turned"], torch.zeros(300, 3)], 1)
    result = run(columns | {"keep:label": mood, "age": age}, keep=["keep:label", "age"])
    last = result.table.iloc[-1]
    assert last["kept"] > 0.99 and last["kept[label]"] < 0.2 and last["kept[age]"] > 0.99
    assert result.table["readable[label]"][0] == 1 and "a probe reads label at" in result.verdict[0]


def test_all_dials_are_turned_together_at_every_omega():
    options = {"omegas": [0.5, 1], "probe": "linear", "progress": False}
    columns = leaking() | {"place": torch.arange(120) // 60}
    result = sweep(toy(["device", "place"]), loader(columns), forward=dictated, **options)
    together = result.together()
    assert together["omega[place]"].tolist() == [0, 0.5, 1] and together["leakage[device]"].notna().all()
    assert len(result.table) == 7 and result.verdict[-1].startswith("With all dials at 1")


def test_twenty_adapted_dials_stay_at_their_omega_and_add_no_settings():
    model = with_adapted_dials(20)
    omegas_used = []

    def forward(model, batch):
        omegas_used.append(get_omega(model))
        return dictated(model, batch)

    options = {"forward": forward, "omegas": [0.5, 1], "probe": None, "progress": False}
    result = sweep(model, loader(leaking(), 120), **options)
    assert result.domains == ("device",) and list(result.table.filter(like="omega")) == ["omega[device]"]
    assert [omega["device"] for omega in omegas_used] == [0, 0, 0.5, 1]  # one batch is tried first
    assert all(omega["phone 7"] == 0.75 for omega in omegas_used)

    omegas_used.clear()
    result = sweep(model, loader(leaking(), 120), domains=["phone 7"], **options)
    assert [(omega["phone 7"], omega["phone 8"]) for omega in omegas_used[1:]] == [(0, 0.75), (0.5, 0.75), (1, 0.75)]
    assert result.compensating == ("phone 7",)
    assert "leave phone 7" not in result.verdict[0] and "no ω is clearly better than 0" in result.verdict[0]


def test_removal_that_only_hides_is_warned_of():
    columns = leaking(count=200)
    common = columns["z_turned"][:, :1]
    faint = torch.cat([common, common + 1e-3 * columns["device"][:, None], columns["z_turned"][:, 2:]], 1)
    result = run(columns | {"z_turned": faint}, probe="all")
    assert result.removed("device") < 0.05 and any("partly hide device" in warning for warning in result.warnings)


def test_a_dial_that_costs_accuracy_says_so(capsys):
    columns = leaking()
    wrong = torch.where(torch.arange(120) < 24, 1 - columns["label"], columns["label"])
    result = run(columns | {"logits_turned": sure_of(wrong)})
    result.show()
    assert "change in accuracy -20.0 (" in capsys.readouterr().out
    assert len(result.warnings) == 1 and "costs 20.0 points of accuracy" in result.warnings[0]


def test_kept_is_the_share_of_the_other_variance_that_can_be_rebuilt():
    columns = leaking(count=2000)
    columns["z_turned"] = columns["z_turned"] * (torch.arange(32) >= 8) * torch.arange(32)
    table = run(columns, probe=None).table
    assert table["kept"].tolist() == pytest.approx([1, 24 / 32], abs=0.02)
    assert table["kept_low"][1] < table["kept"][1] < table["kept_high"][1]


def test_kept_is_1_at_omega_0_with_fewer_clips_than_directions():
    z = torch.randn(100, 200, generator=torch.Generator().manual_seed(0)) / torch.arange(1, 201) ** 0.5
    kept = run(leaking(count=100) | {"z": z, "z_turned": z * (torch.arange(200) < 4)}, probe=None).table["kept"]
    assert kept[0] == 1 and 0.3 < kept[1] < 0.7


def test_sweeping_and_tuning_work_under_inference_mode():
    model = toy()
    options = {"omegas": [1], "probe": "converged"}
    expected = sweep(model, loader(clips()), progress=False, **options).table, tune_omega(model, loader(clips()))
    with torch.inference_mode():
        batches = list(loader(clips()))
        pd.testing.assert_frame_equal(sweep(model, batches, progress=False, **options).table, expected[0])
        assert tune_omega(model, batches).gain == pytest.approx(expected[1].gain, abs=1e-2)


def test_persian_text_is_printed_as_it_is_spelt(capsys):
    run(leaking(), probe=None, names={"device": ["\u0645\u06cc\u200c\u0634\u0648\u062f", "b"]}).show()
    assert "\u06cc\u200c\u0634" in capsys.readouterr().out


@pytest.mark.parametrize("tags", [False, True])
def test_a_domain_tied_to_the_label_is_warned_of(tags):
    columns = leaking()
    columns["label"] = torch.stack([columns["device"], columns["label"]], 1) if tags else columns["device"]
    with pytest.warns(SweepWarning, match=r"device is tied to the label.*100%"):
        run(columns, probe=None)


def test_thousands_of_classes_and_values_stay_small(capsys):
    columns = leaking(count=600) | {"logits": torch.zeros(600, 20_000), "label": torch.arange(600) * 33}
    result = run(columns | {"device": torch.arange(600) // 2 * 300}, probe=None, omegas=[0])
    result.show()
    assert result.table.filter(like="accuracy[device=").shape == (1, 300)
    assert "250 more in the CSV" in " ".join(capsys.readouterr().out.split())


def test_a_grid_equals_plain_passes_however_it_is_portioned(monkeypatch):
    model = toy(["device", "place"])
    columns = clips(device=2, place=2)
    for weight in model.gate_parameters():
        weight.data.normal_()
    model.set_omega(place=0.3)
    options = {"grid": True, "omegas": [1, 0.5], "probe": None, "progress": False}
    table = sweep(model, loader(columns, shuffle=True), **options).table
    assert len(table) == 9 and table["accuracy"].nunique() > 2 and model.get_omega() == {"device": 0, "place": 0.3}
    for device, place, accuracy in table[["omega[device]", "omega[place]", "accuracy"]].to_numpy():
        with use_omega(model, device=device, place=place):
            assert accuracy == pytest.approx((model(columns["frames"]).argmax(1) == columns["label"]).double().mean())
    monkeypatch.setattr(sweeping, "_BYTES_AT_ONCE", 1)
    pd.testing.assert_frame_equal(sweep(model, loader(columns, shuffle=True), **options).table, table)


def test_users_text_stays_text_in_tables_figures_and_files(tmp_path, capsys):
    domains = ["=$\\bad{$", "../[/b]"]
    columns = clips(device=2, place=2)
    columns |= {domains[0]: columns.pop("device"), domains[1]: columns.pop("place")}
    names = {domains[0]: ["=1+1", "[red]:dog:\x1b[2J"]}
    options = {"grid": True, "omegas": [1], "probe": "paper", "names": names, "progress": False}
    result = sweep(toy(domains), loader(columns), loader(columns), **options)
    result.show()
    shown = capsys.readouterr().out
    assert "[red]:dog:\\x1b[2J" in shown and "../[/b]" in shown and "\x1b" not in shown

    written = result.save(tmp_path / "out")
    assert sorted(written) == sorted(tmp_path.rglob("*.*"))
    assert [path.name for path in written] == [
        "sweep.csv",
        "sweep.png",
        "sweep.pdf",
        "grid.png",
        "grid.pdf",
        "sweep.html",
    ]
    assert all(imread(path).std() > 0.05 for path in written[1:4:2]) and written[2].read_bytes().startswith(b"%PDF")
    pd.testing.assert_frame_equal(pd.read_csv(written[0]), result.table, check_dtype=False, atol=1e-5)
    header = next(csv.reader(written[0].read_text("utf-8").splitlines()))
    assert all(name[0].isalpha() for name in header) and any(name.endswith("==1+1]") for name in header)


def test_saving_replaces_an_earlier_sweep_whole_or_not_at_all(tmp_path, monkeypatch):
    first = run(leaking(), probe=None)
    second = run(leaking(), probe=None, omegas=[0.5])
    with rough_reports():
        first.save(tmp_path)
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(InputError, match="is an input"):
            second.save(tmp_path, inputs=[tmp_path / "sweep.csv"])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Report, "_page", Mock(side_effect=KeyboardInterrupt))
            second.save(tmp_path)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

        (tmp_path / "grid.png").write_bytes(b"of an earlier grid")
        second.save(tmp_path)
    assert pd.read_csv(tmp_path / "sweep.csv")["omega[device]"].tolist() == [0, 0.5]
    assert not (tmp_path / "grid.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"omegas": [1.5]}, "1.5"),
        ({"omegas": [float("nan")]}, "nan"),
        ({"omegas": torch.linspace(0, 1, 60).tolist(), "grid": True}, "more than 2,601 settings"),
        ({"grid": True, "domains": ["device"]}, "exactly two domains"),
        ({"domains": ["mic"]}, "device, place"),
        ({"keep": ["place"]}, "cannot also be in keep"),
        ({"probe": "strong"}, "'converged', 'whitened', 'linear', 'paper'"),
    ],
)
def test_bad_options_are_refused_before_a_batch_is_read(options, message):
    with pytest.raises(InputError, match=message):
        sweep(toy(["device", "place"]), [], **options)


def test_probes_too_large_to_allocate_are_refused(monkeypatch):
    monkeypatch.setattr(clip_tables, "MAX_CELLS", 10_000)
    with pytest.raises(InputError, match="Probes for 30 values of device"):
        run(leaking(30))


def test_outputs_that_cannot_be_scored_are_named():
    columns = leaking()
    columns["z"][70] = torch.nan
    with pytest.raises(InputError, match="non-finite"):
        run(columns)
    uneven = [leaking(), leaking() | {"logits": torch.zeros(120, 5)}]
    with pytest.raises(InputError, match="batches differ in their keys"):
        sweep(toy(), uneven, forward=dictated, progress=False)
