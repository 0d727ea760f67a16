"""At what time a player plays each decoded frame.

Counting samples is not enough, because sound may start after the picture, drop out, or run on another clock. Time
stamps are not enough either: they are rounded, some codecs shift them, and joined files start them anew. So one pass
from the start of a file places every frame, and a `Timeline` remembers the result for reads that begin with a seek.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_JITTER_SECONDS = 0.05  # recorders stamp their packets this loosely, so a smaller gap or overlap is none
_LONGEST_GAP_SECONDS = 3600  # a longer one is a clock that was reset, and is not filled with silence


class Frame(NamedTuple):
    """The samples `[channels, samples]` that one packet gives.

    `stamp` is its time stamp in seconds, if it has one. `start` is its time in the player, once it has been placed.
    """

    samples: np.ndarray
    rate: int
    stamp: float | None
    start: float = 0.0

    @property
    def end(self) -> float:
        """The player's time behind the last sample."""
        return self.start + self.samples.shape[1] / self.rate


def place_frames(frames: Iterable[Frame], delay: float, *, follow_stamps: bool) -> Iterator[Frame]:
    """Give a start to each frame of a pass from the beginning of a file, whose sound starts after `delay` seconds.

    A frame follows the one before it. With `follow_stamps`, it moves to its stamp once that has drifted away.
    """
    position = delay if delay > _JITTER_SECONDS else 0.0
    previous_stamp = math.inf
    origin = 0.0  # the stamp at the player's time 0
    for frame in frames:
        if follow_stamps and frame.stamp is not None:
            clock_runs_on = previous_stamp <= frame.stamp < previous_stamp + _LONGEST_GAP_SECONDS
            if not clock_runs_on:
                origin = frame.stamp - position
            if abs(frame.stamp - origin - position) > _JITTER_SECONDS:
                position = round((frame.stamp - origin) * frame.rate) / frame.rate
            previous_stamp = frame.stamp
        placed = frame._replace(start=position)
        position = placed.end
        yield placed


class Timeline:
    """Where the frames of one file lie, kept as the shift from a frame's stamp to its start.

    A shift is stored only where it changes, so most files need one.

    Attributes:
        seconds: The length of the sound.
        has_rising_stamps: Whether each stamp is later than the one before, so that a stamp tells one frame.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.has_rising_stamps = True
        self._last_stamp = -math.inf
        self._stamps = array("d")
        self._shifts = array("d")

    def add(self, frame: Frame) -> None:
        """Record the next placed frame."""
        self.seconds = max(self.seconds, frame.end)
        if frame.stamp is None or frame.stamp <= self._last_stamp:
            self.has_rising_stamps = False
            return
        self._last_stamp = frame.stamp
        shift = frame.start - frame.stamp
        if not self._shifts or abs(shift - self._shifts[-1]) * frame.rate > 0.1:  # a tenth of a sample is rounding
            self._stamps.append(frame.stamp)
            self._shifts.append(shift)

    def start_at(self, stamp: float) -> float:
        """Give the player's time of the frame with this stamp."""
        change = max(0, bisect_right(self._stamps, stamp) - 1)
        return stamp + self._shifts[change]

    def stamp_at(self, start: float) -> float:
        """Give the stamp at a time of the player. Within a gap, give that of the frame behind the gap."""
        changes = range(len(self._stamps))
        passed = bisect_right(changes, start, key=lambda change: self._stamps[change] + self._shifts[change])
        stamp = start - self._shifts[max(0, passed - 1)]
        if passed < len(self._stamps):
            return min(stamp, self._stamps[passed])
        return stamp
