"""What the speaker's dial does to Whisper's own transcripts, and how much of the speaker it removes there.

    python benchmarks/transcripts.py CORPUS [--backbone NAME]

CORPUS is the folder of `sentences`, from corpora.py. The gates are fitted with the defaults on `train`.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from harness import print_table
from rapidfuzz.distance import Levenshtein
from torch import Tensor
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import congater_audio as congater
from congater_audio.data.audio import read_audio
from congater_audio.measures.intervals import bootstrap_interval
from congater_audio.measures.leakage import leakage

RATE, SAMPLES_A_FRAME, BATCH, MOST_TOKENS = 16_000, 320, 8, 60


def batches_of(clips: congater.Manifest, processor: Any) -> list[dict[str, Tensor]]:
    speakers, found = torch.tensor(clips.table["speaker"].factorize()[0]), []
    for rows in torch.randperm(len(clips), generator=torch.Generator().manual_seed(0)).split(BATCH):
        waveforms = [read_audio(path, RATE).numpy() for path in clips.table["path"].iloc[rows.tolist()]]
        features = processor(waveforms, sampling_rate=RATE, return_tensors="pt").input_features
        frames = torch.tensor([len(waveform) // SAMPLES_A_FRAME for waveform in waveforms])
        found.append({"input_features": features, "speaker": speakers[rows], "row": rows, "frames": frames})
    return found


def words(text: str, processor: Any) -> list[str]:
    """Whisper's normaliser writes numbers as digits, and each digit then counts as a word."""
    return re.findall(r"\d|[^\W\d]+", processor.tokenizer.normalize(text))


@torch.no_grad()
def heard(model: Any, processor: Any, batches: list[dict[str, Tensor]], said: list[str]) -> dict[str, Tensor]:
    """For each clip its word errors, its words, and the encoder's average over the clip and over the whole window."""
    rows = []
    for batch in batches:
        encoded = model.get_encoder()(batch["input_features"])
        tokens = model.generate(encoder_outputs=encoded, language="en", max_new_tokens=MOST_TOKENS)
        texts = processor.batch_decode(tokens, skip_special_tokens=True)
        for text, states, row, frames in zip(texts, encoded[0], batch["row"], batch["frames"], strict=True):
            truth = words(said[row], processor)
            counts = torch.tensor([Levenshtein.distance(truth, words(text, processor)), len(truth)])
            rows.append((*counts, states[:frames].mean(0), states.mean(0)))
    return dict(zip(("errors", "words", "clip", "window"), map(torch.stack, zip(*rows, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--backbone", default="openai/whisper-tiny")
    args = parser.parse_args()
    manifest = congater.read_manifest(args.corpus / "manifest.csv", ["speaker"], label=None, text="text")
    processor = WhisperProcessor.from_pretrained(args.backbone)
    model = congater.wrap_transformer(WhisperForConditionalGeneration.from_pretrained(args.backbone), ["speaker"])
    congater.fit(model, batches_of(manifest.select("train"), processor), seed=0)

    test, found, table = batches_of(manifest.select("test"), processor), {}, {}
    speakers = torch.cat([batch["speaker"] for batch in test])
    for omega in (0, 0.5, 1):
        model.cpu().set_omega(speaker=omega)
        now = found[omega] = heard(model, processor, test, manifest.select("test").transcripts())
        rise, count = now["errors"] - found[0]["errors"], now["words"]
        low, high = bootstrap_interval(
            lambda rows, a=rise, b=count: (a[rows].sum() / b[rows].sum()).item(), speakers, 0
        )
        table[f"ω = {omega:g}"] = {
            "Word error rate": f"{now['errors'].sum() / count.sum():.1%}",
            "Its rise": f"{rise.sum() / count.sum():+.1%} ({low:+.1%} to {high:+.1%})",
            **{f"Speaker in the {part}": f"{leakage(now[part], speakers).value:.1%}" for part in ("clip", "window")},
        }
    print_table(f"{len(speakers)} clips of {len(speakers.unique())} new speakers, {count.sum()} words", table)


if __name__ == "__main__":
    main()
