"""Which files hold the same recording, by their bytes or by their sound."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .audio import for_each_file, iter_windows, measure_files
from .decoder import AudioFileError

# Runs store fingerprints, so none of the numbers below can change.
_MIDDLE_BYTES = 2**16
_SOUND_PREFIX = "sound-"
_SOUND_RATE = 8000  # so low that a copy at any usual rate has the same sound
_SIGN_PERIOD = 2**16  # in samples
_BITS = 128
# Two sounds that differ by an angle θ differ in about θ / π of their bits. Three bits are an error of about −23 dB,
# far more than rounding to 16 bits adds. Unrelated sounds differ in half of their bits.
_MOST_DIFFERENT_BITS = 3


def originals(paths: pd.Series) -> pd.Series:
    """Give each path the first one whose file has the same bytes, or the same sound in another format."""
    same_bytes = _first_with_same_bytes(paths)
    converted = _possibly_converted(same_bytes.drop_duplicates())
    return _first_of_equals(same_bytes, converted, _sounds_of(converted))


def _first_with_same_bytes(paths: pd.Series) -> pd.Series:
    """A file is read only as far as it takes to tell."""
    candidates = paths.drop_duplicates()
    for describe in (_size, _middle_fingerprint, _digest):
        descriptions = describe_files(candidates, describe)
        candidates = candidates[descriptions.duplicated(keep=False) & (descriptions != "")]
    return _first_of_equals(paths, candidates, descriptions)


def _possibly_converted(paths: pd.Series) -> pd.Series:
    """Pick the files that are as long as one of another format. Only these are worth decoding."""
    suffixes = paths.map(lambda path: Path(path).suffix.lower())
    if suffixes.nunique() < 2:
        return paths.iloc[:0]
    sizes = measure_files(paths)
    # Hundredths, since resampling may add or drop a sample.
    lengths = {path: round(size.seconds, 2) for path, size in sizes.items() if not isinstance(size, AudioFileError)}
    formats_of_length = suffixes.groupby(paths.map(lengths)).transform("nunique")
    return paths[formats_of_length > 1]


def _sounds_of(paths: pd.Series) -> pd.Series:
    """Give files that sound the same one text. A file that cannot be read gets its path, and so equals no other."""
    earlier = _KnownClips(())
    sounds = []
    for path, fingerprint in zip(paths, fingerprints(paths), strict=True):
        if not fingerprint:
            sounds.append(path)
            continue
        match = earlier.with_sound(_as_bits(fingerprint))
        if match is None:
            earlier.add(path, fingerprint)
        sounds.append(match or fingerprint)
    return pd.Series(sounds, index=paths.index, dtype=str)


def _first_of_equals(paths: pd.Series, candidates: pd.Series, descriptions: pd.Series) -> pd.Series:
    """Replace each path that is among the candidates by the first candidate with its description."""
    if candidates.empty:
        return paths
    firsts = candidates.groupby(descriptions).transform("first")
    original_of_path = dict(zip(candidates, firsts, strict=True))
    return paths.map(lambda path: original_of_path.get(path, path))


def joined_units(names: pd.Series, files: pd.Series) -> pd.Series:
    """Give rows that share a name or a file, also by way of other rows, the lowest of their names."""
    rows = len(names)
    name_codes, sorted_names = pd.factorize(names, sort=True)
    file_codes, _ = pd.factorize(files)
    # In this graph, each row links the node of its name to the node of its file.
    links = coo_array((np.ones(rows), (name_codes, rows + file_codes)), shape=(2 * rows, 2 * rows))
    _, component_of_node = connected_components(links, directed=False)
    lowest_codes = pd.Series(name_codes).groupby(component_of_node[name_codes]).transform("min")
    return pd.Series(sorted_names[lowest_codes], index=names.index)


def describe_files(paths: pd.Series, describe: Callable[[str], str]) -> pd.Series:
    """Apply `describe` once to each file. One that cannot be opened gets an empty text, and the checks report it."""
    descriptions = dict.fromkeys(paths, "")
    for path in descriptions:
        with suppress(OSError, ValueError):
            descriptions[path] = describe(path)
    return paths.map(descriptions).astype(str)


def fingerprints(paths: pd.Series, known: Iterable[tuple[str, str]] = ()) -> pd.Series:
    """Give each path a fingerprint of its file's sound, or an empty text if the file cannot be read.

    `known` holds the path and the fingerprint of earlier clips. A file that matches one gets that fingerprint, so the
    caller can compare by equality.
    """
    earlier = _KnownClips(known)

    def fingerprint(path: str) -> str:
        try:
            bits = _sound_bits(path)
            return earlier.with_sound(bits) or earlier.with_bytes_of(path) or _as_text(bits)
        except (AudioFileError, OSError):
            return ""

    return paths.map(for_each_file(fingerprint, paths)).astype(str)


class _KnownClips:
    """Stored fingerprints, arranged so that finding a match does not take a pass through them all."""

    def __init__(self, known: Iterable[tuple[str, str]]) -> None:
        self._sounds_by_piece: dict[tuple[int, int], set[int]] = defaultdict(set)
        self._names_by_middle: dict[str, set[str]] = defaultdict(set)
        for path, fingerprint in known:
            self.add(path, fingerprint)

    def add(self, path: str, fingerprint: str) -> None:
        """Take in one more file."""
        if fingerprint.startswith(_SOUND_PREFIX):
            bits = _as_bits(fingerprint)
            for piece in _pieces(bits):
                self._sounds_by_piece[piece].add(bits)
        elif fingerprint:
            self._names_by_middle[fingerprint].add(PurePosixPath(path).name)

    def with_sound(self, bits: int) -> str | None:
        """Return the known fingerprint that is nearest to `bits`, if it is near enough."""
        candidates: set[int] = set()
        for piece in _pieces(bits):
            candidates.update(self._sounds_by_piece.get(piece, ()))
        if not candidates:
            return None
        distance, nearest = min(((bits ^ candidate).bit_count(), candidate) for candidate in candidates)
        if distance > _MOST_DIFFERENT_BITS:
            return None
        return _as_text(nearest)

    def with_bytes_of(self, path: str) -> str | None:
        """Return this file's fingerprint as runs up to version 0.3 stored it, if it is known."""
        if not self._names_by_middle:
            return None
        fingerprint = _middle_fingerprint(path)
        if fingerprint not in self._names_by_middle:
            return None
        # All clips of one length that are padded with silence share their middle, so only the name tells them apart.
        is_silent = len(set(_middle(path))) == 1
        if is_silent and Path(path).name not in self._names_by_middle[fingerprint]:
            return None
        return fingerprint


