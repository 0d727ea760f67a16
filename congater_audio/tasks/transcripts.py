"""The task of recognising speech with CTC."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..alphabet import Alphabet
from ..errors import InputError
from ..labels import UNKNOWN
from ..measures.intervals import Statistic
from .base import Metric, Prediction, Task

_WORD_ERRORS = "word_error_rate"
_CHARACTER_ERRORS = "character_error_rate"
# As the Unicode names of their letters begin.
_SCRIPTS_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# A symbol with this logit has probability 0 in float32. Minus infinity would make the loss's gradient NaN.
_IMPOSSIBLE_LOGIT = -1e4


def _text(target: Tensor) -> str:
    code_points = target[target != UNKNOWN].tolist()
    return "".join(map(chr, code_points))


def _is_written_without_spaces(targets: Tensor) -> bool:
    """Say whether most letters belong to a script that puts no spaces between words."""
    code_points, counts = targets[targets != UNKNOWN].unique(return_counts=True)
    letters = 0
    unspaced_letters = 0
    for code_point, count in zip(code_points.tolist(), counts.tolist(), strict=True):
        character = chr(code_point)
        if not character.isalpha():
            continue
        letters += count
        if unicodedata.name(character, "").startswith(_SCRIPTS_WITHOUT_SPACES):
            unspaced_letters += count
    return unspaced_letters > letters / 2


@dataclass(frozen=True)
class Transcription(Task):
    """Each clip has a transcript, as its code points padded with -1.

    Unlike the model's own symbols, code points keep the letters that the model cannot write.
    """

    kind = "transcript"

    alphabet: Alphabet = field(kw_only=True)
    counts_spaces: bool = True
    """Whether a space is a character of the character error rate."""

    @property
    def higher_is_better(self) -> bool:
        return False

    @classmethod
    def of(cls, key: str, alphabet: Alphabet, metric: str | Metric | None, targets: Tensor | None = None) -> Self:
        """Make the task. By default it counts wrong words, or wrong characters in a script without spaces."""
        if metric not in (None, _WORD_ERRORS, _CHARACTER_ERRORS):
            raise InputError(f"Transcripts are scored by {_WORD_ERRORS} or {_CHARACTER_ERRORS}, and not by {metric!r}.")
        has_spaces = targets is None or not _is_written_without_spaces(targets)
        if metric is None:
            metric = _WORD_ERRORS if has_spaces else _CHARACTER_ERRORS
        task = cls(
            key=key,
            outputs=len(alphabet.symbols),
            metric_name=str(metric),
            alphabet=alphabet,
            counts_spaces=has_spaces,
        )
        # The metric needs the task's alphabet and units, so it can only be set once the task exists.
        return replace(task, metric=task._error_rate)

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        return self.of(key, self.alphabet, metric, targets)

    def stored(self) -> dict[str, Any]:
        return {"alphabet": asdict(self.alphabet)}

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        alphabet = stored["alphabet"]
        return {"alphabet": Alphabet(tuple(alphabet["symbols"]), alphabet["blank"])}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        """Read one text from the frames of all windows, one after the other. Nothing is averaged."""
        text = self.alphabet.decode(torch.cat(list(windows)))
        return Prediction(label="", scores={}, tags=[], text=text)

    def joined(self, logits: Sequence[Tensor]) -> Tensor:
        """Pad shorter clips with frames that are surely blank. Those change neither transcript nor loss."""
        blank_frame = logits[0].new_full((len(self.alphabet.symbols),), _IMPOSSIBLE_LOGIT)
        blank_frame[self.alphabet.blank] = 0
        most_frames = max(batch.shape[1] for batch in logits)
        padded = []
        for batch in logits:
            padding = blank_frame.expand(len(batch), most_frames - batch.shape[1], -1)
            padded.append(torch.cat([batch, padding], 1))
        return torch.cat(padded)

    def labelled(self, targets: Tensor) -> Tensor:
        return (targets != UNKNOWN).any(1)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each clip's CTC loss, divided by the length of its transcript.

        It is 0 for a clip without a transcript, and for one with too few frames to spell it.
        """
        symbols: list[int] = []
        lengths = []
        for target in targets.cpu():
            encoded = self.alphabet.encode(_text(target))
            symbols += encoded
            lengths.append(len(encoded))
        device = logits.device
        if not logits.is_cuda:  # other accelerators, such as Apple's, lack the CTC loss
            logits = logits.cpu()
        losses = F.ctc_loss(
            logits.log_softmax(-1).transpose(0, 1),
            torch.tensor(symbols, dtype=torch.long, device=logits.device),
            input_lengths=torch.full((len(logits),), logits.shape[1]),
            target_lengths=torch.tensor(lengths),
            blank=self.alphabet.blank,
            reduction="none",
            zero_infinity=True,
        )
        weights = losses.new_tensor([1 / length if length else 0 for length in lengths])
        return (losses * weights).to(device)

    def error(self, logits: Tensor, targets: Tensor) -> tuple[str, float]:
        """Return the name and value of the error rate, which a gate on frames must not raise.

        Other tasks use their loss. Here that can rise while errors fall, since a few misheard clips rule it.
        """
        return self.metric_name.replace("_", " "), self.score(logits.cpu(), targets.cpu())

    def scorer(self, logits: Tensor, targets: Tensor) -> Statistic:
        """Return a function that gives the edits of some clips, divided by their transcripts' total length."""
        by_clip = [self._edits_and_length(*clip) for clip in zip(logits, targets, strict=True)]
        edits, lengths = torch.tensor(by_clip, dtype=torch.float64).T
        return lambda rows: (edits[rows].sum() / lengths[rows].sum()).item()

    def _error_rate(self, logits: Tensor, targets: Tensor) -> float:
        return self.scorer(logits, targets)(torch.arange(len(targets)))

    def _edits_and_length(self, logits: Tensor, target: Tensor) -> tuple[int, int]:
        """Count a clip's errors and the length of its transcript. Both are 0 if it has no transcript."""
        from rapidfuzz.distance import Levenshtein  # from the extra `train`, which decoding does without

        true_text, decoded_text = self.alphabet.comparable(_text(target), self.alphabet.decode(logits))
        reference = self._units(true_text)
        if not reference:
            return 0, 0
        return Levenshtein.distance(reference, self._units(decoded_text)), len(reference)

    def _units(self, text: str) -> Sequence[str]:
        """Split a text into the words or characters that the metric counts."""
        if self.metric_name == _WORD_ERRORS:
            return text.split()
        if self.counts_spaces:
            return text
        return text.replace(" ", "")
