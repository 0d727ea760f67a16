"""Several projection gates in a row."""

from collections.abc import Mapping

import torch

from ..gates.projection import ProjectionGate

_SHARED_FROM, _ROUNDING = 0.5, 1e-3


def chain(by_domain: Mapping[str, ProjectionGate]) -> dict[str, ProjectionGate]:
    """Make gates that act one after another close, together, what each closes alone, and give them in order.

    Each gate leaves the other domains' directions open. Rebuilt by least squares, these would reach a later gate's open
    directions faintly, and pass it. So what a gate does not share with later ones is written where they read nothing.
    """
    # The first gate's reading of the content is what passes all, and the narrowest gate's is the cleanest.
    ordered = dict(sorted(by_domain.items(), key=lambda item: (item[1].open_channels, item[0])))
    gates = list(ordered.values())
    for position in reversed(range(len(gates) - 1)):
        gate, count = gates[position], gates[position].open_channels
        read, write = gate.read.cpu().double(), gate.write.cpu().double()
        later = write  # the columns of the later gates' product, in this gate's whitened coordinates
        for other in gates[position + 1 :]:
            reading = other.read.cpu().double()[: other.open_channels] @ later
            later = other.write.cpu().double()[:, : other.open_channels] @ reading
        _, sizes, rows = torch.linalg.svd(reading, full_matrices=False)
        rows = rows[sizes > _ROUNDING]
        shares, axes = torch.linalg.eigh(rows[:, :count].T @ rows[:, :count])
        own = axes[:, shares < _SHARED_FROM]
        passing = rows.T @ rows[:, :count] @ own / (1 - shares[shares < _SHARED_FROM])
        change = torch.eye(len(write), dtype=write.dtype)
        change[count:, :count] = -passing[count:] @ own.T
        gate.load_state_dict(gate.state_dict() | {"write": write @ change, "read": torch.linalg.solve(change, read)})
    return ordered
