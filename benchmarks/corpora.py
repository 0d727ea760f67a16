"""Render a benchmark corpus from public recordings and measured microphone responses.

    python benchmarks/corpora.py KIND RECORDINGS RESPONSES OUT [--seed N]

KIND is digits (from the Free Spoken Digit Dataset), sounds or one-mic (ESC-10), or commands (Arabic Speech Commands).
docs/results.md says where to get them. The seed draws the microphones, and for commands the words and new speakers.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import soxr
from numpy.random import Generator

from congater_audio.data.folders import find_audio

RATE = 16_000
MICROPHONES = [*(f"m{number}" for number in range(1, 10)), "v1", "v2", "v3"]
TRAINING, ONLY_IN = MICROPHONES[:6], {"train": [], "test": MICROPHONES[6:9], "valid": MICROPHONES[9:]}
NOISE_FLOOR = 0.002
Recording = tuple[np.ndarray, dict[str, str]]


def samples_of(path: Path) -> np.ndarray:
    audio, rate = soundfile.read(path, always_2d=True)
    return soxr.resample(audio.mean(1), rate, RATE)


def first_second(path: Path) -> np.ndarray:
    second = np.zeros(RATE)
    audio = samples_of(path)[:RATE]
    second[: len(audio)] = audio
    return second


def spoken_digits(files: list[Path], rng: Generator) -> list[Recording]:
    """Files are `digit_speaker_take`. Takes 0-4 are test, and 5-9 valid."""
    found = []
    for path in files:
        label, speaker, take = path.stem.split("_")
        split = ("test", "valid", "train")[min(int(take) // 5, 2)]
        found.append((first_second(path), {"name": path.stem, "label": label, "speaker": speaker, "split": split}))
    return found


def environmental_sounds(files: list[Path], rng: Generator) -> list[Recording]:
    """Files are `NNN - Class/fold-source-take`. Every half second starts a clip, unless it is nearly silent."""
    found = []
    for path in files:
        fold, source = path.stem.split("-")[:2]
        label = "_".join(path.parent.name.partition(" - ")[2].lower().split())
        columns = {"label": label, "source": source, "split": ("train", "valid", "test")[max(int(fold) - 3, 0)]}
        audio = samples_of(path)
        windows = np.lib.stride_tricks.sliding_window_view(audio, RATE)[:: RATE // 2]
        loud = np.flatnonzero(windows.std(1) > 0.3 * audio.std())
        found += [(windows[number], columns | {"name": f"{path.stem}_{number}"}) for number in loud]
    return found


def spoken_commands(files: list[Path], rng: Generator) -> list[Recording]:
    """Files are `word/speaker_NO_take`. Half of the words are the task's, and a third of the speakers only in test."""
    words = sorted({path.parent.name for path in files})
    in_task, new = rng.permutation(words)[:20], 1 + rng.permutation(30)[:10]
    found = []
    for path in files:
        word, speaker, take = path.parent.name, int(path.stem.split("_")[0]), int(path.stem.split("_")[2])
        if take <= 5:
            columns = {"label": word.replace(" ", "_"), "speaker": f"s{speaker}", "take": str(take)}
            columns["name"] = f"{columns['label']}_{speaker}_{take}"
            columns["split"] = "test" if speaker in new else ("train", "valid")[take == 5]
            columns["coarse"] = "b" if words.index(word) % 2 else "a"
            found.append((first_second(path), columns | ({} if word in in_task else {"table": "other_words"})))
    return found


def microphones_for(kind: str, split: str, rng: Generator) -> list[str]:
    if kind == "commands":
        return [rng.choice(TRAINING)]
    if kind == "one-mic":
        return [TRAINING[0], *(TRAINING[3:] if split == "test" else []), *ONLY_IN[split]]
    return [*rng.permutation(TRAINING)[: 1 if split == "train" else 2], *ONLY_IN[split]]


def through_microphone(audio: np.ndarray, response: np.ndarray, rng: Generator) -> np.ndarray:
    spectrum = np.fft.rfft(audio, 2 * RATE) * np.fft.rfft(response, 2 * RATE)
    coloured = np.fft.irfft(spectrum)[:RATE]
    noisy = coloured / abs(coloured).max() + NOISE_FLOOR * rng.standard_normal(RATE)
    return rng.uniform(0.3, 0.9) * noisy


def main() -> None:
    readers = {"digits": spoken_digits, "commands": spoken_commands}
    readers |= dict.fromkeys(["sounds", "one-mic"], environmental_sounds)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=readers)
    for name in ("recordings", "responses", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng, measured = np.random.default_rng(args.seed), find_audio(args.responses)
    if len(measured) < len(MICROPHONES):
        parser.error(f"{args.responses} holds {len(measured)} responses, and {len(MICROPHONES)} are needed")
    drawn = rng.permutation(len(measured))
    responses = {name: samples_of(measured[number]) for name, number in zip(MICROPHONES, drawn, strict=False)}
    (args.out / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for audio, columns in readers[args.kind](find_audio(args.recordings), rng):
        for device in microphones_for(args.kind, columns["split"], rng):
            row = {"path": f"audio/{columns['name']}-{device}.wav", "device": device, "source": columns["name"]}
            soundfile.write(args.out / row["path"], through_microphone(audio, responses[device], rng), RATE)
            rows.append({"table": "manifest"} | row | columns)
    for table, own in pd.DataFrame(rows).groupby("table"):
        own.drop(columns=["table", "name"]).to_csv(args.out / f"{table}.csv", index=False)
    print(f"Wrote {len(rows):,} clips to {args.out}")


if __name__ == "__main__":
    main()
