"""Folders, typed tables, DataFrames and datasets."""

import json
import os
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
import soundfile

from congater_audio.data import limits
from congater_audio.data.audio import read_audio
from congater_audio.data.checks import check_manifest
from congater_audio.data.folders import find_audio
from congater_audio.data.manifest import read_manifest
from congater_audio.data.sources import read_source
from congater_audio.errors import InputError
from tests.data.corpus import tone

FRAME = pd.DataFrame(
    {"path": ["a.wav", "b.wav", "c.wav"], "label": ["01", "NA", None], "mic": [1, None, 2], "split": "train"}
)
ROWS = [["a.wav", "01", "train", "1"], ["b.wav", "NA", "train", ""], ["c.wav", "", "train", "2"]]


def record(folder, names):
    """The first file lasts 0.1 s, the second 0.2 s, and so on."""
    for number, name in enumerate(names.split(), 1):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, tone(number / 10, 8000), 8000, format="WAV")


def rows(manifest):
    paths = [Path(path).relative_to(manifest.folder).as_posix() for path in manifest.table["path"]]
    return manifest.table.assign(path=paths).to_numpy().tolist()


def seconds(manifest):
    return check_manifest(manifest, for_training=False).tolist()


@pytest.mark.parametrize(
    ("names", "labels", "splits"),
    [
        ("dog/a.wav rain/a.WAV", "dog rain", None),
        ("dog/a.wav train/a.wav", "dog train", None),
        ("audio/dog/a.wav audio/rain/a.wav", "dog rain", None),
        ("train/dog/a.wav train/rain/a.wav", "dog rain", None),
        ("a.wav dog/a.wav", " dog", None),
        ("Val/dog/a.wav test/a.wav train/train/a.wav", "dog  train", "valid test train"),
        ("data/test/dog/a.wav data/train/rain/a.m4a", "dog rain", "test train"),
        ("test-clean/dog/a.MOV train-clean-100/rain/a.mkv", "dog rain", "test train"),
        ("dog/a.m4b test_tone/a.wav train_horn/a.wav", "dog test_tone train_horn", None),
        ("dog/test/a.wav rain/train/a.wav", "dog rain", "test train"),
    ],
)
def test_folders_give_labels_and_splits(tmp_path, names, labels, splits):
    record(tmp_path, f"{names} dog/._a.wav .trash/b.wav __MACOSX/dog/c.wav notes.txt")
    manifest = read_manifest(tmp_path, seed=None)
    assert [row[0] for row in rows(manifest)] == names.split()
    assert manifest.table["label"].tolist() == labels.split(" ")
    assert (None if manifest.split_was_made else " ".join(manifest.table["split"])) == splits


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.wav b.wav", "no column 'label'.*label=None.*pattern="),
        ("ann/dog/a.wav bob/cat/a.wav", "no column 'label'.*pattern="),
        ("train/dog/a.wav test/dog/a.wav extra/dog/a.wav", r"split is unknown: 'extra' \(row extra/dog/a.wav\)"),
        ("notes.txt", "holds no audio file"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, names, message):
    record(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path)


def test_a_folder_is_split_as_its_table_would_be(tmp_path):
    names = [f"{label}/{take}.wav" for label in "ab" for take in range(8)]
    record(tmp_path, " ".join(names))
    pd.DataFrame({"path": names, "label": [name[0] for name in names]}).to_csv(tmp_path / "clips.csv")
    manifest = read_manifest(tmp_path)
    assert rows(manifest) == rows(read_manifest(tmp_path / "clips.csv"))
    assert manifest.splits == ("train", "valid", "test")
    assert check_manifest(manifest)["b/0.wav"] == 0.9


def test_what_may_be_a_recording_is_not_left_out_in_silence(tmp_path):
    record(tmp_path, "dog/a.wav dog/a.TextGrid dog/b.ape notes.txt LICENSE")
    with pytest.warns(UserWarning, match=r"are left out: dog/b\.ape\.$"):
        assert len(read_manifest(tmp_path, seed=None)) == 1


