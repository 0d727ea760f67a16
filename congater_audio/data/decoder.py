"""An open audio file, decoded by FFmpeg through PyAV."""

import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from ..errors import InputError
from ..files import StrPath
from .containers import extent_of, is_joined_ogg
from .samples import Fault, as_float, fault_of, mix_down
from .timeline import Frame, Timeline, place_frames

_BLOCK_SAMPLES = 1 << 16  # large enough that NumPy's cost for each call vanishes, and small enough for the CPU's cache
_MOST_DAMAGED_SHARE = 0.1  # of a file's packets; with more, the silence would be what a model hears
_MOST_KEPT_OPEN = 64  # well below the 256 open files that macOS allows a process
_MOST_REMEMBERED = 1 << 18  # files; each takes under a kilobyte, and more if its time stamps are irregular

_RUN_UP_SECONDS = 0.4  # a lossy frame leans on those before it, so decoding starts this early
# An MP3 frame may keep some of its bytes in earlier frames. At the low rates of MPEG-2, that can reach back seconds.
_MP3_RESERVOIR_BYTES = 255
_MP3_OVERHEAD_BYTES = 23  # a frame's header, checksum and side information, which hold none of the reservoir
_MP3_OVERLAP_FRAMES = 3  # these still sound wrong once the reservoir is full

_OPEN_OPTIONS = {
    # Recordings only: FFmpeg would also follow a playlist to other files.
    "format_whitelist": "aac,aiff,amr,asf,au,avi,avr,caf,flac,flv,iff,ircam,matroska,mov,mp3,mpeg,mpegts,nistsphere,"
    "ogg,pvf,voc,w64,wav,wv",
    "max_probe_packets": "1",  # by default, a short WAV file is searched whole for a hidden codec
}
# These containers store a time for each packet. In the others, FFmpeg counts or guesses it.
_STAMPED_FORMATS = ("flv", "matroska", "mov", "mpegts")
# These are bare runs of frames, in which the tag of a joined file or a last half frame is no damage.
_BARE_FORMATS = ("aac", "mp3")
# These give the same samples after a seek. ADPCM and WMA do not, since their state goes back to the start.
_SEEKABLE_CODECS = ("aac", "ac3", "alac", "eac3", "flac", "mp2", "mp3", "opus", "pcm_", "vorbis", "wavpack")

EMPTY = Fault("is empty", "Export the recording again.")
NO_SUCH_CHANNEL = Fault("has no such channel", "Count its channels from 0. If it is already cut, rename the column.")
_MISSING = Fault("is missing", "Check the path.")
_UNREADABLE = Fault("cannot be opened", "Check its permissions.")
_NO_SOUND = Fault("has no sound track", "Record or export it with sound.")
_JOINED = Fault("is several files joined end to end", "Join them with an audio editor or ffmpeg, or keep them apart.")
_LONGER = Fault("holds more than its header says", "Repair it with an audio editor.")
_UNDECODABLE = Fault("cannot be decoded", "It is damaged or in another format; convert it to WAV, FLAC, Ogg or MP3.")


class AudioFileError(InputError):
    """An unusable audio file. `fault` lets a report gather the files that have the same one."""

    fault: Fault


def refusal(recording: object, fault: Fault) -> AudioFileError:
    """Return the error for a file or segment with this fault."""
    error = AudioFileError(f"The audio file {recording} {fault.cause}. {fault.fix}")
    error.fault = fault  # not an argument, since a DataLoader rebuilds a worker's error from its message alone
    return error


class Block(NamedTuple):
    """Some mono samples with their rate, which may change where two files were joined."""

    rate: int
    samples: np.ndarray


class _Version(NamedTuple):
    """A file as it is now. What is known of it no longer counts once it has been written again."""

    file: Path
    size: int
    modified: int


@dataclass
class _Survey:
    """What a whole pass through a file has shown. `timeline` is None until a pass has reached the end."""

    timeline: Timeline | None = None
    seeks_exactly: bool = False
    run_up_seconds: float = _RUN_UP_SECONDS


@lru_cache(maxsize=_MOST_REMEMBERED)
def _survey_of(version: _Version) -> _Survey:
    """Give all decoders of one file the same record to fill. A loader's forked workers inherit it."""
    return _Survey()


