import unicodedata

import pytest

from congater_audio.data import limits
from congater_audio.data.manifest import read_manifest
from congater_audio.errors import InputError
from tests.data.corpus import write_manifest

CLEAN = """path,label,device,split,site
audio/a.wav,01,NA,train,north
audio/b.wav,None,Røde é,train,south
audio/c.wav,01,,valid,north
audio/d.wav,,NA,test,north
"""


def clean_rows(folder):
    return [
        [str(folder / "audio/a.wav"), "01", "train", "NA"],
        [str(folder / "audio/b.wav"), "None", "train", "Røde é"],
        [str(folder / "audio/c.wav"), "01", "valid", ""],
        [str(folder / "audio/d.wav"), "", "test", "NA"],
    ]


AS_SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header case and spaces": CLEAN.replace("path,label,device", " Path ,LABEL,Device\u00a0"),
    "spaces around cells": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "title": 'Clips; "final", by label\n\n' + CLEAN,
    "title that is a column name": "Label\n" + CLEAN,
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "empty first column": "".join(f",{line}" for line in CLEAN.splitlines(keepends=True)),
    "repeated header": CLEAN + CLEAN.splitlines()[0],
    "joined with byte-order marks": "".join(
        f"\ufeff{CLEAN.splitlines()[0]}\n{row}\n" for row in CLEAN.splitlines()[1:]
    ),
    "zero-width spaces": CLEAN.replace("NA,test", "N\u200bA \u2060,test\u200b").replace("device", "\u200edevice"),
    "Windows paths": CLEAN.replace("audio/", ".\\audio\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "val": CLEAN.replace("valid", "val"),
    "validation": CLEAN.replace("valid", "Validation"),
    "dev": CLEAN.replace("valid", "DEV"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, form):
    manifest = read_manifest(write_manifest(tmp_path, AS_SAVED[form]), ["device"])
    assert manifest.table.columns.tolist() == ["path", "label", "split", "device"]
    assert manifest.table.to_numpy().tolist() == clean_rows(tmp_path)
    assert (manifest.domains, manifest.multi_label, manifest.split_was_made) == (("device",), False, False)


def test_rows_are_numbered_as_in_a_spreadsheet(tmp_path):
    text = 'My clips\n\npath,label,split,note\na.wav,x,train,"two, or\nlines"\n\nb.wav,y,test\n'
    assert read_manifest(write_manifest(tmp_path, text)).table.index.tolist() == [4, 6]


def test_other_column_names_are_taken_through_options(tmp_path):
    text = "File Name;Bird;label;Recorder;Nest;Part\na.wav;wren;old;zoom;n1;train\n"
    options = {"label": "bird", "group": "nest", "path_column": "file_name", "split_column": "part"}
    manifest = read_manifest(write_manifest(tmp_path, text), ["recorder"], **options)
    assert manifest.table.to_dict("records") == [
        {"path": str(tmp_path / "a.wav"), "label": "wren", "split": "train", "group": "n1", "recorder": "zoom"}
    ]


def test_a_file_is_found_whichever_way_its_accents_are_stored(tmp_path):
    stored = unicodedata.normalize("NFD", "café.wav")
    path = write_manifest(tmp_path, "path,label,split\ncafé.wav,x,train\n", audio=stored)
    assert (tmp_path / stored).samefile(read_manifest(path).table["path"].item())


def test_no_labels_leaves_the_label_column_to_select_on(tmp_path):
    manifest = read_manifest(write_manifest(tmp_path, CLEAN), ["device"], label=None)
    assert not manifest.has_labels
    assert manifest.select(where={"label": "01"}).table.index.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("path,label\n", {}, "no rows"),
        ("file,class\na.wav,x\n", {}, "path_column=.*label=None.*'file', 'class'"),
        (CLEAN, {"domains": ["mic"]}, "no column 'mic'.*'device'"),
        (CLEAN, {"split_column": "fold"}, "no column 'fold'"),
        (CLEAN, {"domains": "device"}, "list of column names"),
        (CLEAN, {"domains": ["device", "Device"]}, "named twice"),
        (CLEAN, {"domains": ["lengths"]}, "reserved"),
        (CLEAN, {"domains": ["site"], "label": "site"}, "both the label and a domain"),
        (CLEAN.replace("site", "Label"), {}, "'label', 'Label' could each be"),
        (CLEAN.replace("None", '"None'), {}, "Row 3 .* unclosed quotation mark"),
        (CLEAN.replace("south", '"south').replace("valid,north", 'valid,12"'), {}, "Row 3 .* stray .* one cell"),
        (CLEAN.replace("site", '"site').replace("south", 'south"'), {}, "Row 1 .* stray"),
        ('path,label\na,"x\nb,y"\nc,z\n', {}, "Row 2 .* stray"),
        (CLEAN.replace("None", '"[0, 1, 0]"'), {"multi_label": True}, "a 0 or 1 for each tag"),
        (CLEAN.replace("None", "No,ne"), {}, "more cells than the header has in row 3"),
        (CLEAN.replace("audio/b", "C:\\audio\\b"), {}, r"\(row 3\)"),
        (CLEAN.replace("valid", "eval"), {}, r"split is unknown: 'eval' \(row 4\)"),
        (CLEAN.replace("valid", ""), {}, "split is empty: row 4"),
        (CLEAN.replace("split", "subset"), {}, "split_column='subset'"),
        (CLEAN.replace("None", "a|b"), {}, r"'a\|b' \(row 3\).*multi_label=True or multi_label=False"),
        (CLEAN.replace("None", '"a, b;c"'), {"multi_label": True}, "comma beside another separator"),
    ],
)
def test_unclear_manifests_are_refused_with_the_cause(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read_manifest(write_manifest(tmp_path, text), **options)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_told_to_become_utf8(tmp_path, encoding):
    (tmp_path / "m.csv").write_text(CLEAN, encoding=encoding)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize("limit", ["MAX_MANIFEST_BYTES", "MAX_MANIFEST_ROWS", "MAX_LABELS", "MAX_DOMAIN_VALUES"])
def test_limits_are_enforced(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(InputError, match="limit of 1"):
        read_manifest(write_manifest(tmp_path, CLEAN), ["device"])


def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MANIFEST_ROWS", 4)
    assert len(read_manifest(write_manifest(tmp_path, CLEAN))) == 4
    with pytest.raises(InputError, match="limit of 4 rows"):
        read_manifest(write_manifest(tmp_path, CLEAN.replace("None", '"None') + "e.wav,x,y,train\n"))


def test_tags_take_one_form(tmp_path):
    cells = ["dog;cat", "dog | cat|dog", '"cat, dog"', "\"['dog', 'cat']\"", "cat", "-", "[]", ""]
    text = "path,label,split\n" + "".join(f"{number}.wav,{cell},train\n" for number, cell in enumerate(cells))
    manifest = read_manifest(write_manifest(tmp_path, text), multi_label=True)
    assert manifest.table["label"].tolist() == ["cat;dog"] * 4 + ["cat", "-", "-", ""]
    assert manifest.counts()[["value", "clips"]].to_numpy().tolist() == [["", 1], ["-", 2], ["cat", 5], ["dog", 4]]


def test_a_single_label_may_hold_a_comma(tmp_path):
    path = write_manifest(tmp_path, 'path,label,split\na.wav,"hen, rooster",train\n')
    assert read_manifest(path, multi_label=False).table["label"].tolist() == ["hen, rooster"]


def test_select_reaches_every_column(tmp_path):
    manifest = read_manifest(write_manifest(tmp_path, CLEAN), ["device"])
    assert manifest.select("train").table.index.tolist() == [2, 3]
    assert manifest.select("val").table.index.tolist() == [4]
    assert manifest.select(where={"Site": "north", "device": "NA"}).table.index.tolist() == [2, 5]
    assert manifest.select("train").select(where={"site": "north"}).table.index.tolist() == [2]
    with pytest.raises(InputError, match=r"with split='test' has site='south'.*are 'north'\."):
        manifest.select("test", {"site": "south"})
    with pytest.raises(InputError, match=r"no column 'room'.*'site'"):
        manifest.select(where={"room": "1"})


def test_counts_cover_label_and_domains(tmp_path):
    counts = read_manifest(write_manifest(tmp_path, CLEAN), ["device"]).counts()
    assert len(counts) == 2 * 3 * 3
    assert counts[counts["clips"] > 0].to_numpy().tolist() == [
        ["label", "", "test", 1],
        ["label", "01", "train", 1],
        ["label", "01", "valid", 1],
        ["label", "None", "train", 1],
        ["device", "", "valid", 1],
        ["device", "NA", "train", 1],
        ["device", "NA", "test", 1],
        ["device", "Røde é", "train", 1],
    ]


def test_a_saved_manifest_keeps_other_columns_and_runs_no_formula(tmp_path):
    manifest = read_manifest(write_manifest(tmp_path, CLEAN.replace("None", "=1+1")), ["device"])
    manifest.select("train").save(tmp_path / "train.csv")
    assert (tmp_path / "train.csv").read_text(encoding="utf-8").splitlines() == [
        "path,label,split,device,site",
        "audio/a.wav,01,train,NA,north",
        "audio/b.wav,'=1+1,train,Røde é,south",
    ]
    assert read_manifest(tmp_path / "train.csv").table["label"].tolist() == ["01", "=1+1"]
