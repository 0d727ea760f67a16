"""The baseline for speed: the method as published, on hear21passt's model."""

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

# The paper's settings.
OPEN_BIAS = 5
BACKBONE_RATE = 1e-5
GATE_RATE = 1e-4
WEIGHT_DECAY = 1e-3


def authors_passt(classes: int, patchout_rows: int) -> PaSST:
    """hear21passt's model with random weights, without the messages that it prints."""
    warnings.filterwarnings("ignore", "Input image size")  # it is built for ten seconds, and says so on every call
    model = PaSST(
        img_size=(128, 998), stride=10, in_chans=1, num_classes=classes, distilled=True, s_patchout_f=patchout_rows
    )
    with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():  # its first call prints every shape
        model.eval()(torch.zeros(1, 1, 128, 100))
    return model


class LiterallyGated(nn.Module):
    """A block and every domain's gate, computed in every pass by the paper's formula."""

    def __init__(self, block: nn.Module, omega: dict[str, float]) -> None:
        super().__init__()
        self.block = block
        self.omega = omega
        self.gates = nn.ModuleDict()
        for domain in omega:
            gate = nn.Linear(WIDTH, WIDTH)
            nn.init.zeros_(gate.weight)
            nn.init.constant_(gate.bias, OPEN_BIAS)
            self.gates[domain] = gate

    def forward(self, x: Tensor) -> Tensor:
        states = self.block(x)
        gated = states
        for domain, gate in self.gates.items():
            closed = math.log2(1 + self.omega[domain]) / (1 + torch.exp(gate(states)))
            gated = gated * (1 - closed)
        return gated


class Published(nn.Module):
    """PaSST with the paper's gates and adversaries. `values` is each domain's count of values."""

    def __init__(self, classes: int, values: dict[str, int], patchout_rows: int = 0) -> None:
        super().__init__()
        self.passt = authors_passt(classes, patchout_rows)
        self.omega = dict.fromkeys(values, 0.0)
        self.optimizers: dict[str | None, torch.optim.Optimizer] = {
            None: torch.optim.AdamW(self.passt.parameters(), BACKBONE_RATE, weight_decay=WEIGHT_DECAY)
        }
        blocks = [LiterallyGated(block, self.omega) for block in self.passt.blocks]
        self.passt.blocks = nn.Sequential(*blocks)
        self.adversaries = nn.ModuleDict({domain: GRLHead(WIDTH, count) for domain, count in values.items()})
        for domain in values:
            gates = [block.gates[domain] for block in blocks]
            learning = nn.ModuleList([*gates, self.passt.head, self.adversaries[domain]])
            self.optimizers[domain] = torch.optim.AdamW(learning.parameters(), GATE_RATE, weight_decay=WEIGHT_DECAY)

    def forward(self, mel: Tensor) -> Tensor:
        logits, _ = self.passt(mel)
        return logits

    def three_steps(self, batch: dict[str, Tensor]) -> None:
        """A task step with every ω at 0, and then a step for each domain with only its own ω at 1."""
        mel = batch["mel"]
        self.train()
        for domain, optimizer in self.optimizers.items():
            self.requires_grad_(False)
            for weight in optimizer.param_groups[0]["params"]:
                weight.requires_grad = True
            self.omega.update({name: float(name == domain) for name in self.omega})
            with torch.autocast(mel.device.type, torch.bfloat16, enabled=mel.is_cuda):
                logits, embedding = self.passt(mel)
                loss = F.cross_entropy(logits, batch["label"])
                if domain is not None:
                    adversaries = self.adversaries[domain]
                    assert isinstance(adversaries, GRLHead)
                    loss = loss + adversaries.loss(embedding, batch[domain])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