class Decoder:
    """Reads the first sound track of a file, between any two of the times that a player shows.

    Attributes:
        rate: The sample rate at the start of the file.
        channels: How many channels it has there.
        stated_samples: The length by the header's word or by FFmpeg's guess, and 0 without either.
        is_plain: Whether the file is one run of uncompressed samples, in which a seek is exact and costs nothing.
    """

    def __init__(self, path: StrPath, version: _Version) -> None:
        self.path = path
        self._version = version
        self._survey = _survey_of(version)
        self._pass: _ResumablePass | None = None
        self._extent = extent_of(version.file, version.size)
        if self._extent == "joined":
            raise refusal(path, _JOINED)
        self._open()

        codec = self._stream.codec_context
        self.rate = codec.sample_rate
        self.channels = codec.layout.nb_channels
        self._codec = codec.name
        self._is_integer_pcm = self._codec.startswith("pcm_") and not self._codec.startswith("pcm_f")
        is_only_track = len(self._container.streams) == 1
        self.is_plain = self._codec.startswith("pcm_") and is_only_track and self._format not in _STAMPED_FORMATS
        stated_seconds = (self._container.duration or 0) / av.time_base
        if self._stream.duration:
            stated_seconds = self._stream.duration * self._tick
        self.stated_samples = round(stated_seconds * self.rate)

    def close(self) -> None:
        """Close the file."""
        self._pass = None
        self._container.close()

    def blocks(self, start: float = 0, end: float = math.inf, channel: int | None = None) -> Iterator[Block]:
        """Yield the sound between two times, of one channel or mixed down."""
        # A time halfway between two samples would be rounded one way or the other, depending on the first frame.
        start = round(start * self.rate) / self.rate
        if end < math.inf:
            end = round(end * self.rate) / self.rate
        for _, alike in groupby(self._pieces(start, end), _sample_format):
            waiting: list[Frame] = []
            count = 0
            for piece in alike:
                waiting.append(piece)
                count += piece.samples.shape[1]
                if count >= _BLOCK_SAMPLES:
                    yield self._block(waiting, channel)
                    waiting = []
                    count = 0
            if waiting:
                yield self._block(waiting, channel)

    def checked_seconds(self) -> float:
        """Give the length of the sound, and refuse a file that cannot be read to its end."""
        # Plain integer samples always decode. Compressed and float ones can hide damage behind a sound header.
        if self._is_integer_pcm and self._format == "wav" and self._extent == "as stated" and self.stated_samples:
            return self.stated_samples / self.rate
        seconds = math.fsum(len(block.samples) / block.rate for block in self.blocks())
        return round(seconds, 9)

    def true_samples(self) -> int:
        """Give the length of the sound at `rate`. Unless the file is plain, that takes a pass the first time."""
        if self.is_plain and self._extent == "as stated":
            return self.stated_samples
        return round(self._timeline().seconds * self.rate)

    def _open(self) -> None:
        options = dict(_OPEN_OPTIONS)
        if self._extent == "longer":
            options["ignore_length"] = "1"  # only WAV has this option
        self._container = av.open(str(self._version.file), container_options=options, metadata_errors="ignore")
        self._format = self._container.format.name.split(",")[0]
        fault = self._fault_in_header()
        if fault:
            self._container.close()
            raise refusal(self.path, fault)
        self._stream = self._container.streams.audio[0]
        self._stream.codec_context.thread_count = 1  # files are decoded side by side already
        self._tick = float(self._stream.time_base or 0)
        self._is_at_beginning = True

    def _fault_in_header(self) -> Fault | None:
        if self._extent == "longer" and self._format != "wav":
            return _LONGER
        if not self._container.streams.audio:
            return _NO_SOUND
        stream = self._container.streams.audio[0]
        if not (stream.codec_context and stream.sample_rate and stream.time_base):
            return _UNDECODABLE
        return None

    def _pieces(self, start: float, end: float) -> Iterator[Frame]:
        """Yield the parts of frames between two times. Gaps become silence, and of an overlap the first part counts."""
        covered = start
        for frame in self._frames_after_seek(start) or self._frames_in_order(start):
            gap = round((min(frame.start, end) - covered) * frame.rate)
            for done in range(0, gap, _BLOCK_SAMPLES):
                silence = np.zeros((len(frame.samples), min(_BLOCK_SAMPLES, gap - done)), np.float32)
                yield frame._replace(samples=silence)
            first = max(0, round((covered - frame.start) * frame.rate))
            last = round((min(frame.end, end) - frame.start) * frame.rate)
            if first < last:
                yield frame._replace(samples=frame.samples[:, first:last])
            if frame.end >= end:
                return
            covered = max(covered, frame.end)

    def _frames_after_seek(self, start: float) -> Iterator[Frame] | None:
        """Seek to shortly before `start`, and return the frames from there. Return None where that cannot be exact."""
        if self.is_plain:
            return self._plain_frames_after_seek(start)
        # Seeking in an MPEG program stream lands between frames.
        if start <= _RUN_UP_SECONDS or not self._codec.startswith(_SEEKABLE_CODECS) or self._format == "mpeg":
            return None
        timeline = self._timeline()
        if not self._survey.seeks_exactly:
            return None
        stamp = timeline.stamp_at(min(start, timeline.seconds)) - self._survey.run_up_seconds
        if stamp <= timeline.stamp_at(0):
            return None
        frames = islice(self._seek(stamp), 1, None)  # a codec may trim the first frame, as at the start of a file
        placed = (frame._replace(start=timeline.start_at(frame.stamp or 0)) for frame in frames)
        return _if_in_time(placed, start)

    def _plain_frames_after_seek(self, start: float) -> Iterator[Frame] | None:
        if start <= 0:
            return None
        origin = (self._stream.start_time or 0) * self._tick
        frames = self._seek(origin + start)
        placed = (frame._replace(start=frame.stamp - origin) for frame in frames if frame.stamp is not None)
        return _if_in_time(placed, start)

    def _seek(self, stamp: float) -> Iterator[Frame]:
        """Return the unplaced frames from a stamp on, or none if the file cannot seek there."""
        self._is_at_beginning = False
        self._pass = None
        ticks = int(min(stamp / self._tick, 2**62))
        try:
            self._container.seek(ticks, stream=self._stream)
        except av.FFmpegError:
            return iter(())
        return self._frames(ticks)

    def _frames_in_order(self, start: float) -> Iterator[Frame]:
        """Return the frames of a pass from the beginning. An earlier pass goes on, unless it is beyond `start`."""
        if self._pass is None or self._pass.position > start:
            if not self._is_at_beginning:  # seeking back would not restore what a codec skips at its start
                self.close()
                self._open()
            self._is_at_beginning = False
            self._pass = _ResumablePass(self._surveyed_frames())
        return self._pass.frames()

    def _surveyed_frames(self) -> Iterator[Frame]:
        """Yield all frames, placed, and fill the survey on reaching the end."""
        timeline = Timeline()
        follow_stamps = self._format in _STAMPED_FORMATS
        for frame in place_frames(self._frames(), self._delay(), follow_stamps=follow_stamps):
            timeline.add(frame)
            yield frame
        is_joined = self._format == "ogg" and is_joined_ogg(self._version.file)
        self._survey.seeks_exactly = timeline.seconds > 0 and timeline.has_rising_stamps and not is_joined
        self._survey.timeline = timeline

    def _timeline(self) -> Timeline:
        if self._survey.timeline is None:
            for _ in self._frames_in_order(math.inf):
                pass
        return self._survey.timeline or Timeline()

    def _delay(self) -> float:
        """Give the seconds by which the sound starts after the earliest track, such as the picture."""
        if self._stream.start_time is None or self._container.start_time is None:
            return 0.0
        seconds = self._stream.start_time * self._tick - self._container.start_time / av.time_base
        return round(seconds * self.rate) / self.rate

    def _frames(self, from_tick: float = -math.inf) -> Iterator[Frame]:
        """Decode the packets from a time stamp on. A damaged one becomes silence, so what follows keeps its time."""
        packets = 0
        damaged = 0
        for packet in self._container.demux(self._stream):
            if packet.pts is not None and packet.duration and packet.pts + packet.duration < from_tick:
                continue
            packets += 1
            try:
                decoded = packet.decode()
            except av.FFmpegError:
                # PCM fails only on a last sample that broke off.
                if not self._codec.startswith("pcm_") and self._format not in _BARE_FORMATS:
                    damaged += 1
                    yield self._silence_for(packet)
                continue
            self._widen_run_up(packet)
            for frame in decoded:
                yield Frame(_channels_of(frame), frame.sample_rate, self._in_seconds(frame.pts))
        if from_tick == -math.inf and damaged > _MOST_DAMAGED_SHARE * packets:
            raise refusal(self.path, _UNDECODABLE)

    def _widen_run_up(self, packet: av.Packet) -> None:
        """Make the run-up long enough for the bit rate of this packet, if it is MP3."""
        room = packet.size - _MP3_OVERHEAD_BYTES
        if self._codec.startswith("mp3") and room > 0 and packet.duration:
            frames = _MP3_RESERVOIR_BYTES / room + _MP3_OVERLAP_FRAMES
            seconds = frames * packet.duration * self._tick
            self._survey.run_up_seconds = max(self._survey.run_up_seconds, seconds)

    def _silence_for(self, packet: av.Packet) -> Frame:
        warnings.warn(f"The audio file {self.path} has damage, which is read as silence.", stacklevel=1)
        count = round((packet.duration or 0) * self._tick * self.rate)
        return Frame(np.zeros((self.channels, count), np.float32), self.rate, self._in_seconds(packet.pts))

    def _in_seconds(self, ticks: int | None) -> float | None:
        if ticks is None:
            return None
        return ticks * self._tick

    def _block(self, pieces: list[Frame], channel: int | None) -> Block:
        channels = as_float(np.concatenate([piece.samples for piece in pieces], axis=1))
        if channel is not None:
            if channel >= len(channels):
                raise refusal(self.path, NO_SUCH_CHANNEL)
            channels = channels[channel : channel + 1]
        fault = None if self._is_integer_pcm else fault_of(channels)
        if fault:
            raise refusal(self.path, fault)
        return Block(pieces[0].rate, mix_down(channels))


