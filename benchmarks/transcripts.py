"""What the speaker's dial does to Whisper's own transcripts, and how much of the speaker it removes there."""

import re
from functools import partial
from typing import Any

import pandas as pd
import torch
from clips import SAMPLE_RATE, Corpus
from rapidfuzz.distance import Levenshtein
from study import Draw, Study
from tables import Row, interval_of_ratio, print_table
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import congater_audio as congater

OMEGAS = (0.0, 0.5, 1.0)
SAMPLES_A_FRAME = 320
BATCH_SIZE = 8  # Whisper's decoder needs the whole window of 30 seconds
MOST_TOKENS = 60  # more than any sentence has; it ends a transcript that repeats itself


def transcripts(study: Study) -> None:
    """Whisper with its decoder on seed 0 of `sentences`: the word error rate, and the new speakers' leakage."""
    draw = study.draw("sentences")
    rows = draw.stored("congater", "transcripts", partial(along_the_dial, draw))
    print_table("sentences: in %, with intervals that resample speakers", rows)


def along_the_dial(draw: Draw) -> list[Row]:
    """Fit the gates on `train` with the defaults, and give a row for each ω."""
    processor = WhisperProcessor.from_pretrained(draw.backbone)
    model: Any = WhisperForConditionalGeneration.from_pretrained(draw.backbone)
    congater.wrap_transformer(model, ["speaker"])
    congater.fit(model, feature_batches(draw.corpus, "train", processor), seed=0, progress=False)

    batches = feature_batches(draw.corpus, "test", processor)
    texts = draw.corpus.rows("test")["text"].tolist()
    outcomes = {}
    for omega in OMEGAS:
        model.cpu().set_omega(speaker=omega)
        outcomes[omega] = transcribed(model, processor, batches, texts)
    return [summary(omega, clips, outcomes[0]) for omega, clips in outcomes.items()]


def feature_batches(corpus: Corpus, split: str, processor: Any) -> list[dict[str, Tensor]]:
    """A split in a fixed random order. `row` is a clip's position in the split, and `frames` its length."""
    table = corpus.rows(split)
    files = corpus.files(table)
    speakers = torch.tensor(table["speaker"].factorize()[0])
    order = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
    batches = []
    for rows in order.split(BATCH_SIZE):
        waveforms = [congater.read_audio(files[row], SAMPLE_RATE).numpy() for row in rows]
        features = processor(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        frames = torch.tensor([len(waveform) // SAMPLES_A_FRAME for waveform in waveforms])
        batches.append({"input_features": features, "speaker": speakers[rows], "row": rows, "frames": frames})
    return batches


@torch.no_grad()
def transcribed(model: Any, processor: Any, batches: list[dict[str, Tensor]], texts: list[str]) -> pd.DataFrame:
    """For each clip its word errors, its words, and the encoder's mean over the clip and over the whole window."""
    clips = []
    for batch in batches:
        encoded = model.get_encoder()(batch["input_features"])
        tokens = model.generate(encoder_outputs=encoded, language="en", max_new_tokens=MOST_TOKENS)
        for number, transcript in enumerate(processor.batch_decode(tokens, skip_special_tokens=True)):
            said = words_of(texts[batch["row"][number]], processor)
            states = encoded.last_hidden_state[number]
            clip = {
                "speaker": int(batch["speaker"][number]),
                "errors": Levenshtein.distance(said, words_of(transcript, processor)),
                "words": len(said),
                "clip mean": states[: batch["frames"][number]].mean(0),
                "window mean": states.mean(0),
            }
            clips.append(clip)
    return pd.DataFrame(clips)


def words_of(text: str, processor: Any) -> list[str]:
    """Whisper's normaliser writes numbers as digits, and each digit then counts as a word."""
    return re.findall(r"\d|[^\W\d]+", processor.tokenizer.normalize(text))


def summary(omega: float, clips: pd.DataFrame, at_zero: pd.DataFrame) -> Row:
    """One ω's row, from the clips' outcomes there and at ω = 0."""
    counts = clips[["speaker", "errors", "words"]].assign(rise=clips["errors"] - at_zero["errors"])
    by_speaker = counts.groupby("speaker").sum()
    rates = 100 * by_speaker.sum() / by_speaker["words"].sum()
    low, high = interval_of_ratio(100 * by_speaker["rise"], by_speaker["words"])
    return {
        "ω": f"{omega:g}",
        "Word error rate": f"{rates['errors']:.1f}",
        "Its rise": f"{rates['rise']:+.1f} ({low:+.1f} to {high:+.1f})",
        "Speaker, in the clip's mean": f"{100 * speaker_leakage(clips, 'clip mean'):.1f}",
        "In the window's mean": f"{100 * speaker_leakage(clips, 'window mean'):.1f}",
    }


def speaker_leakage(clips: pd.DataFrame, column: str) -> float:
    """What `sweep`'s cross-validated probes read from a column of embeddings."""
    batch = {"embedding": torch.stack(clips[column].tolist()), "speaker": torch.tensor(clips["speaker"].tolist())}

    def passed_through(model: nn.Module, batch: Any) -> tuple[Any, Tensor]:
        return None, batch["embedding"]

    result = congater.sweep(
        nn.Identity(), [batch], domains=["speaker"], target=None, forward=passed_through, progress=False
    )
    return result.table["leakage[speaker]"].item()
