"""Audio files and arrays as mono float32 waveforms at a chosen rate."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError
from ..files import StrPath

_BLOCK_FRAMES = 1 << 16
_MP3_RUN_UP_FRAMES = 1 << 15
_MOST_CHANNELS = 64  # only tells an array's two axes apart; files may have more
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's frame count for a header that gives none

_MISSING = ("is missing", "Check the path.")
_UNREADABLE = ("cannot be opened", "Check its permissions.")
_EMPTY = ("is empty", "Export the recording again.")
_UNDECODABLE = ("cannot be decoded", "It is damaged or in another format; convert it to WAV, FLAC, Ogg or MP3.")
_NOT_FINITE = ("holds NaN or infinite samples", "Export the recording again.")


class AudioFileError(InputError):
    """An unusable audio file. `cause` and `fix` let a report gather the files that share a fault."""

    cause: str
    fix: str


def read_audio(path: StrPath, sample_rate: int) -> Tensor:
    """A whole file as `[samples]`, mixed down and resampled."""
    with _open(path) as file:
        return _join(_resampled(file, _mono_blocks(file), sample_rate))


def iter_windows(path: StrPath, sample_rate: int, window: int) -> Iterator[Tensor]:
    """What `read_audio` gives, in consecutive pieces of `window` samples and in bounded memory.

    The last piece may be shorter.
    """
    if window < 1:
        raise InputError(f"A window needs at least one sample, not {window}.")
    with _open(path) as file:
        waiting: list[np.ndarray] = []
        for block in _resampled(file, _mono_blocks(file), sample_rate):
            waiting.append(block)
            if sum(map(len, waiting)) >= window:
                samples = np.concatenate(waiting)
                whole = len(samples) - len(samples) % window
                yield from map(torch.tensor, samples[:whole].reshape(-1, window))
                waiting = [samples[whole:]]
        if any(map(len, waiting)):
            yield _join(waiting)


def read_crop(path: StrPath, sample_rate: int, samples: int, *, random: bool = False) -> tuple[Tensor, bool]:
    """At most `samples` samples of a file, and whether it had to be cropped for that.

    The crop is the middle, or lies at an offset drawn from torch's global generator. Only the crop is decoded.
    """
    with _open(path) as file:
        needed = math.ceil(samples * file.samplerate / sample_rate)
        if file.frames <= needed:
            return _join(_resampled(file, _mono_blocks(file), sample_rate))[:samples], False
        position = torch.rand((), dtype=torch.float64).item() if random else 0.5
        if file.frames != _UNKNOWN_LENGTH:
            _seek(file, int(position * (file.frames - needed + 1)))
            blocks = list(_mono_blocks(file, needed))
            if sum(map(len, blocks)) == needed:
                return _join(_resampled(file, blocks, sample_rate))[:samples], True
    # The header of a streamed recording may give no length or too great a one, and then only decoding tells.
    waveform = read_audio(path, sample_rate)
    spare = max(len(waveform) - samples, 0)
    start = int(position * (spare + 1))
    return waveform[start : start + samples].clone(), spare > 0


def measure_seconds(path: StrPath) -> float:
    """A file's duration. Raises `AudioFileError` for every file that `read_audio` would refuse."""
    with _open(path) as file:
        # Plain integer samples always decode. Compressed and float ones can hide damage behind a sound header.
        plain = file.subtype.startswith("PCM") and file.format != "FLAC"
        frames = file.frames if plain else sum(map(len, _mono_blocks(file)))
        if frames == 0:
            raise _refusal(path, _EMPTY)
        return float(frames / file.samplerate)


def as_waveform(array_or_tensor: ArrayLike | Tensor, rate: int, sample_rate: int) -> Tensor:
    """Samples recorded at `rate` as mono `[samples]` at `sample_rate`.

    Takes `[samples]`, `[channels, samples]` or `[samples, channels]`. Integer PCM is scaled to [-1, 1).
    """
    _check_rate(rate)
    _check_rate(sample_rate)
    if isinstance(array_or_tensor, Tensor):
        tensor = array_or_tensor.detach().cpu()
        array_or_tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        array = np.asarray(array_or_tensor)
    except ValueError as error:
        raise InputError("The waveform's rows differ in length. Pass one recording at a time.") from error
    samples = _frames_by_channels(_as_float(array)).mean(axis=1)
    if not np.isfinite(samples).all():
        raise InputError("The waveform holds NaN or infinite samples. Check the step that made it.")
    if rate != sample_rate:
        samples = soxr.resample(samples, rate, sample_rate)
    if len(samples) == 0:
        raise InputError(f"The waveform is shorter than one sample at {sample_rate} Hz. Check its rate.")
    return torch.from_numpy(samples)


