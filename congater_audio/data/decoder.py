"""An open audio file, decoded by FFmpeg through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import av
import numpy as np

from ..errors import InputError
from ..files import StrPath
from .samples import as_float, fault_of, mix_down

_BLOCK_SAMPLES = 1 << 16
_RUN_UP_SAMPLES = 1 << 15  # a lossy frame leans on those before it, so decoding starts early
_PADDING_SAMPLES = 1 << 13  # what an encoder may add to the length that it states

_OPTIONS = {
    # Recordings only: FFmpeg would also follow a playlist to other files.
    "format_whitelist": "aac,aiff,amr,asf,au,avr,caf,flac,iff,ircam,matroska,mov,mp3,nistsphere,ogg,pvf,voc,w64,wav,wv",
    "max_probe_packets": "1",  # by default a short WAV file is searched whole for a hidden codec
}
# Bare runs of frames, in which the tag of a joined file or a last half frame is no damage.
_FRAME_RUNS = ("mp3", "aac")

EMPTY = ("is empty", "Export the recording again.")
_MISSING = ("is missing", "Check the path.")
_UNREADABLE = ("cannot be opened", "Check its permissions.")
_NO_SOUND = ("has no sound track", "Record or export it with sound.")
_UNDECODABLE = ("cannot be decoded", "It is damaged or in another format; convert it to WAV, FLAC, Ogg or MP3.")


class AudioFileError(InputError):
    """An unusable audio file. `cause` and `fix` let a report gather the files that share a fault."""

    cause: str
    fix: str


def refusal(path: StrPath, fault: tuple[str, str]) -> AudioFileError:
    # Set as attributes, since a DataLoader rebuilds a worker's error from its message alone.
    cause, fix = fault
    error = AudioFileError(f"The audio file {path} {cause}. {fix}")
    error.cause, error.fix = cause, fix
    return error


class Decoder:
    """The first sound track of a file. `stated_samples` is the header's word or a guess, and 0 without either."""

    def __init__(self, path: StrPath, container: av.container.InputContainer) -> None:
        if not container.streams.audio:
            raise refusal(path, _NO_SOUND)
        self.path, self._container, self._stream = path, container, container.streams.audio[0]
        codec = self._stream.codec_context
        if codec is None or not codec.sample_rate or not self._stream.time_base:
            raise refusal(path, _UNDECODABLE)
        codec.thread_count = 1  # files are decoded side by side already
        self.rate = codec.sample_rate
        self._samples_a_tick = float(self._stream.time_base) * self.rate
        ticks, microseconds = self._stream.duration, container.duration or 0
        self.stated_samples = round(ticks * self._samples_a_tick if ticks else microseconds * self.rate / av.time_base)
        self._is_pcm = codec.name.startswith("pcm_")
        self._is_integer_pcm = self._is_pcm and not codec.name.startswith("pcm_f")

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Mono samples with their rate, which may change where two files were joined."""
        return self._blocks(self._frames())

    def seconds(self) -> float:
        # Plain integer samples always decode. Compressed and float ones can hide damage behind a sound header.
        if self._is_integer_pcm and self._container.format.name == "wav" and self.stated_samples:
            return self.stated_samples / self.rate
        self._is_seekable()  # remembered now, for the loader's workers to inherit
        runs = groupby(self.blocks(), itemgetter(0))
        return sum(sum(len(block) for _, block in run) / rate for rate, run in runs)

    def excerpt(self, start: int, samples: int) -> np.ndarray | None:
        """Mono samples at `rate`, decoded alone. None where seeking cannot be trusted to find them."""
        if not self._is_seekable():
            return None
        origin, early = self._stream.start_time or 0, start - (0 if self._is_pcm else _RUN_UP_SAMPLES)
        if early > 0:
            try:
                self._container.seek(origin + int(early / self._samples_a_tick), stream=self._stream)
            except av.FFmpegError:
                return None
        frames: list[av.AudioFrame] = []
        wanted = samples
        for frame in self._frames():
            if frame.pts is None or frame.sample_rate != self.rate:
                return None
            if not frames:
                skipped = start - round((frame.pts - origin) * self._samples_a_tick)
                if skipped >= frame.samples:
                    continue
                wanted += skipped
            frames.append(frame)
            wanted -= frame.samples
            if wanted <= 0:
                mono = np.concatenate([block for _, block in self._blocks(iter(frames))])
                return mono[skipped : skipped + samples] if skipped >= 0 else None
        return None

    def _is_seekable(self) -> bool:
        if self._is_pcm or self._stream.codec_context.name == "flac":
            return True
        file = Path(self.path).absolute()
        packed = _samples_in_packets(file, file.stat().st_size, file.stat().st_mtime_ns)
        return abs(packed - self.stated_samples) <= _PADDING_SAMPLES

    def _frames(self) -> Iterator[av.AudioFrame]:
        for packet in self._container.demux(self._stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                # PCM fails only on a last sample that broke off.
                if not self._is_pcm and self._container.format.name not in _FRAME_RUNS:
                    raise

    def _blocks(self, frames: Iterator[av.AudioFrame]) -> Iterator[tuple[int, np.ndarray]]:
        for (rate, channels), alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels)):
            waiting, count = [], 0
            for frame in alike:
                stored = frame.to_ndarray()
                waiting.append(stored if len(stored) == channels else stored.reshape(-1, channels).T)
                count += frame.samples
                if count >= _BLOCK_SAMPLES:
                    yield rate, self._mono(waiting)
                    waiting, count = [], 0
            if count:
                yield rate, self._mono(waiting)

    def _mono(self, pieces: list[np.ndarray]) -> np.ndarray:
        channels = as_float(np.concatenate(pieces, axis=1))
        if not self._is_integer_pcm and (fault := fault_of(channels)):
            raise refusal(self.path, fault)
        return mix_down(channels)


@contextmanager
def open_audio(path: StrPath) -> Iterator[Decoder]:
    """Whatever goes wrong with the file inside the block becomes an `AudioFileError`."""
    file = Path(path).absolute()  # FFmpeg takes a relative name with a colon for an address
    try:
        if not file.is_file():
            raise refusal(path, _MISSING)
        if not file.stat().st_size:
            raise refusal(path, EMPTY)
        with _open_container(file) as container:
            yield Decoder(path, container)
    except PermissionError as error:
        raise refusal(path, _UNREADABLE) from error
    except (av.FFmpegError, OSError) as error:
        raise refusal(path, _UNDECODABLE) from error


def _open_container(file: Path) -> av.container.InputContainer:
    return av.open(str(file), container_options=_OPTIONS, metadata_errors="ignore")


@lru_cache(maxsize=1 << 16)
def _samples_in_packets(file: Path, *_version: int) -> float:
    """The length by the packets' own durations, which takes a read of the file and no decoding."""
    with _open_container(file) as container:
        stream = container.streams.audio[0]
        ticks = sum(packet.duration or 0 for packet in container.demux(stream))
        return float(ticks * (stream.time_base or 0) * stream.codec_context.sample_rate)
