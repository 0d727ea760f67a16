"""Render a benchmark corpus from public recordings.

    python benchmarks/corpora.py KIND RECORDINGS OUT [--responses FOLDER] [--seed N]

docs/results.md says where each KIND's recordings are from. `one-mic`, `commands` and `sentences` are convolved with
measured responses of microphones. The seed draws the microphones, and any words and speakers that are held out.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import soxr
from numpy.random import Generator
from scipy.signal import fftconvolve

SAMPLE_RATE = 16_000
AUDIO_SUFFIXES = {".flac", ".ogg", ".opus", ".wav"}
NOISE_FLOOR = 0.002  # of the peak; it hides each recording's own silence, which would give its microphone away
QUIET_SHARE = 0.3  # a second with less of its recording's level is mostly padding

# The names that the drawn responses get.
RESPONSE_NAMES = ["m1", "m2", "m3", "m4", "m5", "m6", "m7", "m8", "m9", "v1", "v2", "v3"]
SPEECH_MICROPHONES = RESPONSE_NAMES[:6]
ONE_MIC_MICROPHONES = {"train": ["m1"], "valid": ["m1", "v1", "v2", "v3"], "test": ["m1", *RESPONSE_NAMES[3:9]]}

STEREO_PAIRS = ["OH", "Ride", "Amb"]  # over the kit, at the ride cymbal, and in the room
SPLIT_OF_TAKE = ["test", "train", "valid", "train"]  # in turn, so that every split has soft and hard takes

ACTORS = {"m": ["03", "10", "11", "12", "15"], "f": ["08", "09", "13", "14", "16"]}
EMOTIONS = {"A": "fear", "E": "disgust", "F": "joy", "L": "boredom", "N": "neutral", "T": "sadness", "W": "anger"}


@dataclass(frozen=True)
class Clip:
    """One file to write, and its row in the corpus's table of that name."""

    name: str
    audio: np.ndarray
    columns: dict[str, str]
    table: str = "manifest"


def audio_files(folder: Path) -> list[Path]:
    """The audio files below a folder, sorted."""
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in AUDIO_SUFFIXES)


def read_mono(path: Path) -> np.ndarray:
    """A file's mean over its channels, at the corpora's sample rate."""
    audio, rate = soundfile.read(path, always_2d=True)
    return soxr.resample(audio.mean(1), rate, SAMPLE_RATE)


def first_second(path: Path) -> np.ndarray:
    """A file's first second, padded with silence if it is shorter."""
    audio = read_mono(path)[:SAMPLE_RATE]
    return np.pad(audio, (0, SAMPLE_RATE - len(audio)))


def levelled(audio: np.ndarray, rng: Generator) -> np.ndarray:
    """The audio with the common noise floor, at a random level."""
    noise = NOISE_FLOOR * rng.standard_normal(len(audio))
    level = rng.uniform(0.3, 0.9)
    return level * (audio / abs(audio).max() + noise)


