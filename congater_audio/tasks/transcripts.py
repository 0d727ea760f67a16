"""Speech recognition with CTC. A target is a transcript's code points, padded with -1, so it keeps every letter."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..alphabet import Alphabet
from ..errors import InputError
from ..labels import UNKNOWN
from .base import Metric, Prediction, Task

_WORDS, _CHARACTERS = "word_error_rate", "character_error_rate"
_SCRIPTS_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_IMPOSSIBLE = -1e4


def _text(target: Tensor) -> str:
    return "".join(map(chr, target[target != UNKNOWN].tolist()))


def _is_written_without_spaces(targets: Tensor) -> bool:
    points, counts = targets[targets != UNKNOWN].unique(return_counts=True)
    letters = {chr(point): count for point, count in zip(points.tolist(), counts.tolist(), strict=True)}
    names = {unicodedata.name(letter, ""): count for letter, count in letters.items() if letter.isalpha()}
    return 2 * sum(count for name, count in names.items() if name.startswith(_SCRIPTS_WITHOUT_SPACES)) > sum(
        names.values()
    )


@dataclass(frozen=True)
class Transcription(Task):
    kind = "transcript"

    alphabet: Alphabet = field(kw_only=True)
    spaces_count: bool = True

    @property
    def higher_is_better(self) -> bool:
        return False

    @classmethod
    def of(cls, key: str, alphabet: Alphabet, metric: str | Metric | None, targets: Tensor | None = None) -> Self:
        """The default metric counts words, or characters if most of `targets` is in a script without spaces."""
        if metric not in (None, _WORDS, _CHARACTERS):
            raise InputError(f"Transcripts are scored by {_WORDS} or {_CHARACTERS}, and not by {metric!r}.")
        spaced = targets is None or not _is_written_without_spaces(targets)
        name = str(metric or (_WORDS if spaced else _CHARACTERS))
        task = cls(key, len(alphabet.symbols), name, alphabet=alphabet, spaces_count=spaced)
        return replace(task, metric=lambda logits, targets: task.scorer(logits, targets)(torch.arange(len(targets))))

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        return self.of(key, self.alphabet, metric, targets)

    def stored(self) -> dict[str, Any]:
        return {"alphabet": asdict(self.alphabet)}

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"alphabet": Alphabet(tuple(stored["alphabet"]["symbols"]), stored["alphabet"]["blank"])}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        return Prediction("", {}, [], self.alphabet.decode(torch.cat(list(windows))))

    def joined(self, logits: Sequence[Tensor]) -> Tensor:
        """Shorter clips end in certain blanks, which change neither transcript nor loss, so no lengths are kept."""
        blank = logits[0].new_full((len(self.alphabet.symbols),), _IMPOSSIBLE)
        blank[self.alphabet.blank] = 0
        frames = max(part.shape[1] for part in logits)
        return torch.cat([torch.cat([one, blank.expand(len(one), frames - one.shape[1], -1)], 1) for one in logits])

    def labelled(self, targets: Tensor) -> Tensor:
        return (targets != UNKNOWN).any(1)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For each symbol of the transcript."""
        encoded = [self.alphabet.encode(_text(target)) for target in targets.cpu()]
        lengths = [len(symbols) for symbols in encoded]
        scores = (logits if logits.is_cuda else logits.cpu()).log_softmax(-1)  # Apple's GPU has no CTC loss
        losses = F.ctc_loss(
            scores.transpose(0, 1),
            torch.tensor([symbol for symbols in encoded for symbol in symbols], dtype=torch.long, device=scores.device),
            torch.full((len(logits),), logits.shape[1]),
            torch.tensor(lengths),
            blank=self.alphabet.blank,
            reduction="none",
            zero_infinity=True,
        )
        return (losses * losses.new_tensor([1 / length if length else 0 for length in lengths])).to(logits.device)

    def error(self, logits: Tensor, targets: Tensor) -> tuple[str, float]:
        """Not the loss: a few misheard clips rule that, and it rises with the model's confidence as errors fall."""
        return self.metric_name.replace("_", " "), self.score(logits.cpu(), targets.cpu())

    def scorer(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], float]:
        counts = torch.tensor([self._errors(*clip) for clip in zip(logits, targets, strict=True)], dtype=torch.float64)
        return lambda rows: (counts[rows, 0].sum() / counts[rows, 1].sum()).item()

    def _errors(self, logits: Tensor, target: Tensor) -> tuple[int, int]:
        """A clip's edits, and its transcript's length. Both are 0 without a transcript."""
        from rapidfuzz.distance import Levenshtein  # of the extra train, which decoding does without

        said, written = map(self._units, self.alphabet.comparable(_text(target), self.alphabet.decode(logits)))
        return Levenshtein.distance(said, written) if said else 0, len(said)

    def _units(self, text: str) -> Sequence[str]:
        return text.split() if self.metric_name == _WORDS else text if self.spaces_count else text.replace(" ", "")
