"""Render a benchmark corpus from public recordings.

    python benchmarks/corpora.py KIND RECORDINGS OUT [--responses FOLDER] [--seed N]

docs/results.md says where each KIND's recordings are from. All but the drums and the emotions are convolved with
measured microphone responses. The seed draws the microphones, and any words and speakers that are held out.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import soxr
from numpy.random import Generator
from scipy.signal import fftconvolve

from congater_audio.data.folders import find_audio

RATE = 16_000
MICROPHONES = [*(f"m{number}" for number in range(1, 10)), "v1", "v2", "v3"]
TRAINING, ONLY_IN = MICROPHONES[:6], {"train": [], "test": MICROPHONES[6:9], "valid": MICROPHONES[9:]}
NOISE_FLOOR = 0.002
PAIRS = ["OH", "Ride", "Amb"]  # over the kit, at the ride cymbal, and in the room
ACTORS = {"f": ["08", "09", "13", "14", "16"], "m": ["03", "10", "11", "12", "15"]}
EMOTIONS = dict(zip("AEFLNTW", ["fear", "disgust", "joy", "boredom", "neutral", "sadness", "anger"], strict=True))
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


def read_sentences(files: list[Path], rng: Generator) -> list[Recording]:
    """Files are `wav/part/speaker/utterance`, beside AN4's folder `etc`. Ten of the training's speakers are valid."""
    lines = (line for file in (files[0].parents[3] / "etc").glob("*.transcription") for line in file.open())
    texts = {name.strip(")\n "): text for text, name in (line.rsplit("(", 1) for line in lines)}
    valid = rng.permutation(sorted({path.parent.name for path in files if "test" not in path.parts[-3]}))[:10]
    found = []
    for path in files:
        speaker, text = path.parent.name, re.sub("</?s>", "", texts[path.stem]).strip()
        split = "test" if "test" in path.parts[-3] else "valid" if speaker in valid else "train"
        found.append((samples_of(path), {"name": path.stem, "text": text, "speaker": speaker, "split": split}))
    return found


def acted_emotions(files: list[Path], rng: Generator) -> list[Recording]:
    """Files are named as `03a01Fa`: speaker, sentence, emotion and take. Two speakers of each gender are test."""
    new = {speaker for speakers in ACTORS.values() for speaker in rng.choice(speakers, 2, replace=False)}
    found = []
    for path in files:
        speaker, sentence = path.stem[:2], path.stem[2:5]
        columns = {"name": path.stem, "label": EMOTIONS[path.stem[5]], "speaker": f"s{speaker}", "sentence": sentence}
        columns["gender"] = "f" if speaker in ACTORS["f"] else "m"
        columns["split"] = "test" if speaker in new else ("train", "valid")[sentence in ("a01", "b10")]
        found.append((samples_of(path), columns))
    return found


def drum_hits(files: list[Path], rng: Generator, pair: str = "") -> list[Recording]:
    """Files are `kind/hit-microphone`. Five microphones are in every split, or one stereo pair as a single device."""
    order = rng.permutation(sorted({path.stem.partition("-")[2] for path in files})).tolist()
    known = {pair + side: pair for side in "LR"} if pair else {name: name for name in order[:5]}
    unseen = [name for name in order if name not in known]
    found = []
    for path in files:
        hit, _, microphone = path.stem.partition("-")
        split, source = ("test", "train", "valid", "train")[int(hit) % 4], f"{path.parent.name}_{hit}"
        if microphone in known or split == ("valid" if microphone in unseen[:4] else "test"):
            columns = {"name": f"{source}-{microphone}", "label": path.parent.name, "source": source, "split": split}
            found.append((levelled(first_second(path), rng), columns | {"device": known.get(microphone, microphone)}))
    return found


def microphones_for(kind: str, split: str, rng: Generator) -> list[str]:
    if kind in ("commands", "sentences"):
        return [rng.choice(TRAINING)]
    if kind == "one-mic":
        return [TRAINING[0], *(TRAINING[3:] if split == "test" else []), *ONLY_IN[split]]
    return [*rng.permutation(TRAINING)[: 1 if split == "train" else 2], *ONLY_IN[split]]


def levelled(audio: np.ndarray, rng: Generator) -> np.ndarray:
    """With one noise floor for all, at a random level."""
    return rng.uniform(0.3, 0.9) * (audio / abs(audio).max() + NOISE_FLOOR * rng.standard_normal(len(audio)))


def through_microphones(kind: str, found: list[Recording], measured: list[Path], rng: Generator) -> Iterator[Recording]:
    drawn = rng.permutation(len(measured))
    responses = {name: samples_of(measured[number]) for name, number in zip(MICROPHONES, drawn, strict=False)}
    for audio, columns in found:
        for device in microphones_for(kind, columns["split"], rng):
            named = {"name": f"{columns['name']}-{device}", "device": device}
            coloured = fftconvolve(audio, responses[device])[: len(audio)]
            yield levelled(coloured, rng), {"source": columns["name"]} | columns | named


def main() -> None:
    convolved = {"digits": spoken_digits, "commands": spoken_commands, "sentences": read_sentences}
    convolved |= dict.fromkeys(["sounds", "one-mic"], environmental_sounds)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[*convolved, "emotions", "drums", "drums-one-pair"])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--responses", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng, files = np.random.default_rng(args.seed), find_audio(args.recordings)
    if args.kind in convolved:
        if len(measured := find_audio(args.responses) if args.responses else []) < len(MICROPHONES):
            parser.error(f"{args.kind} needs --responses, a folder with {len(MICROPHONES)} of them or more")
        found = through_microphones(args.kind, convolved[args.kind](files, rng), measured, rng)
    elif args.kind == "emotions":
        found = acted_emotions(files, rng)
    else:
        found = drum_hits(files, rng, PAIRS[args.seed % len(PAIRS)] if args.kind == "drums-one-pair" else "")
    (args.out / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for audio, columns in found:
        rows.append({"table": "manifest", "path": f"audio/{columns['name']}.wav", "source": columns["name"]} | columns)
        soundfile.write(args.out / rows[-1]["path"], audio, RATE)
    for table, own in pd.DataFrame(rows).groupby("table"):
        own.drop(columns=["table", "name"]).to_csv(args.out / f"{table}.csv", index=False)
    print(f"Wrote {len(rows):,} clips to {args.out}")


if __name__ == "__main__":
    main()
