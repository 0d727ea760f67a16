import json

from tests.cli.program import refusal, succeed


def test_a_backbone_is_audited_with_its_own_head(site, tmp_path):
    command = ["audit", site.manifest, "--domain", "device", "--backbone", site.folder / "model", "--out", tmp_path]
    shown = succeed(*command).out
    assert all(part in shown for part in ("block 2", "Accuracy by device", "Ties to the label", "on 48 clips"))
    assert "Accuracy by device" in (tmp_path / "audit.html").read_text("utf-8")
    rows = json.loads(succeed(*command, "--domain", "place", "--json").out)
    assert [(row["domain"], row["layer"]) for row in rows] == [(d, n) for d in ("device", "place") for n in (1, 2, 3)]
    assert all(row["chance"] == 0.5 and 0 <= row["leakage"] <= 1 for row in rows)


def test_a_new_head_is_not_scored_and_labels_are_not_needed(site, tmp_path):
    options = ["--domain", "device", "--backbone", site.folder / "model", "--out", tmp_path]
    shown = succeed("audit", site.variant(site.table.assign(label=site.table["place"]), tmp_path), *options).out
    assert "Accuracy" not in shown and "Ties to the label" in shown
    shown = succeed("audit", site.variant(site.table[["path", "device"]], tmp_path), *options).out
    assert "Leakage of device" in shown and "Ties" not in shown


def test_a_run_is_audited_on_its_test_clips_at_the_given_omega(site, tmp_path):
    command = ["audit", site.manifest, "--domain", "device", "--out", tmp_path]
    shown = succeed(*command, "--run", site.run, "--omega", "device=1").out
    assert "on 12 clips" in shown and "ran at ω: device=1 place=0" in shown
    assert "Name one model" in refusal(*command)
    assert "End --out in .html" in refusal(*command, "--run", site.run, "--out", site.manifest)