class _ResumablePass:
    """A pass through a file's frames that a later read can continue, so segments in order cost one pass in all.

    Attributes:
        position: The time up to which frames are used up. The frame that a read stopped in is given again.
    """

    def __init__(self, frames: Iterator[Frame]) -> None:
        self.position = 0.0
        self._remaining = frames
        self._current = next(frames, None)

    def frames(self) -> Iterator[Frame]:
        while self._current is not None:
            yield self._current
            self.position = max(self.position, self._current.end)
            self._current = next(self._remaining, None)


def _if_in_time(frames: Iterator[Frame], start: float) -> Iterator[Frame] | None:
    """Return the frames if the first begins by `start`. A seek may land too late, or behind the end."""
    first = next(frames, None)
    if first is None or first.start > start:
        return None
    return chain([first], frames)


def _channels_of(frame: av.AudioFrame) -> np.ndarray:
    """Return a frame's samples as `[channels, samples]`, whether it stores them side by side or interleaved."""
    stored = frame.to_ndarray()
    channels = frame.layout.nb_channels
    if len(stored) == channels:
        return stored
    return stored.reshape(-1, channels).T


def _sample_format(frame: Frame) -> tuple[int, int, np.dtype]:
    return frame.rate, len(frame.samples), frame.samples.dtype


