"""A CTC model's symbols: from its logits to text, and from text to its targets."""

import itertools
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .errors import InputError

_IMPOSSIBLE = -1e4


@dataclass(frozen=True)
class Alphabet:
    """`symbols` has each logit's text: a space between words, and nothing for the `blank` and other special tokens."""

    symbols: tuple[str, ...]
    blank: int

    def __post_init__(self) -> None:
        if not all(isinstance(symbol, str) for symbol in self.symbols) or self.blank not in range(len(self.symbols)):
            raise InputError("An alphabet needs a text for each logit, and the blank's position among them.")

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {symbol: position for position, symbol in enumerate(self.symbols) if symbol}

    def decode(self, logits: Tensor) -> str:
        """The best symbol of each of `[frames, symbols]`, with repeats merged."""
        best = logits.argmax(-1).tolist()
        return " ".join("".join(self.symbols[position] for position, _ in itertools.groupby(best)).split())

    def normalised(self, text: str) -> str:
        """In the model's case, and with spaces for punctuation that it cannot write. Other unknown letters stay."""
        letters = []
        for letter in unicodedata.normalize("NFC", text).replace("\u2019", "'"):
            known = [one for one in (letter, letter.upper(), letter.lower()) if one in self._positions]
            letters.append(known[0] if known else " " if unicodedata.category(letter)[0] == "P" else letter)
        return " ".join("".join(letters).split())

    def encode(self, text: str) -> list[int]:
        return [self._positions[letter] for letter in self.normalised(text) if letter in self._positions]

    def padded(self, logits: Tensor, frames: int) -> Tensor:
        """With certain blanks at the end, which change neither the transcript nor the loss, so no lengths are kept."""
        blanks = logits.new_full((*logits.shape[:-2], frames - logits.shape[-2], logits.shape[-1]), _IMPOSSIBLE)
        blanks[..., self.blank] = 0
        return torch.cat([logits, blanks], -2)
