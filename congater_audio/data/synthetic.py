"""Synthetic sounds heard through simulated microphones, for a demo that needs no data."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from numpy.random import Generator

from ..files import StrPath
from .table import write_table

SAMPLE_RATE = 32_000
SECONDS = 0.5
_TIME = np.arange(round(SAMPLE_RATE * SECONDS)) / SAMPLE_RATE

# Each microphone is its gain in decibels at these frequencies, joined by a smooth curve.
_ANCHOR_HERTZ = (100, 400, 1200, 3000, 7000, 15000)
_GAINS = {
    "studio": (0, 0, 0, 0, 0, 0),
    "pocket": (6, 5, 0, -7, -14, -20),
    "phone": (-18, -6, 4, 5, -6, -18),
    "laptop": (-16, -11, -5, 1, 6, 5),
    "headset": (-6, 5, -7, 6, -4, -10),
    "camera": (5, -2, -11, -8, 3, 6),
    # The two of `test` are harsh, or these easy sounds would lose no accuracy that a dial could win back.
    "radio": (-50, -5, 22, -15, -45, -20),
    "watch": (-30, -40, -20, 22, -5, -50),
}
SEEN_DEVICES = ("studio", "pocket", "phone", "laptop")
UNSEEN_DEVICES = {"valid": ("headset", "camera"), "test": ("radio", "watch")}
_SHARES = {"train": 6 / 11, "valid": 2 / 11, "test": 3 / 11}


def write_demo_corpus(folder: StrPath, *, seed: int = 0, clips: int = 1100) -> Path:
    """Write about `clips` half-second WAV files and return their manifest.

    Its columns are `path`, `label`, `device`, `source` and `split`. A train source is heard through one microphone;
    a held-out one through all six of its split, so that microphones are compared on the same sounds.
    """
    folder = Path(folder)
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed % 2**32)
    responses = {device: _response(gains) for device, gains in _GAINS.items()}
    rows = []
    for split, share in _SHARES.items():
        devices = SEEN_DEVICES + UNSEEN_DEVICES.get(split, ())
        # Whole rounds of every label through every microphone, so that neither says anything about the other.
        rounds = max(1, round(clips * share / (len(_SOUNDS) * len(devices))))
        hearers = [(device,) for device in devices] if split == "train" else [devices]
        for take, heard_by in enumerate(hearers * rounds):
            for label, sound in _SOUNDS.items():
                source = f"{split}-{label}-{take}"
                spectrum = np.fft.rfft(_over_noise(sound(rng), rng))
                for device in heard_by:
                    heard = np.fft.irfft(spectrum * responses[device])
                    path = f"audio/{source}-{device}.wav"
                    soundfile.write(folder / path, heard / np.abs(heard).max() * rng.uniform(0.4, 0.9), SAMPLE_RATE)
                    rows.append((path, label, device, source, split))
    write_table(folder / "manifest.csv", pd.DataFrame(rows, columns=["path", "label", "device", "source", "split"]))
    return folder / "manifest.csv"


def _response(gains: tuple[int, ...]) -> np.ndarray:
    curve = np.polynomial.Polynomial.fit(np.log(np.add(_ANCHOR_HERTZ, 500)), gains, deg=len(gains) - 1)
    hertz = np.fft.rfftfreq(len(_TIME), 1 / SAMPLE_RATE).clip(_ANCHOR_HERTZ[0], _ANCHOR_HERTZ[-1])
    return 10 ** (curve(np.log(hertz + 500)) / 20)


def _over_noise(sound: np.ndarray, rng: Generator) -> np.ndarray:
    """Broadband noise carries the microphone's colour into the bands that the sound leaves empty."""
    return sound / sound.std() + rng.normal(size=len(_TIME)) * 10 ** (-rng.uniform(10, 18) / 20)


def _oscillate(hertz: np.ndarray, rng: Generator) -> np.ndarray:
    return np.sin(2 * np.pi * (np.cumsum(hertz) / SAMPLE_RATE + rng.random()))


def _cycle(per_second: float, rng: Generator) -> np.ndarray:
    """A ramp from 0 to 1 that repeats, starting anywhere."""
    return (_TIME * per_second + rng.random()) % 1


def _chirps(rng: Generator) -> np.ndarray:
    ramp = _cycle(rng.uniform(4, 7), rng)
    return _oscillate(rng.uniform(600, 1400) * rng.uniform(3, 5) ** ramp, rng) * np.sqrt(np.sin(np.pi * ramp))


def _horn(rng: Generator) -> np.ndarray:
    pitch, roll_off = np.full(len(_TIME), rng.uniform(220, 520)), rng.uniform(0.3, 1)
    return np.sum([_oscillate(pitch * harmonic, rng) / harmonic**roll_off for harmonic in range(1, 11)], axis=0)


def _clicks(rng: Generator) -> np.ndarray:
    per_second = rng.uniform(8, 18)
    return rng.normal(size=len(_TIME)) * np.exp(-_cycle(per_second, rng) / per_second / rng.uniform(0.002, 0.005))


def _whistle(rng: Generator) -> np.ndarray:
    vibrato = rng.uniform(0.02, 0.06) * np.sin(2 * np.pi * _cycle(rng.uniform(5, 9), rng))
    return _oscillate(rng.uniform(1200, 4000) * (1 + vibrato), rng)


def _hiss(rng: Generator) -> np.ndarray:
    swell = np.exp(-(((_TIME - rng.uniform(0.15, 0.35)) / rng.uniform(0.05, 0.1)) ** 2))
    return rng.normal(size=len(_TIME)) * swell


_SOUNDS: dict[str, Callable[[Generator], np.ndarray]] = {
    "chirps": _chirps,
    "clicks": _clicks,
    "hiss": _hiss,
    "horn": _horn,
    "whistle": _whistle,
}
