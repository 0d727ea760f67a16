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
    def __init__(self, devices: int, lr: float = 1e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
        # Wrapped here, so that the gates exist by the time a checkpoint's weights are loaded.
        self.encoder = wrap_transformer(nn.TransformerEncoder(layer, 2), domains=["device"], init_bias=0.0)
        self.head, self.adversary = nn.Linear(16, 3), GRLHead(16, devices)

    def forward(self, frames: Tensor, omega: float) -> tuple[Tensor, Tensor]:
        with use_omega(self.encoder, device=omega):  # ω is no weight, so a checkpoint does not hold it
            _, embedding = embed(self.encoder, frames)
        return self.head(embedding), embedding

    def training_step(self, batch: list[Tensor]) -> Tensor:
        frames, labels, devices = batch
        logits, embedding = self(frames, 1.0)
        # The head serves both ends of the dial, so it learns from both.
        task = F.cross_entropy(logits, labels) + F.cross_entropy(self(frames, 0.0)[0], labels)
        return task + self.adversary.loss(embedding, devices)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [*gate_parameters(self.encoder), *self.head.parameters(), *self.adversary.parameters()]
        return torch.optim.AdamW(weights, self.lr)


def main() -> None:
    torch.manual_seed(0)
    # Synthetic spectra, in which the label and the device each raise one band.
    labels, devices = torch.randint(3, (512,)), torch.randint(2, (512,))
    frames = 2 * (F.one_hot(labels, 16) + F.one_hot(8 + devices, 16))[:, None] + torch.randn(512, 6, 16)

    module = GatedClassifier(devices=2)
    trainer = lightning.Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader(TensorDataset(frames, labels, devices), 64, shuffle=True))
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_checkpoint(Path(folder, "gates.ckpt"))
        reloaded = GatedClassifier.load_from_checkpoint(
            Path(folder, "gates.ckpt"), map_location="cpu", weights_only=True
        )

    logits, _ = reloaded.eval()(frames, 1.0)
    print(f"accuracy at omega 1: {(logits.argmax(1) == labels).float().mean():.3f}")
    print("reloaded logits are the same:", torch.equal(logits, module.eval()(frames, 1.0)[0]))


if __name__ == "__main__":
    main()
