"""Gate a tagger: each clip has any number of tags, scored by mean average precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, StackDataset
from transformers import ASTConfig, ASTForAudioClassification

from congater_audio import fit, fit_task, sweep, wrap_transformer

TAGS = ["dog", "rain", "siren"]
DEVICES = ["phone", "camera"]


def synthetic_loader(clips: int, colour: float = 3.0) -> DataLoader[Any]:
    """Make spectrograms in which each tag and the device raise a band of their own."""
    tags = (torch.rand(clips, len(TAGS)) < 0.4).float()
    devices = torch.randint(len(DEVICES), (clips,))
    bands = F.pad(tags, (0, 16 - len(TAGS))) + colour * F.one_hot(8 + devices, 16)
    columns: dict[str, Any] = {
        "input_values": bands[:, None] + 0.5 * torch.randn(clips, 16, 16),
        "labels": tags,  # one 0 or 1 for each tag; -1 where it is unknown
        "device": devices,
    }
    return DataLoader(StackDataset(**columns), 64, shuffle=True)


def main() -> None:
    """Fit a device dial on the tagger, and print its sweep."""
    torch.manual_seed(0)
    train = synthetic_loader(512)
    test = synthetic_loader(256)

    # This small model stands for your own tagger, which has learnt from studio recordings.
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = ASTConfig.from_dict(sizes | {"num_mel_bins": 16, "max_length": 16, "id2label": dict(enumerate(TAGS))})
    model = ASTForAudioClassification(config)
    fit_task(model, synthetic_loader(512, colour=0), multi_label=True, epochs=8, lr=1e-2)

    wrap_transformer(model, domains=["device"])
    fit(model, train, multi_label=True)
    names = {"labels": TAGS, "device": DEVICES}
    result = sweep(model, test, train, omegas=[0, 1], multi_label=True, per_class=True, names=names)
    result.show()


if __name__ == "__main__":
    main()