def test_find_audio(tmp_path):
    record(tmp_path, "in/b.wav in/deep/a.FLAC in/._b.wav in/.old/c.wav in/notes.txt out/d.wav odd.dat")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/linked").symlink_to(tmp_path / "out")
    given = [tmp_path / name for name in ("odd.dat", "in", "in/b.wav", "in/._b.wav", "gone.wav")]
    found = ["gone.wav", "in/b.wav", "in/deep/a.FLAC", "in/linked/d.wav", "odd.dat"]
    assert find_audio(given) == [tmp_path / name for name in found]
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty holds no audio"):
        find_audio(str(tmp_path / "empty"))


@pytest.mark.parametrize(
    ("pattern", "name", "fields"),
    [
        ("{label}_{speaker}_{take}.wav", "x/07_ann-b_1.WAV", {"label": "07", "speaker": "ann-b", "take": "1"}),
        ("{label}_{take}", "dog_1.5.flac", {"label": "dog", "take": "1.5"}),
        ("{label:.+}_{take}.wav", "x/car_horn_1.wav", {"label": "car_horn", "take": "1"}),
        ("*--{label}/{fold}-*", "01--sea-waves/1-2-A.ogg", {"label": "sea-waves", "fold": "1"}),
        ("{speaker}/{label}/*", "x/ann/dog/a.wav", {"speaker": "ann", "label": "dog"}),
        ("*_{mic}(+).wav", "a_b_zoom(+).wav", {"mic": "zoom"}),
        (r"s{speaker:\d{2}}{label}.*", "s01yes.ogg", {"speaker": "01", "label": "yes"}),
    ],
)
def test_patterns_make_columns(tmp_path, pattern, name, fields):
    record(tmp_path, name)
    assert read_source(tmp_path, pattern=pattern).cells.to_dict("records") == [{"path": name, **fields}]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{label}_{take}.wav", r"does not fit 1 of 2 files: 'car_horn_1.wav'.*\{label:\.\+\}"),
        ("{label}{take}.wav", "where {label} ends"),
        ("{label}_{label}.wav", "name of its own"),
        ("{label.wav", "cannot be used"),
        ("{label:(}.wav", "cannot be used"),
        ("*.wav", "names no field"),
        ("{path}.wav", "already has the column 'path'"),
    ],
)
def test_unfit_patterns_are_refused(tmp_path, pattern, message):
    record(tmp_path, "dog_1.wav car_horn_1.wav")
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path, pattern=pattern)


def test_a_pattern_adds_to_a_table_and_replaces_nothing():
    assert read_manifest(FRAME, ["site"], pattern="{site}.wav").table["site"].tolist() == ["a", "b", "c"]
    with pytest.raises(InputError, match="already has the column 'mic'"):
        read_manifest(FRAME, pattern="{Mic}.wav")


