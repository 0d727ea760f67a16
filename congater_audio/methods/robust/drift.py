"""Taking out the shift that trained block gates give to every embedding.

They are trained at ω = 1, where only the open directions count, so they move the mean freely in the others. Below
ω = 1 some of those are open too, and a shift of several deviations reaches the head.
"""

import torch

from ...gates.recentring import OMEGAS, RecentringGate
from ...hooks.places import Place
from ...runtime.clips import Clips
from ...runtime.hardware import random_state_kept
from ...runtime.runner import Runner, training_mode
from ...wrapper.controls import controller_of
from ..linear.method import Projections

_CLIPS = 64  # each clip is compared with itself, so few are enough


@torch.no_grad()
def add_recentring(runner: Runner, clips: Clips, solved: Projections, place: Place) -> None:
    """In front of all projections, so that each of them reads embeddings like those that it was fitted on."""
    controller = controller_of(runner.model)
    for domain, projection in solved.gates.items():
        controller.remove_gates(domain, projection.kind)
    try:
        with random_state_kept(), training_mode(runner.model, False):
            for domain in solved.gates:
                controller.add_gate(domain, _measured(runner, clips, domain), place)
    finally:
        for domain, projection in solved.gates.items():
            controller.add_gate(domain, projection, place)


def _measured(runner: Runner, clips: Clips, domain: str) -> RecentringGate:
    shifts = []
    for batch in runner.hardware.spread_batches(clips.loader, _CLIPS, clips.transform):
        plain = runner(batch, {}).embedding
        shifts.append(torch.stack([runner(batch, {domain: omega}).embedding - plain for omega in OMEGAS]).cpu())
        if sum(shift.shape[1] for shift in shifts) >= 2 * _CLIPS:  # a stream has no length to spread the batches over
            break
    drifts = torch.cat([shift for share in runner.hardware.from_all(shifts) for shift in share], 1).mean(1)
    gate = RecentringGate(drifts.shape[1])
    gate.load_state_dict({"drifts": drifts})
    return gate
