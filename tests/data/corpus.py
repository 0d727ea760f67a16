"""Small manifests and recordings for the data tests."""

import io
from pathlib import Path

import av
import numpy as np
import soundfile

RATE = 16000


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


def by_libsndfile(samples, container, subtype=None, rate=RATE, **options):
    with io.BytesIO() as file:
        soundfile.write(file, samples, rate, subtype, format=container, **options)
        return file.getvalue()


def by_ffmpeg(path, codec, samples, damaged=(), **options):
    with av.open(str(path), "w", options=options) as container:
        container.metadata["title"] = "A tag, as most recorders write one"
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        packets = [*stream.encode(frame), *stream.encode(None)]
        for number in damaged:
            packets[number].update(b"\xff" * packets[number].size)
        container.mux(packets)
    return path.read_bytes()


def notes(*hertz):
    return np.concatenate([tone(3, RATE, each) for each in hertz])


def pitch(waveform):
    return round(np.abs(np.fft.rfft(waveform)).argmax() * RATE / len(waveform), -1)