def _as_float(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    if array.dtype.kind not in "iu" or array.dtype.itemsize > 4:
        raise InputError(
            f"Samples of type {array.dtype} have no known full scale. "
            "Pass floats in [-1, 1], or integer PCM of 8, 16 or 32 bits."
        )
    full_scale = 2.0 ** (8 * array.dtype.itemsize - 1)
    return array.astype(np.float32) / full_scale - (1.0 if array.dtype.kind == "u" else 0.0)


def _frames_by_channels(array: np.ndarray) -> np.ndarray:
    if array.size == 0:
        raise InputError("The waveform is empty. Pass at least one sample.")
    if array.ndim == 1 or (array.ndim == 2 and 1 in array.shape):
        return array.reshape(-1, 1)
    if array.ndim == 2 and min(array.shape) <= _MOST_CHANNELS < max(array.shape):
        return array if array.shape[1] <= _MOST_CHANNELS else array.T
    raise InputError(
        f"A waveform of shape {list(array.shape)} has no clear time axis. Pass one recording as [samples], "
        f"[channels, samples] or [samples, channels], with at most {_MOST_CHANNELS} channels and more samples."
    )


def _check_rate(rate: int) -> None:
    if not 1 <= rate < math.inf:
        raise InputError(f"A sample rate is a positive number of hertz, such as 16000, not {rate}.")


class _SequentialFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile otherwise seeks after every read, which makes the MP3 decoder click between blocks.
        return False


@contextmanager
def _open(path: StrPath) -> Iterator[soundfile.SoundFile]:
    try:
        if not Path(path).is_file():
            raise _refusal(path, _MISSING)
        # libsndfile gives one vague error for a file that is locked, empty or damaged.
        with Path(path).open("rb", buffering=0) as raw:
            if not raw.read(1):
                raise _refusal(path, _EMPTY)
    except OSError as error:
        raise _refusal(path, _UNREADABLE) from error
    if Path(path).suffix.lower() == ".raw":  # no header, so no rate
        raise _refusal(path, _UNDECODABLE)
    try:
        with _SequentialFile(path) as file:
            yield file
    except soundfile.SoundFileError as error:
        raise _refusal(path, _UNDECODABLE) from error


def _seek(file: soundfile.SoundFile, frame: int) -> None:
    # An MP3 frame borrows bits from those before it, so the decoder gives silence at first and needs a run-up.
    run_up = min(frame, _MP3_RUN_UP_FRAMES) if file.format == "MP3" else 0
    file.seek(frame - run_up)
    file.read(run_up)


def _mono_blocks(file: soundfile.SoundFile, frames: int = _UNKNOWN_LENGTH) -> Iterator[np.ndarray]:
    while frames and len(block := file.read(min(frames, _BLOCK_FRAMES), dtype="float32", always_2d=True)):
        if not np.isfinite(block).all():
            raise _refusal(file.name, _NOT_FINITE)
        frames -= len(block)
        yield block.mean(axis=1)


def _resampled(file: soundfile.SoundFile, blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    _check_rate(sample_rate)
    if file.samplerate != sample_rate:
        blocks = _through(soxr.ResampleStream(file.samplerate, sample_rate, num_channels=1), blocks)
    samples = 0
    for block in blocks:
        samples += len(block)
        yield block
    if samples == 0:
        raise _refusal(file.name, _EMPTY)


def _through(resampler: soxr.ResampleStream, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _join(blocks: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(blocks)))


def _refusal(path: StrPath, fault: tuple[str, str]) -> AudioFileError:
    # Set as attributes, since a DataLoader rebuilds a worker's error from its message alone.
    cause, fix = fault
    error = AudioFileError(f"The audio file {path} {cause}. {fix}")
    error.cause, error.fix = cause, fix
    return error
