"""Train gates in a plain PyTorch loop, with GRLHead and the ω methods. Needs only the base install."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from congater_audio import GRLHead, embed, wrap_transformer


class Classifier(nn.Module):
    """Stands for your own model."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, 3)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.encoder(frames).mean(1))


def synthetic_batch(clips: int = 64) -> tuple[Tensor, Tensor, Tensor]:
    """Spectra in which the label and the device each raise one band."""
    labels, devices = torch.randint(3, (clips,)), torch.randint(2, (clips,))
    bands = F.one_hot(labels, 16) + F.one_hot(8 + devices, 16)
    return 2 * bands[:, None] + torch.randn(clips, 6, 16), labels, devices


def main() -> None:
    torch.manual_seed(0)
    model: Any = Classifier()  # Any, since type checkers cannot see the methods that wrapping adds
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(40):
        frames, labels, _ = synthetic_batch()
        optimizer.zero_grad()
        F.cross_entropy(model(frames), labels).backward()
        optimizer.step()

    # Freeze first, so that only the gates learn. A bias near 0 lets them move sooner than the paper's 5.
    model = wrap_transformer(model.requires_grad_(False), domains=["device"], init_bias=0.0)
    adversary = GRLHead(16, num_classes=2)
    optimizer = torch.optim.AdamW([*model.gate_parameters("device"), *adversary.parameters()], 1e-2)
    for _ in range(200):
        frames, labels, devices = synthetic_batch()
        optimizer.zero_grad()
        with model.use_omega(device=1.0):
            logits, embedding = embed(model, frames)
            # One backward pass improves the adversary and, reversed, trains the gates to defeat it.
            (F.cross_entropy(logits, labels) + adversary.loss(embedding, devices)).backward()
        optimizer.step()

    model.eval()
    frames, labels, devices = synthetic_batch(1000)
    for omega in (0.0, 1.0):
        model.set_omega(device=omega)
        logits, embedding = embed(model, frames)
        gap = (embedding[devices == 0].mean(0) - embedding[devices == 1].mean(0)).norm() / embedding.std(0).norm()
        accuracy = (logits.argmax(1) == labels).float().mean()
        print(f"omega {omega}: accuracy {accuracy:.3f}, gap between the devices' mean embeddings {gap:.3f}")


if __name__ == "__main__":
    main()
