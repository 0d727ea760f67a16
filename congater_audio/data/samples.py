"""From samples as they are stored to one channel of floats, alike for files and arrays."""

import numpy as np

from ..errors import InputError

# 40 dB of headroom for float recorders. Integer samples that were stored as floats lie far above it.
MAX_AMPLITUDE = 100.0

# The sum of unrelated channels keeps all their energy. Under this share they are each other's inverse.
_CANCELLED_SHARE = 0.1


def as_float(array: np.ndarray) -> np.ndarray:
    """Float32 with a full scale of 1."""
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):  # becomes infinite, which `fault_of` reports
            return array.astype(np.float32, copy=False)
    if array.dtype.kind not in "iu" or array.dtype.itemsize > 4:
        raise InputError(
            f"Samples of type {array.dtype} have no known full scale. "
            "Pass floats in [-1, 1], or integer PCM of 8, 16 or 32 bits."
        )
    scaled = np.multiply(array, 2.0 ** (1 - 8 * array.dtype.itemsize), dtype=np.float32)
    return scaled - 1 if array.dtype.kind == "u" else scaled


def fault_of(samples: np.ndarray) -> tuple[str, str] | None:
    """Why no model should get these floats, and the fix."""
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        return "holds NaN or infinite samples", "Check the step that made it."
    if peak > MAX_AMPLITUDE:
        return (
            f"holds samples beyond ±{MAX_AMPLITUDE:g}, where full scale is 1",
            "Scale them to [-1, 1]; values of 16-bit PCM are divided by 32768.",
        )
    return None


def mix_down(channels: np.ndarray) -> np.ndarray:
    """The mean of `[channels, samples]`, or the first loud channel where the mean would cancel the sound."""
    if len(channels) == 1:
        return channels[0].copy()
    channels = np.ascontiguousarray(channels)
    total, energies = channels.sum(axis=0), np.square(channels).sum(axis=1)
    if np.square(total).sum() < _CANCELLED_SHARE * energies.sum():
        return channels[np.argmax(energies > energies.max() / 4)].copy()
    return total / len(channels)