def _sound_bits(path: str) -> int:
    """Project a whole recording, less its mean, onto fixed random directions, and return the signs as bits.

    Sample i goes with a random sign to direction i modulo 128, so the cost is one multiplication a sample.
    """
    projections = np.zeros(_BITS)
    projections_of_ones = np.zeros(_BITS)
    total = 0.0
    count = 0
    for window in iter_windows(path, _SOUND_RATE, _SIGN_PERIOD):
        samples = window.numpy()
        signs = _random_signs()[: len(samples)]
        directions = np.arange(len(samples)) % _BITS
        projections += np.bincount(directions, signs * samples, minlength=_BITS)
        projections_of_ones += np.bincount(directions, signs, minlength=_BITS)
        total += float(samples.sum(dtype=np.float64))
        count += len(samples)
    # Without this, quiet clips of a recorder with a constant offset would all look alike.
    centred = projections - total / count * projections_of_ones
    return int.from_bytes(np.packbits(centred > 0).tobytes())


@cache
def _random_signs() -> np.ndarray:
    """Draw signs from a hash function, because NumPy's generators may change between its versions."""
    stream = hashlib.shake_128(b"congater-audio").digest(_SIGN_PERIOD // 8)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8))
    return 2.0 * bits - 1


def _pieces(bits: int) -> list[tuple[int, int]]:
    """Cut a fingerprint into one piece more than there may be different bits, so that a match shares a whole piece."""
    count = _MOST_DIFFERENT_BITS + 1
    width = _BITS // count
    return [(number, (bits >> (number * width)) % 2**width) for number in range(count)]


def _as_text(bits: int) -> str:
    return f"{_SOUND_PREFIX}{bits:0{_BITS // 4}x}"


def _as_bits(fingerprint: str) -> int:
    return int(fingerprint.removeprefix(_SOUND_PREFIX), 16)


def _size(path: str) -> str:
    size = Path(path).stat().st_size
    return str(size or "")  # empty files are no copies of each other


def _middle(path: str) -> bytes:
    size = Path(path).stat().st_size
    with Path(path).open("rb") as file:
        file.seek(max(0, size - _MIDDLE_BYTES) // 2)
        return file.read(_MIDDLE_BYTES)


def _middle_fingerprint(path: str) -> str:
    digest = hashlib.sha256(_middle(path)).hexdigest()
    return f"{Path(path).stat().st_size}-{digest[:16]}"


def _digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
