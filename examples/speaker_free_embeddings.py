"""Take the speaker out of an encoder's embeddings, with no head and no task labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from congater_audio import fit, sweep, wrap_transformer


def synthetic_loader(clips: int, *, with_words: bool) -> DataLoader[Any]:
    """Make utterances of 4 to 8 frames, in which the word and the speaker each raise one band."""
    words = torch.randint(6, (clips,))
    speakers = torch.randint(3, (clips,))
    bands = 3 * F.one_hot(words, 16) + F.one_hot(8 + speakers, 16)
    padding = torch.arange(8) >= torch.randint(4, 9, (clips, 1))
    columns: dict[str, Any] = {
        "src": bands[:, None] + torch.randn(clips, 8, 16),  # the inputs go by the encoder's own argument names
        "src_key_padding_mask": padding,
        "speaker": speakers,
    }
    if with_words:
        columns["word"] = words
    return DataLoader(StackDataset(**columns), 64, shuffle=True)


def main() -> None:
    """Fit a speaker dial on an encoder, and print its sweep."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # stands for your pretrained encoder
    wrap_transformer(encoder, domains=["speaker"])

    # With no head, the gates keep what different speakers' clips have in common.
    fit(encoder, synthetic_loader(1024, with_words=False))

    # The words serve only as a check: a new probe shows how much of them is left.
    train = synthetic_loader(256, with_words=True)
    test = synthetic_loader(512, with_words=True)
    sweep(encoder, test, train, omegas=[0, 1], target="word").show()


if __name__ == "__main__":
    main()