def environmental_sounds(files: list[Path], rng: Generator) -> Iterator[Clip]:
    """Files are `NNN - Class/fold-source-take`. Every half second starts a clip, unless it is nearly silent."""
    for path in files:
        fold, source = path.stem.split("-")[:2]
        label = path.parent.name.partition(" - ")[2].lower().replace(" ", "_")
        split = {"4": "valid", "5": "test"}.get(fold, "train")
        audio = read_mono(path)
        seconds = np.lib.stride_tricks.sliding_window_view(audio, SAMPLE_RATE)[:: SAMPLE_RATE // 2]
        for number in np.flatnonzero(seconds.std(1) > QUIET_SHARE * audio.std()):
            yield Clip(f"{path.stem}_{number}", seconds[number], {"label": label, "source": source, "split": split})


def spoken_commands(files: list[Path], rng: Generator) -> Iterator[Clip]:
    """Files are `word/speaker_NO_take`. Half of the words are the task's, and a third of the speakers only in test."""
    words = sorted({path.parent.name for path in files})
    task_words = rng.permutation(words)[:20]
    new_speakers = 1 + rng.permutation(30)[:10]
    for path in files:
        speaker_text, _, take_text = path.stem.split("_")
        speaker = int(speaker_text)
        take = int(take_text)
        if take > 5:
            continue
        split = "valid" if take == 5 else "train"
        if speaker in new_speakers:
            split = "test"
        label = path.parent.name.replace(" ", "_")
        name = f"{label}_{speaker}_{take}"
        columns = {"label": label, "speaker": f"s{speaker}", "source": name, "split": split}
        table = "manifest" if path.parent.name in task_words else "other_words"
        yield Clip(name, first_second(path), columns, table)


def read_sentences(files: list[Path], rng: Generator) -> Iterator[Clip]:
    """Files are `wav/part/speaker/utterance`, beside AN4's folder `etc`. Ten of the training's speakers are valid."""
    texts = {}
    for transcription in (files[0].parents[3] / "etc").glob("*.transcription"):
        for line in transcription.read_text().splitlines():
            text, _, name = line.rpartition("(")
            texts[name.strip(") ")] = re.sub("</?s>", "", text).strip()

    speakers = {path.parent.name for path in files}
    test_speakers = {path.parent.name for path in files if "test" in path.parents[1].name}
    valid_speakers = rng.permutation(sorted(speakers - test_speakers))[:10]
    splits = dict.fromkeys(test_speakers, "test") | dict.fromkeys(valid_speakers, "valid")
    for path in files:
        speaker = path.parent.name
        split = splits.get(speaker, "train")
        columns = {"text": texts[path.stem], "speaker": speaker, "source": path.stem, "split": split}
        yield Clip(path.stem, read_mono(path), columns)


def acted_emotions(files: list[Path], rng: Generator) -> Iterator[Clip]:
    """Files are named as `03a01Fa`: speaker, sentence, emotion and take. Two speakers of each gender are test."""
    new_speakers = [*rng.permutation(ACTORS["m"])[:2], *rng.permutation(ACTORS["f"])[:2]]
    for path in files:
        speaker = path.stem[:2]
        sentence = path.stem[2:5]
        split = "valid" if sentence in ("a01", "b10") else "train"
        if speaker in new_speakers:
            split = "test"
        columns = {
            "label": EMOTIONS[path.stem[5]],
            "speaker": f"s{speaker}",
            "gender": "m" if speaker in ACTORS["m"] else "f",
            "sentence": sentence,
            "source": path.stem,
            "split": split,
        }
        yield Clip(path.stem, read_mono(path), columns)


def recorded_at_once(kind: str, files: list[Path], seed: int, rng: Generator) -> Iterator[Clip]:
    """Files are `class/take-microphone`, and every microphone recorded every take.

    The training's microphones are in every split. Of the drums' others, four are in valid and the rest in test.
    For the snares and the piano, all others are in test.
    """
    microphones = sorted({path.stem.partition("-")[2] for path in files})
    if kind in ("snares", "piano"):
        trained_on = microphones[seed % len(microphones)]
        devices = {trained_on: trained_on}
        only_in_valid = []
    else:
        microphones = rng.permutation(microphones).tolist()
        devices = {name: name for name in microphones[:5]}
        if kind == "drums-one-pair":
            pair = STEREO_PAIRS[seed % len(STEREO_PAIRS)]
            devices = {f"{pair}L": pair, f"{pair}R": pair}
        only_in_valid = [name for name in microphones if name not in devices][:4]

    for path in files:
        take, _, microphone = path.stem.partition("-")
        split = SPLIT_OF_TAKE[int(take) % len(SPLIT_OF_TAKE)]
        if kind == "piano" and split == "valid":  # five takes a class are too few for three splits
            split = "test"
        held_out_in = "valid" if microphone in only_in_valid else "test"
        if microphone in devices or split == held_out_in:
            source = f"{path.parent.name}_{take}"
            device = devices.get(microphone, microphone)
            columns = {"device": device, "label": path.parent.name, "source": source, "split": split}
            yield Clip(f"{source}-{microphone}", levelled(first_second(path), rng), columns)


CONVOLVED = {"one-mic": environmental_sounds, "commands": spoken_commands, "sentences": read_sentences}


def through_microphones(kind: str, files: list[Path], response_files: list[Path], rng: Generator) -> Iterator[Clip]:
    """A sound of `one-mic` is heard through every microphone of its split, and speech through a random one."""
    drawn = rng.permutation(len(response_files))
    responses = {name: read_mono(response_files[drawn[number]]) for number, name in enumerate(RESPONSE_NAMES)}
    for clip in CONVOLVED[kind](files, rng):
        if kind == "one-mic":
            devices = ONE_MIC_MICROPHONES[clip.columns["split"]]
        else:
            devices = [str(rng.choice(SPEECH_MICROPHONES))]
        for device in devices:
            coloured = fftconvolve(clip.audio, responses[device])[: len(clip.audio)]
            columns = {"device": device, **clip.columns}
            yield replace(clip, name=f"{clip.name}-{device}", audio=levelled(coloured, rng), columns=columns)


def write_corpus(clips: Iterator[Clip], out: Path) -> None:
    """Write each clip as a WAV file, and each table as CSV."""
    (out / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for clip in clips:
        path = f"audio/{clip.name}.wav"
        soundfile.write(out / path, clip.audio, SAMPLE_RATE)
        rows.append({"table": clip.table, "path": path, **clip.columns})
    for name, table in pd.DataFrame(rows).groupby("table"):
        table.drop(columns="table").to_csv(out / f"{name}.csv", index=False)
    print(f"Wrote {len(rows):,} clips to {out}")


def main() -> None:
    """Render the corpus that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["drums", "drums-one-pair", "snares", "piano", "emotions", *CONVOLVED])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--responses", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    rng = np.random.default_rng(arguments.seed)
    files = audio_files(arguments.recordings)
    if not files:
        parser.error(f"{arguments.recordings} holds no audio files")
    if arguments.kind in CONVOLVED:
        response_files = audio_files(arguments.responses) if arguments.responses else []
        if len(response_files) < len(RESPONSE_NAMES):
            parser.error(f"{arguments.kind} needs --responses, a folder with {len(RESPONSE_NAMES)} of them or more")
        clips = through_microphones(arguments.kind, files, response_files, rng)
    elif arguments.kind == "emotions":
        clips = acted_emotions(files, rng)
    else:
        clips = recorded_at_once(arguments.kind, files, arguments.seed, rng)
    write_corpus(clips, arguments.out)


if __name__ == "__main__":
    main()
