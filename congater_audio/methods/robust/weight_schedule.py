"""Easing off removal while it costs the task."""

import torch
from torch import Tensor, nn

from ...runtime.hardware import Hardware

_REFERENCE_CLIPS = 512
_RECENT_CLIPS = 1000
_RELATIVE_SLACK, _ABSOLUTE_SLACK = 1.1, 0.03
_RATE = 0.02
_LEAST = 0.1


class LossWeightSchedule(nn.Module):
    """A factor from 0.1 to 1 for the adversaries' weight, which falls while the gated model does worse than at ω = 0.

    Backbones differ widely in how hard they can be pushed, so no fixed weight suits them all. "Errors" are the share
    of wrong classes, or the loss for other tasks. Everything stays on the device.
    """

    totals: Tensor
    recent: Tensor
    factor: Tensor

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self.hardware, self.reference_clips = hardware, 0
        self.register_buffer("totals", torch.zeros(2))
        self.register_buffer("recent", torch.zeros(2))
        self.register_buffer("factor", torch.ones(()))

    def get_extra_state(self) -> int:
        return self.reference_clips

    def set_extra_state(self, state: int) -> None:
        self.reference_clips = state

    def needs_reference(self) -> bool:
        return self.reference_clips < _REFERENCE_CLIPS

    def add_reference(self, errors: Tensor, counted: Tensor) -> None:
        """Note the errors of a batch at ω = 0."""
        self.totals = self.totals + self._sums(errors, counted)
        self.reference_clips += len(counted) * self.hardware.processes

    def update(self, errors: Tensor, counted: Tensor) -> None:
        kept = max(0.5, 1 - len(counted) * self.hardware.processes / _RECENT_CLIPS)
        self.recent = kept * self.recent + self._sums(errors, counted)
        reference, recent = (sums[0] / sums[1].clamp(min=1) for sums in (self.totals, self.recent))
        allowed = reference + (_RELATIVE_SLACK - 1) * reference.abs() + _ABSOLUTE_SLACK
        spare = ((allowed - recent) / (allowed - reference)).clamp(-1, 1)
        self.factor = (self.factor * (_RATE * spare).exp()).clamp(_LEAST, 1)

    def _sums(self, errors: Tensor, counted: Tensor) -> Tensor:
        return self.hardware.total(torch.stack([(errors.detach() * counted).sum(), counted.sum()]).float())
