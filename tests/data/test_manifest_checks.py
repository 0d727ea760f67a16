import pytest
import soundfile

from congater_audio.data.checks import check_manifest
from congater_audio.data.manifest import read_manifest
from congater_audio.errors import InputError
from tests.data.corpus import tone, write_manifest

FAULTY = """path,label,device,room,patient,split
a.wav,dog,zoom,hall,p1,train
b.wav,Dog,i phone,hall,p2,train
gone.wav,dog,iphone,hall,p3,train
empty.wav,dog,zoom,,p3,train
text.wav,dog,zoom,hall,p3,train
./a.wav,dog,zoom,yard,p4,test
c.wav,cat,zoom,yard,p2,valid
"""
FOR_ANY_USE = [
    "is missing: '{}/gone.wav' (row 4)",
    "is empty: '{}/empty.wav' (row 5)",
    "cannot be decoded: '{}/text.wav' (row 6)",
    "more than once, with a different room: '{}/a.wav' (rows 2, 7)",
    "label differ only in case or spaces: 'dog' (rows 2, 4, 5, 6, 7); 'Dog' (row 3)",
    "device differ only in case or spaces: 'i phone' (row 3); 'iphone' (row 4)",
]
FOR_TRAINING = [
    "'{}/a.wav' (train in row 2, test in row 7)",
    "'p2' (train in row 3, valid in row 8)",
    "No train row has the label 'cat' (row 8)",
    "room has only one value in train, 'hall' (rows 2, 3, 4, 6)",
]


def read_faulty(folder, more=""):
    path = write_manifest(folder, FAULTY + more, audio="a.wav b.wav c.wav d.wav")
    (folder / "empty.wav").touch()
    (folder / "text.wav").write_text("This is no recording.")
    return read_manifest(path, ["device", "room"], group="patient")


def assert_reports(error, folder, problems):
    assert f"has {len(problems)} problems" in str(error.value)
    for problem in problems:
        assert problem.format(folder) in str(error.value)


@pytest.mark.parametrize(("for_training", "problems"), [(True, FOR_ANY_USE + FOR_TRAINING), (False, FOR_ANY_USE)])
def test_all_problems_come_at_once(tmp_path, for_training, problems):
    manifest = read_faulty(tmp_path)
    with pytest.raises(InputError) as error:
        check_manifest(manifest, for_training=for_training)
    assert_reports(error, tmp_path, problems)


def test_unreadable_rows_come_in_the_same_report(tmp_path):
    with pytest.raises(InputError) as error:
        read_faulty(tmp_path, ",,zoom,,p5,test\nd.wav,,zoom,,p6,tset\n")
    assert_reports(error, tmp_path, [*FOR_ANY_USE, *FOR_TRAINING, "path is empty: row 9", "'tset' (row 10)"])


def test_unclear_tags_raise_no_false_alarm_about_labels(tmp_path):
    path = write_manifest(tmp_path, "path,label,split\na.wav,x,train\nb.wav,x;y,train\n", audio="a.wav b.wav")
    with pytest.raises(InputError, match="has a problem:\n- These cells could each be one label or several"):
        read_manifest(path)


def test_a_sound_manifest_gives_each_clips_seconds(tmp_path):
    text = "path,label,device,split\na.wav,x,m1,train\n\nb.flac,y,m2,train\nc.wav,,m3,test\n"
    path = write_manifest(tmp_path, text, audio="a.wav c.wav")
    soundfile.write(tmp_path / "b.flac", tone(1.5, 44100), 44100)
    assert check_manifest(read_manifest(path, ["device"])).to_dict() == {2: 0.1, 4: 1.5, 5: 0.1}


def test_long_lists_end_in_a_count(tmp_path):
    path = write_manifest(tmp_path, "path,label\n" + "".join(f"{clip}.wav,{clip % 2}\n" for clip in range(500)))
    with pytest.raises(InputError, match=r"7.wav' \(row 9\) and 492 more"):
        check_manifest(read_manifest(path))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.wav,x,test\n", "No row is in the split train"),
        ("a.wav,x;y,train\nb.wav,x;z,test\n", r"the label 'z' \(row 3\)"),
        ("a.wav,x,train\nb.wav,x,train\n", "no task to learn"),
        ("a.wav,x,train\nb.wav,y,train\nlink.wav,x,test\n", "A file is in two splits"),
    ],
)
def test_what_only_training_refuses(tmp_path, rows, message):
    path = write_manifest(tmp_path, "path,label,split\n" + rows, audio="a.wav b.wav")
    (tmp_path / "link.wav").symlink_to("a.wav")
    manifest = read_manifest(path, multi_label=";" in rows)
    assert check_manifest(manifest, for_training=False).tolist() == [0.1] * len(manifest)
    with pytest.raises(InputError, match=message):
        check_manifest(manifest)


@pytest.mark.parametrize("again", ["a.wav", "./a.wav", "link.wav"])
def test_one_file_may_be_repeated_but_not_with_another_label(tmp_path, again):
    text = f"path,label,split\na.wav,x,train\nb.wav,y,train\n{again},x,train\n{again},,train\n"
    (tmp_path / "link.wav").symlink_to("a.wav")
    assert len(check_manifest(read_manifest(write_manifest(tmp_path, text, audio="a.wav b.wav")))) == 4
    manifest = read_manifest(write_manifest(tmp_path, f"{text}{again},y,train\n"))
    with pytest.raises(InputError, match=r"different label: .*a\.wav' \(rows 2, 6\)"):
        check_manifest(manifest, for_training=False)


def test_persian_keeps_its_non_joiner_in_values_and_in_messages(tmp_path):
    word = "می\u200cروم"
    text = f"path,label,split\na.wav,{word},train\nb.wav,\u200f{word},train\n"
    manifest = read_manifest(write_manifest(tmp_path, text, audio="a.wav b.wav c.wav"))
    assert manifest.table["label"].tolist() == [word, word]
    with pytest.raises(InputError, match=f"non-joiner.*'{word}' .rows 2, 3"):
        check_manifest(read_manifest(write_manifest(tmp_path, f"{text}c.wav,میروم,train\n")))


def test_a_number_written_two_ways_is_not_two_labels(tmp_path):
    path = write_manifest(
        tmp_path, "path,label,split\na.wav,1,test\nb.wav,1.0,test\nc.wav,01,test\n", audio="a.wav b.wav c.wav"
    )
    with pytest.raises(InputError, match=r"final point or \.0: '1' \(row 2\); '1\.0' \(row 3\)\. Spell"):
        check_manifest(read_manifest(path), for_training=False)


@pytest.mark.parametrize("typed", ["dog.", "DOG", "\uff44og"])
def test_a_label_typed_another_way_is_not_a_new_class(tmp_path, typed):
    path = write_manifest(tmp_path, f"path,label,split\na.wav,dog,test\nb.wav,{typed},test\n", audio="a.wav b.wav")
    with pytest.raises(InputError, match=r"'dog' \(row 2\); .* \(row 3\)\. Spell"):
        check_manifest(read_manifest(path), for_training=False)
