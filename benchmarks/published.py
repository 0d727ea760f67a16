"""The baseline: the method as published, on hear21passt's model."""

import contextlib
import io
import math
import warnings

import torch
import torch.nn.functional as F
from hear21passt.models.passt import PaSST
from torch import Tensor, nn

from congater_audio import GRLHead

WIDTH = 768


def authors_passt(classes: int, patchout: int = 0) -> nn.Module:
    warnings.filterwarnings("ignore", "Input image size")  # it is built for ten seconds, and says so on every call
    model = PaSST(
        img_size=(128, 998), stride=10, in_chans=1, num_classes=classes, distilled=True, s_patchout_f=patchout
    )
    with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():  # its first call prints every shape
        model.eval()(torch.zeros(1, 1, 128, 100))
    return model


class LiterallyGated(nn.Module):
    """A block and every domain's gate, computed in every pass by the paper's formula."""

    def __init__(self, block: nn.Module, omega: dict[str, float]) -> None:
        super().__init__()
        self.block, self.omega = block, omega
        self.gates = nn.ModuleDict({domain: nn.Linear(WIDTH, WIDTH) for domain in omega})
        for gate in self.gates.values():
            nn.init.zeros_(gate.weight)
            nn.init.constant_(gate.bias, 5)

    def forward(self, x: Tensor) -> Tensor:
        x = gated = self.block(x)
        for domain, gate in self.gates.items():
            gated = gated * (1 - math.log2(1 + self.omega[domain]) / (1 + torch.exp(gate(x))))
        return gated


class Published(nn.Module):
    def __init__(self, classes: int, values: dict[str, int], patchout: int = 0) -> None:
        super().__init__()
        self.passt = authors_passt(classes, patchout)
        self.backbone_weights = list(self.passt.parameters())
        self.omega = dict.fromkeys(values, 0.0)
        self.passt.blocks = nn.Sequential(*(LiterallyGated(block, self.omega) for block in self.passt.blocks))
        self.adversaries = nn.ModuleDict({domain: GRLHead(WIDTH, count) for domain, count in values.items()})
        self.optimizers: dict[str | None, torch.optim.Optimizer] = {}

    def forward(self, mel: Tensor) -> Tensor:
        return self.passt(mel)[0]

    def _learning(self, domain: str | None) -> list[nn.Parameter]:
        if domain is None:
            return self.backbone_weights
        gates = [weight for block in self.passt.blocks for weight in block.gates[domain].parameters()]
        return [*gates, *self.passt.head.parameters(), *self.adversaries[domain].parameters()]

    def three_steps(self, batch: dict[str, Tensor]) -> None:
        mel = batch["mel"]
        self.train()
        for domain in (None, *self.omega):
            learning = self._learning(domain)
            if domain not in self.optimizers:
                self.optimizers[domain] = torch.optim.AdamW(learning, 1e-4 if domain else 1e-5, weight_decay=1e-3)
            self.requires_grad_(False)
            for weight in learning:
                weight.requires_grad = True
            self.omega.update({name: float(name == domain) for name in self.omega})
            with torch.autocast(mel.device.type, torch.bfloat16, enabled=mel.is_cuda):
                logits, embedding = self.passt(mel)
                loss = F.cross_entropy(logits, batch["label"])
                if domain is not None:
                    loss = loss + self.adversaries[domain].loss(embedding, batch[domain])
            loss.backward()
            self.optimizers[domain].step()
            self.optimizers[domain].zero_grad()