WRITERS = {
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "t.XLSX": lambda frame, path: frame.to_excel(path, startrow=2, index=False, engine="openpyxl"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_typed_tables_give_the_rows_of_a_csv_file(tmp_path, name):
    WRITERS[name](FRAME, tmp_path / name)
    manifest = read_manifest(tmp_path / name, ["mic"])
    assert (rows(manifest), manifest.folder) == (ROWS, tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(InputError, match=f"{name} (cannot be read|is no JSON)"):
        read_manifest(tmp_path / name)


@pytest.mark.parametrize("frame", [FRAME, FRAME.set_index("path"), FRAME.convert_dtypes().set_axis([0, 0, 1])])
def test_a_dataframes_paths_start_from_the_working_directory(frame):
    manifest = read_manifest(frame, ["mic"])
    assert (rows(manifest), manifest.folder) == (ROWS, Path.cwd())


def test_lists_are_tags(tmp_path):
    FRAME.assign(label=[["rain", "dog"], [], None]).to_parquet(tmp_path / "t.parquet")
    for data in (tmp_path / "t.parquet", pd.read_parquet(tmp_path / "t.parquet")):
        assert read_manifest(data, multi_label=True).table["label"].tolist() == ["dog;rain", "-", ""]


def test_every_source_keeps_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MANIFEST_ROWS", 2)
    FRAME.to_parquet(tmp_path / "t.parquet")
    record(tmp_path, "a.wav b.wav c.wav")
    for data in (FRAME, datasets.Dataset.from_pandas(FRAME), tmp_path / "t.parquet", tmp_path):
        with pytest.raises(InputError, match="limit of 2 rows"):
            read_manifest(data)


def test_a_workbooks_sheet_is_found_and_merged_cells_fill_their_rows(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the", "label"])
    sheet = book.create_sheet("clips")
    for row in [["Spring"], [], ["Path", "Label"], ["a.wav", "dog"], ["b.wav"], ["c.wav", 7]]:
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    book.save(tmp_path / "t.xlsx")
    assert read_manifest(tmp_path / "t.xlsx", seed=None).table["label"].to_dict() == {4: "dog", 5: "dog", 6: "7"}
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="sheets 'clips', 'clips Copy'"):
        read_manifest(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,label\ntest/a.wav,x\ntrain/a.wav,y\n"},
        {
            "test/metadata.csv": "file_name,label\na.wav,x\n",
            "train/metadata.jsonl": json.dumps({"file_name": "a.wav", "label": "y"}),
        },
    ],
)
def test_a_hugging_face_audio_folder(tmp_path, tables):
    record(tmp_path, "test/a.wav train/a.wav train/unlisted.wav")
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    assert rows(read_manifest(tmp_path)) == [["test/a.wav", "x", "test"], ["train/a.wav", "y", "train"]]
    (tmp_path / name).with_suffix(".parquet").write_bytes(FRAME.to_parquet())
    with pytest.raises(InputError, match="two tables for one folder"):
        read_manifest(tmp_path)


@pytest.fixture
def dataset(tmp_path):
    """Two embedded clips of one name, and one on disk."""
    record(tmp_path, "1.wav 2.wav ann_3.wav")
    sound = [{"bytes": (tmp_path / f"{number}.wav").read_bytes(), "path": "../../bob_1.wav"} for number in (1, 2)]
    sound.append({"bytes": None, "path": str(tmp_path / "ann_3.wav")})
    plain = datasets.Dataset.from_dict(
        {"sound": sound, "path": ["stale"] * 3, "label": [1, 0, -1], "tags": [[0, 1], [], [1]]}
    )
    names = datasets.ClassLabel(names=["cat", "dog"])
    features = plain.features | {"sound": datasets.Audio(), "label": names, "tags": datasets.List(names)}
    return datasets.Dataset(plain.data, datasets.DatasetInfo(features=datasets.Features(features)))


def test_a_dataset_gives_its_audio_and_class_names(dataset):
    manifest = read_manifest(dataset.select([2, 0, 1]), ["speaker"], pattern="{speaker}_*", seed=None)
    assert manifest.table[["label", "speaker"]].to_numpy().tolist() == [["", "ann"], ["dog", "bob"], ["cat", "bob"]]
    assert seconds(manifest) == [0.3, 0.1, 0.2]
    assert read_manifest(dataset, label="tags", multi_label=True).table["label"].tolist() == ["cat;dog", "-", "dog"]
    with pytest.raises(InputError, match="does not fit 2 of 3"):
        read_manifest(dataset, pattern="{room}/*.wav")
    with pytest.raises(InputError, match="not streamed"):
        read_manifest(dataset.to_iterable_dataset())


def test_a_dataset_dict_and_its_parquet_files_give_the_splits(dataset, tmp_path):
    parts = datasets.DatasetDict(train=dataset.select([0]), validation=dataset.select([1]))
    (tmp_path / "hub/data").mkdir(parents=True)
    for split, part in parts.items():
        part.to_parquet(tmp_path / f"hub/data/{split}-00000-of-00001.parquet")
    for data in (parts, tmp_path / "hub"):
        manifest = read_manifest(data)
        assert manifest.table[["label", "split"]].to_numpy().tolist() == [["dog", "train"], ["cat", "valid"]]
        assert seconds(manifest) == [0.1, 0.2]
    assert read_manifest(datasets.DatasetDict(train=dataset)).split_was_made


def test_a_saved_manifest_takes_embedded_audio_along(dataset, tmp_path):
    read_manifest(dataset).save(tmp_path / "kept/clips.csv")
    saved = read_manifest(tmp_path / "kept/clips.csv")
    assert [path.startswith(f"{tmp_path / 'kept/clips-audio'}{os.sep}") for path in saved.table["path"]] == [1, 1, 0]
    assert seconds(saved) == [0.1, 0.2, 0.3]


def test_arrays_in_an_audio_column():
    audio = [
        {"array": np.zeros(4000, np.int16), "sampling_rate": 8000},
        {"array": tone(1, 16000), "sampling_rate": 16000},
    ]
    assert seconds(read_manifest(pd.DataFrame({"audio": audio}), label=None, seed=None)) == [0.5, 1]


@pytest.mark.parametrize(
    ("held_out", "split"),
    [
        ("test.clean-00000-of-00001", "test"),
        ("test_0", "test"),
        ("eval-00000-of-00002", "test"),
        ("my-dev2", "valid"),
        ("clean/test.100/0000", "test"),
        ("train_test_split/test", "test"),
    ],
)
def test_a_shard_has_the_split_in_its_name(tmp_path, held_out, split):
    for number, name in enumerate(("train.100-00000-of-00001", held_out)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"path": [f"/{number}.wav"], "label": [name]}).to_parquet(tmp_path / f"{name}.parquet")
    table = read_manifest(tmp_path).table
    assert table["split"].tolist() == [split if name == held_out else "train" for name in table["label"]]
    FRAME.drop(columns="split").to_parquet(tmp_path / "contest.parquet")
    with pytest.raises(InputError, match=r"split is empty: rows 0 of contest\.parquet"):
        read_manifest(tmp_path)


def test_a_table_with_tabs_need_not_quote_its_cells(tmp_path):
    sentences = ['"Stop," she said.', '"An open quotation', 'and its end"']
    (tmp_path / "cv.tsv").write_text("path\tsentence\n" + "".join(f"a.mp3\t{text}\n" for text in sentences))
    assert read_source(tmp_path / "cv.tsv").cells["sentence"].to_dict() == dict(enumerate(sentences, 2))


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
def test_integer_arrays_in_a_dataset_keep_their_full_scale(tmp_path, dtype):
    half_scale = np.full(800, np.iinfo(dtype).max // 2 + 1, dtype)
    dataset = datasets.Dataset.from_dict({"audio": [{"array": half_scale, "sampling_rate": 8000}]})
    dataset.to_parquet(tmp_path / "t.parquet")
    for data in (dataset, tmp_path / "t.parquet"):
        (path,) = read_manifest(data, label=None, seed=None).recordings()
        assert read_audio(path, 8000).tolist() == [0.5] * 800


def write_shards(folder, *names):
    for name in names:
        pd.DataFrame({"path": [f"/{name}.wav"], "label": "dog"}).to_parquet(folder / f"{name}.parquet")


def test_a_holdout_shard_is_test(tmp_path):
    write_shards(tmp_path, "holdout-00000-of-00001", "train-00000-of-00001")
    assert read_manifest(tmp_path).table["split"].tolist() == ["test", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00001", "other-00000-of-00001"], "split is unknown: 'other'"),
        (["seen-00000-of-00001", "unseen-00000-of-00001"], "split is unknown: 'seen'"),
        (["train", "extra"], "split is empty: row 0 of extra"),
    ],
)
def test_a_shard_of_an_unknown_split_is_not_trained_on(tmp_path, names, message):
    write_shards(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        read_manifest(tmp_path)


def test_a_folder_beside_train_is_not_trained_on_unless_train_is_a_class(tmp_path):
    record(tmp_path, "train/dog/a.wav train/dog/b.wav extra/dog/a.wav")
    with pytest.raises(InputError, match=r"split of others is unknown, such as 'extra/dog/a\.wav'"):
        read_manifest(tmp_path, pattern="{label}/*")
    assert read_manifest(tmp_path, pattern="{label}/*/*").table["label"].tolist() == ["extra", "train", "train"]
    for folder in ("train", "extra"):
        (tmp_path / folder / "metadata.csv").write_text("file_name,label\ndog/a.wav,dog\n")
    with pytest.raises(InputError, match="split of others is unknown"):
        read_manifest(tmp_path)
