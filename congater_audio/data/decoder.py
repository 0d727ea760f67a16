"""An open audio file, decoded by FFmpeg through PyAV."""

import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple, TypeAlias

import av
import numpy as np

from ..errors import InputError
from ..files import StrPath
from .containers import extent_of
from .samples import Fault, as_float, fault_of, mix_down

Frame: TypeAlias = tuple[int | None, int, np.ndarray]
"""A time stamp, a rate, and samples `[channels, samples]`."""

_BLOCK_SAMPLES = 1 << 16
_RUN_UP_SECONDS = 0.4  # a lossy frame leans on those before it, so decoding starts early
_PADDING_SAMPLES = 1 << 13  # what an encoder may add to the length that it states
_JITTER_SECONDS = 0.05  # between one packet's end and the next one's time stamp
_MOST_DAMAGED = 0.1  # of a file's packets
_MOST_KEPT_OPEN = 64

_OPTIONS = {
    # Recordings only: FFmpeg would also follow a playlist to other files.
    "format_whitelist": "aac,aiff,amr,asf,au,avi,avr,caf,flac,flv,iff,ircam,matroska,mov,mp3,mpeg,mpegts,nistsphere,"
    "ogg,pvf,voc,w64,wav,wv",
    "max_probe_packets": "1",  # by default a short WAV file is searched whole for a hidden codec
}
# Bare runs of frames, in which the tag of a joined file or a last half frame is no damage.
_FRAME_RUNS = ("mp3", "aac")

EMPTY = Fault("is empty", "Export the recording again.")
NO_SUCH_CHANNEL = Fault("has no such channel", "Count its channels from 0.")
_MISSING = Fault("is missing", "Check the path.")
_UNREADABLE = Fault("cannot be opened", "Check its permissions.")
_NO_SOUND = Fault("has no sound track", "Record or export it with sound.")
_JOINED = Fault("is several files joined end to end", "Join them with an audio editor or ffmpeg, or keep them apart.")
_LONGER = Fault("holds more than its header says", "Repair it with an audio editor.")
_UNDECODABLE = Fault("cannot be decoded", "It is damaged or in another format; convert it to WAV, FLAC, Ogg or MP3.")


class AudioFileError(InputError):
    """An unusable audio file. `cause` and `fix` let a report gather the files that share a fault."""

    fault: Fault


class Block(NamedTuple):
    rate: int
    samples: np.ndarray


def refusal(path: object, fault: Fault) -> AudioFileError:
    # Set as attributes, since a DataLoader rebuilds a worker's error from its message alone.
    cause, fix = fault
    error = AudioFileError(f"The audio file {path} {cause}. {fix}")
    error.fault = fault
    return error


