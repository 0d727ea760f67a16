"""Train gates with GRLHead in Lightning, and reload them from its checkpoint. Needs `pip install lightning`."""

import tempfile
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from congater_audio import GRLHead, embed, gate_parameters, use_omega, wrap_transformer


class GatedClassifier(lightning.LightningModule):
    """An encoder with gates, a task head, and an adversary that reads the device."""

    def __init__(self, devices: int, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        # Wrapped here, so that the gates exist by the time a checkpoint's weights are loaded.
        self.encoder = wrap_transformer(nn.TransformerEncoder(layer, 2), domains=["device"], init_bias=0.0)
        self.head = nn.Linear(16, 3)
        self.adversary = GRLHead(16, devices)

    def forward(self, frames: Tensor, omega: float) -> tuple[Tensor, Tensor]:
        """Return the logits and the embedding at this ω."""
        with use_omega(self.encoder, device=omega):  # ω is no weight, so a checkpoint does not hold it
            _, embedding = embed(self.encoder, frames)
        return self.head(embedding), embedding

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """Return the loss of the task and of the adversary on one batch."""
        frames, labels, devices = batch
        gated_logits, embedding = self(frames, 1.0)
        plain_logits, _ = self(frames, 0.0)
        # The head serves both ends of the dial, so it learns from both.
        task_loss = F.cross_entropy(gated_logits, labels) + F.cross_entropy(plain_logits, labels)
        return task_loss + self.adversary.loss(embedding, devices)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Train the gates, the head and the adversary, and leave the encoder as it is."""
        weights = [*gate_parameters(self.encoder), *self.head.parameters(), *self.adversary.parameters()]
        return torch.optim.AdamW(weights, self.lr)


def main() -> None:
    """Train the module, and check that its checkpoint gives the same logits."""
    torch.manual_seed(0)
    # Synthetic spectra, in which the label and the device each raise one band.
    labels = torch.randint(3, (512,))
    devices = torch.randint(2, (512,))
    bands = F.one_hot(labels, 16) + F.one_hot(8 + devices, 16)
    frames = 2 * bands[:, None] + torch.randn(512, 6, 16)

    module = GatedClassifier(devices=2)
    trainer = lightning.Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader(TensorDataset(frames, labels, devices), 64, shuffle=True))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "gates.ckpt")
        trainer.save_checkpoint(checkpoint)
        reloaded = GatedClassifier.load_from_checkpoint(checkpoint, map_location="cpu", weights_only=True)

    logits, _ = reloaded.eval()(frames, 1.0)
    trained_logits, _ = module.eval()(frames, 1.0)
    print(f"accuracy at omega 1: {(logits.argmax(1) == labels).float().mean():.3f}")
    print("reloaded logits are the same:", torch.equal(logits, trained_logits))


if __name__ == "__main__":
    main()
