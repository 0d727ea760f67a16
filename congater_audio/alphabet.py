"""A CTC model's symbols: from its logits to text, and from text to its targets."""

import itertools
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from .errors import InputError

_DOTLESS_I, _DOTTED_I = "\u0131", "\u0130"
_TURKIC_LOWER_CASE = str.maketrans({"I": _DOTLESS_I, _DOTTED_I: "i"})


@dataclass(frozen=True)
class Alphabet:
    """`symbols` has each logit's text: a space between words, and nothing for the `blank` and other special tokens."""

    symbols: tuple[str, ...]
    blank: int

    def __post_init__(self) -> None:
        if not all(isinstance(symbol, str) for symbol in self.symbols) or self.blank not in range(len(self.symbols)):
            raise InputError("An alphabet needs a text for each logit, and the blank's position among them.")

    def decode(self, logits: Tensor) -> str:
        """The best symbol of each of `[frames, symbols]`, with repeats merged."""
        best = logits.argmax(-1).tolist()
        return " ".join("".join(self.symbols[position] for position, _ in itertools.groupby(best)).split())

    def comparable(self, *texts: str) -> list[str]:
        """Texts of one utterance in one Unicode form, without case or the punctuation that the model lacks.

        A capital I is the dotless one's if any of them has a letter that only Turkic spelling has.
        """
        plain = [self._plain(text) for text in texts]
        return [unicodedata.normalize("NFC", _folded(text, _is_turkic("".join(plain)))) for text in plain]

    def encode(self, text: str) -> list[int]:
        """The longest symbols that spell `text`. Letters that the model cannot write are left out."""
        spelt = self._spellings.findall(unicodedata.normalize("NFKD", self._plain(text)))
        return [self._positions[symbol] for symbol in spelt]

    def _plain(self, text: str) -> str:
        letters = unicodedata.normalize("NFKC", text).replace("\u2019", "'")
        lacking = {one for one in letters if unicodedata.category(one)[0] == "P"} - self._positions.keys()
        return " ".join(letters.translate(dict.fromkeys(map(ord, lacking), " ")).split())

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Of each symbol, and of its other case where that is no symbol itself."""
        own = {symbol.replace("\u2019", "'"): position for position, symbol in enumerate(self.symbols) if symbol}
        cases = {
            other: position
            for symbol, position in own.items()
            for other in (symbol.upper(), symbol.lower())
            if len(other) == len(symbol)
        }
        if _is_turkic("".join(own)):
            pairs = [("I", _DOTLESS_I), (_DOTTED_I, "i"), (_DOTLESS_I, "I"), ("i", _DOTTED_I)]
            cases |= {other: own[symbol] for other, symbol in pairs if symbol in own}
        return {unicodedata.normalize("NFKD", text): position for text, position in (cases | own).items()}

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._positions, key=len, reverse=True))))


def _is_turkic(text: str) -> bool:
    return _DOTLESS_I in text or _DOTTED_I in text


def _folded(text: str, turkic: bool) -> str:
    # Python's own lower case of the dotted capital, which many vocabularies were made with, is i and a second dot.
    return (text.translate(_TURKIC_LOWER_CASE) if turkic else text).casefold().replace("i\u0307", "i")