class Decoder:
    """The first sound track of a file. `stated_samples` is the header's word or a guess, and 0 without either."""

    def __init__(self, path: StrPath, version: tuple[Path, int, int]) -> None:
        self.path, self._version = path, version
        self._extent = extent_of(*version[:2])
        if self._extent == "joined":
            raise refusal(path, _JOINED)
        self._open()
        codec = self._stream.codec_context
        self.rate = codec.sample_rate
        self.channels = codec.layout.nb_channels
        ticks, microseconds = self._stream.duration, self.container.duration or 0
        self.stated_samples = round((ticks * self._tick if ticks else microseconds / av.time_base) * self.rate)
        self.is_pcm = codec.name.startswith("pcm_")
        self._is_integer_pcm = self.is_pcm and not codec.name.startswith("pcm_f")

    def _open(self) -> None:
        self.container = _open_container(self._version[0], to_its_end=self._extent == "longer")
        if self._extent == "longer" and self.container.format.name != "wav":
            fault = _LONGER
        elif not self.container.streams.audio:
            fault = _NO_SOUND
        elif (stream := self.container.streams.audio[0]).codec_context and stream.sample_rate and stream.time_base:
            stream.codec_context.thread_count = 1  # files are decoded side by side already
            self._stream, self._tick, self._is_fresh = stream, float(stream.time_base), True
            return
        else:
            fault = _UNDECODABLE
        self.container.close()
        raise refusal(self.path, fault)

    def blocks(self, start: float = 0, end: float = math.inf, channel: int | None = None) -> Iterator[Block]:
        """Mono samples between two times, with their rate, which may change where two files were joined."""
        for (rate, *_), alike in groupby(self._pieces(start, end), lambda one: (one[0], len(one[1]), one[1].dtype)):
            waiting, count = [], 0
            for _, piece in alike:
                waiting.append(piece)
                count += piece.shape[1]
                if count >= _BLOCK_SAMPLES:
                    yield Block(rate, self._mono(waiting, channel))
                    waiting, count = [], 0
            if count:
                yield Block(rate, self._mono(waiting, channel))

    def seconds(self) -> float:
        # Plain integer samples always decode. Compressed and float ones can hide damage behind a sound header.
        is_plain_wav = self._is_integer_pcm and self.container.format.name == "wav" and self._extent == "as stated"
        if is_plain_wav and self.stated_samples:
            return self.stated_samples / self.rate
        self.has_stated_length()  # remembered now, for the loader's workers to inherit
        return round(math.fsum(len(block) / rate for rate, block in self.blocks()), 9)

    def has_stated_length(self) -> bool:
        if self.is_pcm:
            return self._extent != "longer"
        return abs(_timed_seconds(*self._version) * self.rate - self.stated_samples) <= _PADDING_SAMPLES

    def _pieces(self, start: float, end: float) -> Iterator[tuple[int, np.ndarray]]:
        """The parts of frames between two times. Decoding starts near `start`, if time stamps can be trusted."""
        early = start - (0 if self.is_pcm else _RUN_UP_SECONDS)
        frames: Iterator[Frame] | None = None
        if early > 0 and (self.is_pcm or _timed_seconds(*self._version)):
            frames, position = self._frames_near(early, start)
        if frames is None:
            if not self._is_fresh:  # seeking back would not restore what a codec skips at its start
                self.container.close()
                self._open()
            frames, position = self._frames(), 0.0
        for _, rate, samples in frames:
            first, last = round((start - position) * rate), (end - position) * rate
            if (piece := samples[:, max(first, 0) : round(min(max(last, 0), samples.shape[1]))]).size:
                yield rate, piece
            if last <= samples.shape[1]:
                return
            position += samples.shape[1] / rate

    def _frames_near(self, early: float, start: float) -> tuple[Iterator[Frame] | None, float]:
        """The frames from `early` on and the first one's time, unless seeking fails to get there before `start`."""
        origin, self._is_fresh = self._stream.start_time or 0, False
        ticks = origin + int(min(early / self._tick, 2**62))
        try:
            self.container.seek(ticks, stream=self._stream)
        except av.FFmpegError:
            return None, 0
        if (first := next(frames := self._frames(ticks), None)) is None or first[0] is None:
            return None, 0
        position = (first[0] - origin) * self._tick
        return (chain([first], frames) if position <= start else None), position

    def _frames(self, from_tick: float = -math.inf) -> Iterator[Frame]:
        """Damaged packets become silence, so that what follows keeps its time."""
        self._is_fresh, packets, damaged = False, 0, 0
        for packet in self.container.demux(self._stream):
            if packet.pts is not None and packet.duration and packet.pts + packet.duration < from_tick:
                continue
            packets += 1
            try:
                frames = packet.decode()
            except av.FFmpegError:
                # PCM fails only on a last sample that broke off.
                if not self.is_pcm and self.container.format.name not in _FRAME_RUNS:
                    damaged += 1
                    warnings.warn(f"The audio file {self.path} has damage, which is read as silence.", stacklevel=1)
                    samples = round((packet.duration or 0) * self._tick * self.rate)
                    yield packet.pts, self.rate, np.zeros((1, samples), np.float32)
                continue
            for frame in frames:
                stored, channels = frame.to_ndarray(), frame.layout.nb_channels
                planar = stored if len(stored) == channels else stored.reshape(-1, channels).T
                yield frame.pts, frame.sample_rate, planar
        if damaged > _MOST_DAMAGED * packets and from_tick == -math.inf:
            raise refusal(self.path, _UNDECODABLE)

    def _mono(self, pieces: list[np.ndarray], channel: int | None) -> np.ndarray:
        channels = as_float(np.concatenate(pieces, axis=1))
        if not self._is_integer_pcm and (fault := fault_of(channels)):
            raise refusal(self.path, fault)
        if channel is None:
            return mix_down(channels)
        if channel >= self.channels:
            raise refusal(self.path, NO_SUCH_CHANNEL)
        return channels[min(channel, len(channels) - 1)].copy()


_kept_open: OrderedDict[object, Decoder] = OrderedDict()


@contextmanager
def open_audio(path: StrPath, *, keep_open: bool = False) -> Iterator[Decoder]:
    """Whatever goes wrong with the file inside the block becomes an `AudioFileError`.

    With `again` a compressed file stays open for the next caller, since building its index costs more than a segment.
    """
    file = Path(path).absolute()  # FFmpeg takes a relative name with a colon for an address
    decoder = None
    try:
        if not file.is_file():
            raise refusal(path, _MISSING)
        if not (status := file.stat()).st_size:
            raise refusal(path, EMPTY)
        version = file, status.st_size, status.st_mtime_ns
        key = version, os.getpid()  # a forked worker would share its parent's place in the file
        yield (decoder := _kept_open.pop(key, None) or Decoder(path, version))
        if keep_open and not decoder.is_pcm:
            _kept_open[key] = decoder
            decoder = _kept_open.popitem(last=False)[1] if len(_kept_open) > _MOST_KEPT_OPEN else None
    except PermissionError as error:
        raise refusal(path, _UNREADABLE) from error
    except (av.FFmpegError, OSError) as error:
        raise refusal(path, _UNDECODABLE) from error
    finally:
        if decoder is not None:
            decoder.container.close()


def _open_container(file: Path, *, to_its_end: bool = False) -> av.container.InputContainer:
    options = _OPTIONS | ({"ignore_length": "1"} if to_its_end else {})
    return av.open(str(file), container_options=options, metadata_errors="ignore")


@lru_cache(maxsize=1 << 16)
def _timed_seconds(file: Path, *_version: int) -> float:
    """The length by the packets' time stamps, or 0 if they jump. It takes a read of the file and no decoding."""
    with _open_container(file) as container:
        if container.format.name == "mpeg":  # seeking in a program stream lands between frames
            return 0
        stream = container.streams.audio[0]
        tick, end = float(stream.time_base or 0), stream.start_time or 0
        for number, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
            if packet.pts is None or (number and abs(packet.pts - end) * tick > _JITTER_SECONDS):
                return 0
            end = packet.pts + (packet.duration or 0)
        return (end - (stream.start_time or 0)) * tick
