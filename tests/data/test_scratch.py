import os
import subprocess
import sys
import tempfile
from pathlib import Path

from congater_audio.data.cache import ClipCache

HOLDER = """
from congater_audio.data.scratch import scratch_folder
folder = scratch_folder(scratch_folder)
(folder / "clip").touch()
print(folder, flush=True)
input()
"""


def test_a_killed_process_folder_is_removed_by_the_next_and_a_living_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "cwd": Path(__file__).parents[2], "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    ) as other:
        theirs = Path(other.stdout.readline().strip())
        first = ClipCache()
        assert (theirs / "clip").exists()
        other.kill()
    assert theirs.exists()
    second = ClipCache()
    assert {path.stem for path in tmp_path.glob("congater-*")} == {first.folder.name, second.folder.name}
    assert first.folder.is_dir()
