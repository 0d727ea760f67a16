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
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(16, 3)

    def forward(self, frames: Tensor) -> Tensor:
        """Map frames `[batch, time, 16]` to logits."""
        return self.head(self.encoder(frames).mean(1))


def synthetic_batch(clips: int = 64) -> tuple[Tensor, Tensor, Tensor]:
    """Make spectra in which the label and the device each raise one band. Return them with both."""
    labels = torch.randint(3, (clips,))
    devices = torch.randint(2, (clips,))
    bands = F.one_hot(labels, 16) + F.one_hot(8 + devices, 16)
    return 2 * bands[:, None] + torch.randn(clips, 6, 16), labels, devices


def train_task(model: nn.Module) -> None:
    """Teach the model its labels, before it has any gates."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(40):
        frames, labels, _ = synthetic_batch()
        optimizer.zero_grad()
        F.cross_entropy(model(frames), labels).backward()
        optimizer.step()


def train_gates(model: Any) -> None:
    """Train the gates at ω = 1 to keep the labels and to defeat an adversary that reads the device."""
    adversary = GRLHead(16, num_classes=2)
    optimizer = torch.optim.AdamW([*model.gate_parameters("device"), *adversary.parameters()], 1e-2)
    for _ in range(200):
        frames, labels, devices = synthetic_batch()
        optimizer.zero_grad()
        with model.use_omega(device=1.0):
            logits, embedding = embed(model, frames)
            loss = F.cross_entropy(logits, labels) + adversary.loss(embedding, devices)
            # One backward pass improves the adversary and, reversed, trains the gates to defeat it.
            loss.backward()
        optimizer.step()


def report(model: Any) -> None:
    """Print the accuracy at both ends of the dial, and how far apart the two devices lie."""
    frames, labels, devices = synthetic_batch(1000)
    for omega in (0.0, 1.0):
        model.set_omega(device=omega)
        logits, embedding = embed(model, frames)
        accuracy = (logits.argmax(1) == labels).float().mean()
        difference = embedding[devices == 0].mean(0) - embedding[devices == 1].mean(0)
        gap = difference.norm() / embedding.std(0).norm()
        print(f"omega {omega}: accuracy {accuracy:.3f}, gap between the devices' mean embeddings {gap:.3f}")


def main() -> None:
    """Train a model, give it gates, train those, and show what they do."""
    torch.manual_seed(0)
    model = Classifier()
    train_task(model)

    # Freeze first, so that only the gates learn. A bias near 0 lets them move sooner than the paper's 5.
    model.requires_grad_(False)
    wrap_transformer(model, domains=["device"], init_bias=0.0)
    train_gates(model)
    report(model.eval())


if __name__ == "__main__":
    main()
