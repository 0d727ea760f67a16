"""A CTC model's symbols: from its logits to text, and from text to its targets."""

import itertools
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from .errors import InputError

# Turkic spelling has two letters i, each with its own capital. Elsewhere I and i are one letter.
_SMALL_DOTLESS_I = "\u0131"
_CAPITAL_DOTTED_I = "\u0130"
_TURKIC_LOWER_CASE = {"I": _SMALL_DOTLESS_I, _CAPITAL_DOTTED_I: "i"}
_CURLY_APOSTROPHE = "\u2019"


@dataclass(frozen=True)
class Alphabet:
    """The text of each of a speech recogniser's logits.

    Attributes:
        symbols: One text for each logit. It is a space for the boundary between words, and empty for special tokens.
        blank: The position of CTC's blank among the logits.
    """

    symbols: tuple[str, ...]
    blank: int

    def __post_init__(self) -> None:
        are_texts = all(isinstance(symbol, str) for symbol in self.symbols)
        if not are_texts or self.blank not in range(len(self.symbols)):
            raise InputError("An alphabet needs a text for each logit, and the blank's position among them.")

    def decode(self, logits: Tensor) -> str:
        """Read logits `[frames, symbols]` as text: take each frame's best symbol, and merge repeats."""
        best_positions = logits.argmax(-1).tolist()
        text = "".join(self.symbols[position] for position, _ in itertools.groupby(best_positions))
        return _single_spaced(text)

    def comparable(self, *texts: str) -> list[str]:
        """Prepare texts of one utterance for scoring against each other.

        They lose their case and any punctuation that the model cannot write, and they get one Unicode form. If any of
        them has a letter that only Turkic spelling has, all follow the Turkic rules of case.
        """
        plain_texts = [self._without_unknown_punctuation(text) for text in texts]
        turkic = _is_turkic("".join(plain_texts))
        return [unicodedata.normalize("NFC", _without_case(text, turkic)) for text in plain_texts]

    def encode(self, text: str) -> list[int]:
        """Spell `text` with the longest symbols that fit. Letters that the model cannot write are left out."""
        decomposed = unicodedata.normalize("NFKD", self._without_unknown_punctuation(text))
        return [self._positions[symbol] for symbol in self._symbol_pattern.findall(decomposed)]

    def _without_unknown_punctuation(self, text: str) -> str:
        text = unicodedata.normalize("NFKC", text).replace(_CURLY_APOSTROPHE, "'")
        punctuation = {character for character in text if unicodedata.category(character).startswith("P")}
        unknown = punctuation - self._positions.keys()
        return _single_spaced(text.translate(dict.fromkeys(map(ord, unknown), " ")))

    @cached_property
    def _positions(self) -> dict[str, int]:
        """The position of each symbol, and of its other case where that is no symbol itself."""
        exact = {}
        for position, symbol in enumerate(self.symbols):
            if symbol:
                exact[symbol.replace(_CURLY_APOSTROPHE, "'")] = position
        other_case = {}
        for symbol, position in exact.items():
            for variant in (symbol.upper(), symbol.lower()):
                if len(variant) == len(symbol):  # the capital of ß is SS, which is two other letters
                    other_case[variant] = position
        if _is_turkic("".join(exact)):
            for capital, small in _TURKIC_LOWER_CASE.items():
                if small in exact:
                    other_case[capital] = exact[small]
                if capital in exact:
                    other_case[small] = exact[capital]
        spellings = other_case | exact
        return {unicodedata.normalize("NFKD", spelling): position for spelling, position in spellings.items()}

    @cached_property
    def _symbol_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._positions, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _is_turkic(text: str) -> bool:
    return _SMALL_DOTLESS_I in text or _CAPITAL_DOTTED_I in text


def _without_case(text: str, turkic: bool) -> str:
    if turkic:
        text = text.translate(str.maketrans(_TURKIC_LOWER_CASE))
    # Many vocabularies were made with Python's lower case of the dotted capital, which is i with a second dot.
    return text.casefold().replace("i\u0307", "i")
