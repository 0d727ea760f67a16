"""Error rates in languages other than English."""

import jiwer
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from congater_audio.alphabet import Alphabet
from congater_audio.tasks.transcripts import Transcription

DOTLESS, DOTTED, NUKTA, ZA = "\u0131", "\u0130", "\u093c", "\u095b"


def scored(said, written, metric=None):
    """The task and its score and loss, for a model that knows just the letters of `written` and writes it."""
    alphabet = Alphabet(("", *sorted({" ", *written})), 0)
    symbols = [position for letter in written for position in (alphabet.symbols.index(letter), 0)]
    logits = 20 * torch.eye(len(alphabet.symbols))[symbols][None]
    targets = pad_sequence([torch.tensor([*map(ord, said)])], batch_first=True)
    task = Transcription.of("label", alphabet, metric, targets)
    return task.metric_name, task.score(logits, targets), task.loss(logits, targets).item()


@pytest.mark.parametrize(
    ("said", "written"),
    [
        (f"{DOTTED}yi Irmak, I\u015eIK.", f"iyi {DOTLESS}rmak {DOTLESS}\u015f{DOTLESS}k"),
        (f"iyi {DOTLESS}rmak", f"{DOTTED}Y{DOTTED} IRMAK"),
        ("I think", "i think"),
        (f"\u091c{NUKTA}\u0930", f"{ZA}\u0930"),
        (f"{ZA}\u0930", f"\u091c{NUKTA}\u0930"),
        ("Cafe\u0301", "CAF\u00c9"),
        ("Masse Ma\u00dfe", "masse ma\u00dfe"),
        ("\u4f60\u597d\uff0c\u4e16\u754c\u3002", "\u4f60\u597d \u4e16\u754c"),
    ],
    ids=ascii,
)
def test_a_perfect_transcript_has_no_error_and_no_loss(said, written):
    assert scored(said, written)[1:] == (0, pytest.approx(0, abs=1e-3))


def test_a_dotted_i_for_a_dotless_one_is_an_error():
    assert scored(f"s{DOTLESS}k ye", "sik ye")[:2] == ("word_error_rate", 0.5)


@pytest.mark.parametrize("text", ["\u4f60\u597d\u4e16\u754c", "\u0e01\u0e02\u0e04\u0e07"], ids=ascii)
def test_scripts_without_spaces_are_scored_by_characters(text):
    assert scored(text, text[:3])[:2] == ("character_error_rate", 0.25)


def test_the_character_error_rate_is_jiwers():
    assert scored("a cab", "ac bb a", "character_error_rate")[1] == pytest.approx(jiwer.cer("a cab", "ac bb a"))
