"""From samples as they are stored to one channel of floats, alike for files and arrays."""

from typing import NamedTuple

import numpy as np

from ..errors import InputError

# Float recorders may pass full scale, so they get 40 dB of headroom. Integers stored as floats lie far above that.
_MAX_AMPLITUDE = 100.0

# The sum of unrelated channels keeps all their energy. Under this share, they are each other's inverse.
_CANCELLED_SHARE = 0.1
_LOUD_SHARE = 0.25  # within 6 dB of the loudest channel, so that the choice stays the same from block to block


class Fault(NamedTuple):
    """Why some audio cannot be used. `cause` completes a sentence about it, and `fix` is a sentence of its own."""

    cause: str
    fix: str


_NOT_FINITE = Fault("holds NaN or infinite samples", "Check the step that made it.")
_TOO_LOUD = Fault(
    f"holds samples beyond ±{_MAX_AMPLITUDE:g}, where full scale is 1",
    "Scale them to [-1, 1]; values of 16-bit PCM are divided by 32768.",
)


def as_float(samples: np.ndarray) -> np.ndarray:
    """Convert floats or integer PCM to float32 with a full scale of 1."""
    if samples.dtype.kind == "f":
        with np.errstate(over="ignore"):  # such a sample becomes infinite, which `fault_of` reports
            return samples.astype(np.float32, copy=False)
    bits = 8 * samples.dtype.itemsize
    if samples.dtype.kind not in "iu" or bits > 32:
        raise InputError(
            f"Samples of type {samples.dtype} have no known full scale. "
            "Pass floats in [-1, 1], or integer PCM of 8, 16 or 32 bits."
        )
    scaled = np.multiply(samples, 2.0 ** (1 - bits), dtype=np.float32)
    if samples.dtype.kind == "u":
        return scaled - 1
    return scaled


def fault_of(samples: np.ndarray) -> Fault | None:
    """Say why no model should get these floats, or return None if they are sound."""
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        return _NOT_FINITE
    if peak > _MAX_AMPLITUDE:
        return _TOO_LOUD
    return None


def mix_down(channels: np.ndarray) -> np.ndarray:
    """Average `[channels, samples]` to `[samples]`. Where the channels would cancel, take the first loud one."""
    if len(channels) == 1:
        return channels[0].copy()
    channels = np.ascontiguousarray(channels)
    total = channels.sum(axis=0)
    energies = np.square(channels).sum(axis=1)
    if np.square(total).sum() < _CANCELLED_SHARE * energies.sum():
        is_loud = energies > _LOUD_SHARE * energies.max()
        return channels[np.argmax(is_loud)].copy()
    return total / len(channels)
