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
_CURVE_OFFSET_HERTZ = 500  # added before the logarithm, as in the mel scale, so the curve stays calm in the bass
# The deviation of those gains. The training's microphones are alike, as those of one lab are, and the others are not.
_SEEN_DECIBELS = 4
_UNSEEN_DECIBELS = 14
SEEN_DEVICES = ("studio", "pocket", "phone", "laptop")
UNSEEN_DEVICES = {"valid": ("headset", "camera"), "test": ("radio", "watch", "doorbell", "drone")}
_SHARE_OF_SPLIT = {"train": 6 / 11, "valid": 2 / 11, "test": 3 / 11}


def write_demo_corpus(folder: StrPath, *, seed: int = 0, clips: int = 1100) -> Path:
    """Write about `clips` half-second WAV files and return their manifest.

    Its columns are `path`, `label`, `device`, `source` and `split`. A source in train is heard through one microphone.
    A held-out source is heard through all those of its split, so that microphones are compared on the same sounds.
    The seed draws both the sounds and the microphones' colours.
    """
    folder = Path(folder)
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed % 2**32)
    responses = {device: _random_response(_SEEN_DECIBELS, rng) for device in SEEN_DEVICES}
    for devices in UNSEEN_DEVICES.values():
        responses |= {device: _random_response(_UNSEEN_DECIBELS, rng) for device in devices}
    rows = []
    for split, share in _SHARE_OF_SPLIT.items():
        devices = SEEN_DEVICES + UNSEEN_DEVICES.get(split, ())
        # Whole rounds of every label through every microphone, so that neither says anything about the other.
        rounds = max(1, round(clips * share / (len(_SOUNDS) * len(devices))))
        devices_of_takes = [devices]
        if split == "train":
            devices_of_takes = [(device,) for device in devices]
        for take, devices_of_take in enumerate(devices_of_takes * rounds):
            for label, sound in _SOUNDS.items():
                source = f"{split}-{label}-{take}"
                spectrum = np.fft.rfft(_over_noise(sound(rng), rng))
                for device in devices_of_take:
                    path = f"audio/{source}-{device}.wav"
                    soundfile.write(folder / path, _recorded(spectrum, responses[device], rng), SAMPLE_RATE)
                    rows.append((path, label, device, source, split))
    manifest = folder / "manifest.csv"
    write_table(manifest, pd.DataFrame(rows, columns=["path", "label", "device", "source", "split"]))
    return manifest


def _recorded(spectrum: np.ndarray, response: np.ndarray, rng: Generator) -> np.ndarray:
    """Pass a sound through a microphone, at a random level so that loudness does not tell the microphone."""
    waveform = np.fft.irfft(spectrum * response)
    return waveform / np.abs(waveform).max() * rng.uniform(0.4, 0.9)


def _random_response(deviation: float, rng: Generator) -> np.ndarray:
    """Draw a microphone, and give its factor for each bin of a clip's spectrum."""
    draws = rng.normal(size=len(_ANCHOR_HERTZ))
    gains = deviation * (draws - draws.mean()) / draws.std()
    anchors = np.log(np.add(_ANCHOR_HERTZ, _CURVE_OFFSET_HERTZ))
    curve = np.polynomial.Polynomial.fit(anchors, gains, deg=len(gains) - 1)
    hertz = np.fft.rfftfreq(len(_TIME), 1 / SAMPLE_RATE).clip(_ANCHOR_HERTZ[0], _ANCHOR_HERTZ[-1])
    decibels = curve(np.log(hertz + _CURVE_OFFSET_HERTZ))
    return 10 ** (decibels / 20)


def _over_noise(sound: np.ndarray, rng: Generator) -> np.ndarray:
    """Add broadband noise, which carries the microphone's colour into the bands that the sound leaves empty."""
    noise = rng.normal(size=len(_TIME))
    decibels_below = rng.uniform(10, 18)
    return sound / sound.std() + noise * 10 ** (-decibels_below / 20)


def _oscillate(hertz: np.ndarray, rng: Generator) -> np.ndarray:
    """Make a sine that has the given frequency at each sample, from a random phase."""
    turns = np.cumsum(hertz) / SAMPLE_RATE + rng.random()
    return np.sin(2 * np.pi * turns)


def _cycle(per_second: float, rng: Generator) -> np.ndarray:
    """Make a ramp from 0 to 1 that repeats, starting anywhere."""
    return (_TIME * per_second + rng.random()) % 1


def _chirps(rng: Generator) -> np.ndarray:
    ramp = _cycle(rng.uniform(4, 7), rng)
    hertz = rng.uniform(600, 1400) * rng.uniform(3, 5) ** ramp
    envelope = np.sqrt(np.sin(np.pi * ramp))
    return _oscillate(hertz, rng) * envelope


def _horn(rng: Generator) -> np.ndarray:
    pitch = np.full(len(_TIME), rng.uniform(220, 520))
    roll_off = rng.uniform(0.3, 1)
    harmonics = [_oscillate(pitch * order, rng) / order**roll_off for order in range(1, 11)]
    return np.sum(harmonics, axis=0)


def _clicks(rng: Generator) -> np.ndarray:
    per_second = rng.uniform(8, 18)
    noise = rng.normal(size=len(_TIME))
    seconds_since_click = _cycle(per_second, rng) / per_second
    decay_seconds = rng.uniform(0.002, 0.005)
    return noise * np.exp(-seconds_since_click / decay_seconds)


def _whistle(rng: Generator) -> np.ndarray:
    vibrato = rng.uniform(0.02, 0.06) * np.sin(2 * np.pi * _cycle(rng.uniform(5, 9), rng))
    return _oscillate(rng.uniform(1200, 4000) * (1 + vibrato), rng)


def _hiss(rng: Generator) -> np.ndarray:
    peak_time = rng.uniform(0.15, 0.35)
    width = rng.uniform(0.05, 0.1)
    swell = np.exp(-np.square((_TIME - peak_time) / width))
    return rng.normal(size=len(_TIME)) * swell


_SOUNDS: dict[str, Callable[[Generator], np.ndarray]] = {
    "chirps": _chirps,
    "clicks": _clicks,
    "hiss": _hiss,
    "horn": _horn,
    "whistle": _whistle,
}
