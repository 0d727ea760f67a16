"""Error rates in languages other than English, and as the judge of a gate on frames."""

import jiwer
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import congater_audio as ca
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


class Recogniser(nn.Module):
    """It reads its symbols from three channels. A voice in the others only makes it less sure."""

    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Identity(), nn.Linear(24, 3, bias=False)
        self.head.weight.data = 10 * torch.eye(3, 24)
        self.readout = Transcription(outputs=3, alphabet=Alphabet(("", "a", "b"), 0))

    def forward(self, frames):
        frames = self.block(frames)
        return self.head(frames) / (1 + frames[..., 3:].norm(dim=-1, keepdim=True))


def test_a_gate_that_makes_a_recogniser_surer_of_its_few_errors_still_closes():
    torch.manual_seed(0)
    symbols, speaker = torch.randint(1, 3, (96, 4)) * torch.tensor([1, 0, 1, 0]), torch.arange(96) % 8
    voices = 0.4 * torch.randn(8, 1, 21)  # so faint that, without them, the recogniser is too sure of its errors
    frames = torch.cat([torch.eye(3)[symbols], (voices - voices.mean(0))[speaker].expand(-1, 4, -1)], 2)
    said = torch.where(torch.arange(96)[:, None] % 3 == 0, 3 - symbols[:, ::2], symbols[:, ::2]) + ord("a") - 1
    batch = {"frames": frames + 0.02 * torch.randn_like(frames), "speaker": speaker, "label": said}
    model = ca.wrap_transformer(Recogniser(), ["speaker"], blocks=["block"], dim=24)
    ca.fit(model, [batch], on_frames=True, progress=False)
    task, plain = model.readout.for_targets("label", said, None), model.cpu()(batch["frames"])
    model.set_omega(speaker=1)
    turned = model(batch["frames"])
    assert model.block.congater.gate("speaker", "projection").open_channels == 4
    assert task.score(turned, said) == task.score(plain, said) and task.loss(turned, said) > task.loss(plain, said)
