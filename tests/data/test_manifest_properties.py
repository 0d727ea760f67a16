import csv
import io
import tempfile
import unicodedata
from contextlib import suppress
from pathlib import Path

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from congater_audio.data.manifest import read_manifest
from congater_audio.data.table import read_table
from congater_audio.errors import InputError
from tests.data.corpus import write_manifest

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
texts = st.sampled_from(["01", "1.0", "NA", "None", "nan", "=A1", "-3", "@x", "path", "a\nb"]) | st.text(
    "abZ09 ,;|\t\"'=-#$éß日\u0301", max_size=6
).map(lambda text: unicodedata.normalize("NFC", text).strip())
rows = st.lists(st.tuples(texts, st.sampled_from(["train", "valid", "test"]), texts), min_size=1, max_size=8)


def as_text(records, delimiter=",", ending="\n", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting).writerows(records)
    return text.getvalue()


@seeded
@given(
    rows.filter(lambda rows: not any(cell.startswith("'") for row in rows for cell in row)),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([[], [["Clips, spring; v2"], []]]),
    st.sampled_from([str.lower, str.upper, " {} ".format]),
)
def test_any_dialect_gives_the_cells_and_row_numbers(rows, delimiter, ending, quoting, mark, title, respell):
    header = [respell(name) for name in ("path", "label", "split", "device")]
    records = [*title, header, *([f"{number}.wav", *row] for number, row in enumerate(rows))]
    with tempfile.TemporaryDirectory() as folder:
        path = write_manifest(Path(folder), mark + as_text(records, delimiter, ending, quoting))
        table = read_manifest(path, ["device"], multi_label=False).table
    assert list(table[["label", "split", "device"]].itertuples(index=False, name=None)) == rows
    assert table.index.tolist() == list(range(len(title) + 2, len(records) + 1))


@seeded
@given(rows, st.booleans(), st.sampled_from([".", "run"]))
def test_saving_and_reading_changes_nothing(rows, multi_label, destination):
    records = [["path", "label", "split", "device"]]
    for number, (label, split, device) in enumerate(rows):
        records.append([f"{number}.wav", label.replace(",", ";") if multi_label else label, split, device])
    with tempfile.TemporaryDirectory() as folder:
        first = read_manifest(write_manifest(Path(folder), as_text(records)), ["device"], multi_label=multi_label)
        first.save(Path(folder, destination, "saved.csv"))
        second = read_manifest(Path(folder, destination, "saved.csv"), ["device"], multi_label=multi_label)
    pd.testing.assert_frame_equal(second.table, first.table)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", "c", "a;d", ""]), st.sampled_from([*"pqrstuvwx", ""])), max_size=40),
    st.booleans(),
    st.integers(-5, 2**40),
)
def test_a_made_split_keeps_groups_whole_and_every_label_in_train(rows, multi_label, seed):
    rows = [("a", "p"), ("a", "q"), ("b", "r"), *rows]
    records = [["path", "label", "nest"], *([f"{number}.wav", *row] for number, row in enumerate(rows))]
    with tempfile.TemporaryDirectory() as folder:
        path = write_manifest(Path(folder), as_text(records))
        table = read_manifest(path, group="nest", multi_label=multi_label, seed=seed).table
    assert set(table["split"]) <= {"train", "valid", "test"}
    assert (table[table["group"] != ""].groupby("group")["split"].nunique() == 1).all()
    labels = table["label"].str.split(";").explode() if multi_label else table["label"]
    assert set(labels.loc[table.index[table["split"] == "train"]]) == set(labels)


@seeded
@given(st.lists(st.sampled_from([*',,,;\t"\n\n\r |-', "a.wav", "train", "x", "\0"])).map("".join), st.booleans())
def test_damaged_text_is_read_or_refused_but_never_crashes(body, multi_label):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        path = write_manifest(Path(folder), "path,label,device,split\n" + body)
        manifest = read_manifest(path, ["device"], multi_label=multi_label or None)
        assert set(manifest.table["split"]) <= {"train", "valid", "test"}
        assert (manifest.table["path"] != "").all()


@settings(seeded, max_examples=150)
@given(
    st.lists(
        st.lists(st.sampled_from(["", "x", "x", '"quiet', '12"', '"', '"a, b"', "\ufeffx"]), max_size=3), min_size=1
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(0, 3),
    st.booleans(),
)
def test_a_typed_table_comes_back_with_all_its_rows_or_with_a_message(notes, delimiter, ending, position, joined):
    paths = [f"{number}.wav" for number in range(len(notes))]
    header = ["a", "b", "c"]
    header.insert(position, "path")
    lines = ["\ufeff" + delimiter.join(header)]
    for path, cells in zip(paths, notes, strict=True):
        lines.append(delimiter.join([*(cells + [""] * 3)[:position], path, *cells[position:]]))
    if joined:
        lines.insert(2, lines[0])
    stray = any(cell in ('"', '"quiet') for cells in notes for cell in cells)
    with tempfile.TemporaryDirectory() as folder:
        try:
            table, problems = read_table(write_manifest(Path(folder), ending.join(lines)), ["path"])
        except InputError as error:
            assert "quotation mark" in str(error)
            assert stray
        else:
            assert len(table) == len(paths) or (stray and problems)
            assert table["path"].tolist() == paths or stray  # two marks in one row join its cells, and lose no row