_kept_open: OrderedDict[tuple[_Version, int], Decoder] = OrderedDict()


@contextmanager
def open_audio(path: StrPath, *, keep_open: bool = False) -> Iterator[Decoder]:
    """Open a file, and turn whatever goes wrong with it inside the block into an `AudioFileError`.

    With `keep_open`, a compressed file stays open for the next caller, since opening it costs more than a segment.
    """
    to_close = None
    try:
        version = _version_of(path)
        key = (version, os.getpid())  # a forked worker would share its parent's place in the file
        decoder = _kept_open.pop(key, None) or Decoder(path, version)
        to_close = decoder
        yield decoder
        if keep_open and not decoder.is_plain:
            _kept_open[key] = decoder
            to_close = None
            if len(_kept_open) > _MOST_KEPT_OPEN:
                _, to_close = _kept_open.popitem(last=False)
    except PermissionError as error:
        raise refusal(path, _UNREADABLE) from error
    except (av.FFmpegError, OSError) as error:
        raise refusal(path, _UNDECODABLE) from error
    finally:
        if to_close is not None:
            to_close.close()


def _version_of(path: StrPath) -> _Version:
    file = Path(path).absolute()  # FFmpeg takes a relative name with a colon for an address
    if not file.is_file():
        raise refusal(path, _MISSING)
    status = file.stat()
    if not status.st_size:
        raise refusal(path, EMPTY)
    return _Version(file, status.st_size, status.st_mtime_ns)
