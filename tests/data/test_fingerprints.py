"""A run knows its clips again by their sound, and those of earlier runs by their bytes."""

import hashlib

import numpy as np
import pytest
import soundfile
import soxr

from congater_audio.data.manifest import read_manifest
from tests.data.corpus import RATE, tone


def fingerprints(paths, known=()):
    return read_manifest(paths, label=None, seed=None).fingerprints(known).tolist()


def noise(seed):
    return soxr.resample(np.random.default_rng(seed).normal(0, 0.02, 4000), 4000, RATE)


def written(path, samples, rate=RATE, subtype=None):
    soundfile.write(path, samples, rate, subtype)
    return path


def padded(path, hertz):
    return written(path, np.pad(tone(0.5, RATE, hertz), (0, 9 * RATE)))


def as_version_3_stored(path):
    content = path.read_bytes()
    middle = content[max(0, len(content) - 2**16) // 2 :][: 2**16]
    return f"audio/{path.name}", f"{len(content)}-{hashlib.sha256(middle).hexdigest()[:16]}"


def test_a_fingerprint_stays_what_runs_have_stored(tmp_path):
    samples = (np.arange(8000) ** 2 % 2001 - 1000).astype(np.int16)
    paths = [written(tmp_path / "a.wav", samples, 8000), tmp_path / "gone.wav"]
    assert fingerprints(paths) == ["sound-bc81974bb258c74e4773b139138e0e19", ""]


def test_clips_that_share_their_padding_or_their_offset_differ(tmp_path):
    first, second = padded(tmp_path / "a.wav", 300), padded(tmp_path / "b.wav", 900)
    quiet = [written(tmp_path / f"{seed}.wav", 0.2 + noise(seed) / 20) for seed in (0, 1)]
    known = [("", fingerprint) for fingerprint in fingerprints([first, quiet[0]])]
    assert {fingerprint for _, fingerprint in known}.isdisjoint(fingerprints([second, quiet[1]], known))


@pytest.mark.parametrize(("name", "subtype"), [("a.wav", "PCM_16"), ("a.wav", "FLOAT"), ("a.ogg", None)])
@pytest.mark.parametrize("rate", [RATE, 44100])
def test_clips_are_known_after_conversion_to_flac(tmp_path, name, subtype, rate):
    clips = [written(tmp_path / f"{seed}{name}", noise(seed), subtype=subtype) for seed in range(12)]
    stored = fingerprints(clips)
    copies = []
    for clip in clips:
        samples, _ = soundfile.read(clip)
        copies.append(written(clip.with_suffix(".flac"), soxr.resample(samples, RATE, rate), rate))
    assert len(set(stored)) == len(clips)
    assert fingerprints(copies, [("", fingerprint) for fingerprint in stored]) == stored


def test_a_near_fingerprint_counts_and_a_farther_one_does_not(tmp_path):
    clip = written(tmp_path / "a.wav", noise(0))
    (own,) = fingerprints([clip])
    bits = int(own.removeprefix("sound-"), 16)
    near = f"sound-{bits ^ (1 | 1 << 40 | 1 << 80):032x}"
    far = f"sound-{bits ^ 0b1111:032x}"
    assert fingerprints([clip], [("", near)]) == [near]
    assert fingerprints([clip], [("", far)]) == [own]


def test_clips_of_an_earlier_run_are_known_but_not_by_their_padding(tmp_path):
    clip = written(tmp_path / "clip.wav", noise(0))
    learnt, new = padded(tmp_path / "a.wav", 300), padded(tmp_path / "b.wav", 900)
    known = [as_version_3_stored(clip), as_version_3_stored(learnt)]
    assert as_version_3_stored(new)[1] == known[1][1]
    renamed = clip.rename(tmp_path / "renamed.wav")
    assert fingerprints([renamed, learnt, new], known) == [known[0][1], known[1][1], *fingerprints([new])]
