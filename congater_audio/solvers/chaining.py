"""Making projection gates that act in a row close, together, what each closes alone.

Each gate leaves the other domains' directions open. It writes them back by least squares, which spreads them faintly
into the directions that a later gate leaves open, so they would pass that gate. Chaining changes how a gate writes:
what it does not share with the later gates goes where they read nothing.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..gates.projection import ProjectionGate

# A later gate that is partly on passes more directions. What it has closed by then must be placed more exactly, so
# each of these settings refines the one before.
_OMEGAS = (1.0, 0.75, 0.5, 0.25)
_SHARED_FROM = 0.5  # the squared cosine from which a direction lies more inside the later gates' open ones than not
_ROUNDING = 1e-3  # in white coordinates, a singular value below this is float32's rounding


def chain(gates_by_domain: Mapping[str, ProjectionGate]) -> dict[str, ProjectionGate]:
    """Chain the gates in place, and give them in the order in which they must act.

    The narrowest acts first. The first gate's reading of the content is what passes them all, and the narrowest
    gate's reading is the cleanest.
    """
    domains = sorted(gates_by_domain, key=lambda domain: (gates_by_domain[domain].open_channels, domain))
    gates = [gates_by_domain[domain] for domain in domains]
    for position in reversed(range(len(gates) - 1)):
        _write_past(gates[position], gates[position + 1 :])
    return dict(zip(domains, gates, strict=True))


def _write_past(gate: ProjectionGate, later_gates: Sequence[ProjectionGate]) -> None:
    """Make `gate` write the open directions that are its own so that the later gates pass none of them."""
    count = gate.open_channels
    read = _exact(gate.read)
    write = _exact(gate.write)

    # How much of each closed coordinate is written along with each open one.
    correction = write.new_zeros(len(write) - count, count)
    for omega in _OMEGAS:
        passed = _passed_directions(write, later_gates, omega)
        passed_of_open = passed[:, :count]
        passed_of_closed = passed[:, count:]
        shares, axes = torch.linalg.eigh(passed_of_open.T @ passed_of_open)
        is_own = shares < _SHARED_FROM
        own_axes = axes[:, is_own]
        cancelling = -passed_of_closed.T @ passed_of_open @ own_axes / (1 - shares[is_own])
        correction += (cancelling - correction @ own_axes) @ own_axes.T

    # The closed coordinates are read less that correction, so that with all directions open nothing changes.
    write[:, :count] += write[:, count:] @ correction
    read[count:] -= correction @ read[:count]
    gate.load_state_dict({"read": read, "write": write}, strict=False)


def _passed_directions(write: Tensor, later_gates: Sequence[ProjectionGate], omega: float) -> Tensor:
    """Orthonormal rows that span what all later gates pass at `omega`, in the coordinates that `write` writes."""
    written = write
    for gate in later_gates:
        count = int((gate.closes_at > omega).sum())
        coordinates = _exact(gate.read[:count]) @ written
        written = _exact(gate.write[:, :count]) @ coordinates
    _, sizes, rows = torch.linalg.svd(coordinates, full_matrices=False)
    return rows[sizes > _ROUNDING]


def _exact(matrix: Tensor) -> Tensor:
    """A copy in float64, which Apple's GPU does not have."""
    return matrix.cpu().to(torch.float64, copy=True)
