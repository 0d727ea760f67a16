"""Small manifests and recordings for the data tests."""

from pathlib import Path

import numpy as np
import soundfile


def tone(seconds: float, rate: int, hertz: float = 440) -> np.ndarray:
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_manifest(folder: Path, text: str, *, audio: str = "") -> Path:
    """Write `text` as it is, and a tenth of a second of sound for each file named in `audio`."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(audio.split()):
        soundfile.write(folder / name, tone(0.1, 8000, 440 + number), 8000)
    path = folder / "manifest.csv"
    path.write_bytes(text.encode())
    return path
