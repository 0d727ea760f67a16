"""Speech recognition with CTC. A target is a transcript's code points, padded with -1, so it keeps every letter."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from ..alphabet import Alphabet
from ..errors import InputError
from ..labels import UNKNOWN
from .base import Metric, Task


def _text(target: Tensor) -> str:
    return "".join(map(chr, target[target != UNKNOWN].tolist()))


def _word_counts(alphabet: Alphabet, logits: Tensor, targets: Tensor) -> Tensor:
    """`[clips, 2]`: each clip's word errors, and its words. Both are 0 without a transcript."""
    counts = []
    for frames, target in zip(logits, targets, strict=True):
        said = alphabet.normalised(_text(target)).split()
        counts.append([Levenshtein.distance(said, alphabet.decode(frames).split()) if said else 0, len(said)])
    return torch.tensor(counts, dtype=torch.float64)


def _rate(counts: Tensor) -> float:
    errors, words = counts.sum(0)
    return (errors / words).item()


@dataclass(frozen=True)
class Transcription(Task):
    kind = "transcript"

    alphabet: Alphabet = field(kw_only=True)

    @classmethod
    def of(cls, key: str, alphabet: Alphabet, metric: str | Metric | None) -> "Transcription":
        if metric not in (None, "word_error_rate"):
            raise InputError(f"Transcripts are scored by word error rate, and not by {metric!r}.")

        def word_error_rate(logits: Tensor, targets: Tensor) -> float:
            return _rate(_word_counts(alphabet, logits, targets))

        return cls(key, len(alphabet.symbols), word_error_rate.__name__, word_error_rate, alphabet=alphabet)

    def labelled(self, targets: Tensor) -> Tensor:
        return (targets != UNKNOWN).any(1)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For each symbol of the transcript."""
        encoded = [self.alphabet.encode(_text(target)) for target in targets.cpu()]
        lengths = [len(symbols) for symbols in encoded]
        losses = F.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1),
            torch.tensor([symbol for symbols in encoded for symbol in symbols], dtype=torch.long, device=logits.device),
            torch.full((len(logits),), logits.shape[1]),
            torch.tensor(lengths),
            blank=self.alphabet.blank,
            reduction="none",
            zero_infinity=True,
        )
        return losses * losses.new_tensor([1 / length if length else 0 for length in lengths])

    def scorer(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], float]:
        counts = _word_counts(self.alphabet, logits, targets)  # once, and not for every resample
        return lambda rows: _rate(counts[rows])
