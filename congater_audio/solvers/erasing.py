"""From embeddings and their columns to a projection gate for each domain."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..gates.projection import NEVER_CLOSES, ProjectionGate
from ..labels import UNKNOWN
from .neighbours import Neighbours
from .nuisance import Directions, Problem, content_points, directions
from .validation import FEWEST_OPEN, Trial, accuracies, curves, hold_out_values, open_count

_MEANS_CLOSED_AT = 0.25  # closing the known values' means removes about this share of new values

_USUAL_SAMPLE = 4096  # about ten clips for each dimension of a small model's embedding
_CLIPS_A_VALUE = 16
_LARGEST_SAMPLE = 16_384  # the search for neighbours takes the square of the clips
_CLIPS_OF_A_RARE_VALUE = 80  # from so many on, a value's mean has its full weight


@dataclass(frozen=True)
class Erasure:
    """One domain's gate, with the trials that show what it does to new values.

    Attributes:
        gate: The projection, whose directions are in the order in which they stay open.
        trials: The fits without some of the domain's values. There may be none.
        rank: How many of the leading directions the clips span.
        value_count: How many values the domain has.
    """

    gate: ProjectionGate
    trials: list[Trial]
    rank: int
    value_count: int

    @property
    def width(self) -> int:
        """The embedding's number of dimensions."""
        return len(self.gate.mean)

    def leave_open(self, count: int) -> None:
        """Set the ω at which each direction closes, so that `count` of them stay open at ω = 1.

        The last ones close early: those outside the clips' span, and those that tell the values' means apart. From
        there on, the open ones shrink by a steady factor, since leakage falls about with the logarithm of their number.
        """
        count = min(count, self.width)
        rank = max(self.rank, count)
        first_early = max(rank - (self.value_count - 1), (rank + count) / 2)
        positions = torch.arange(self.width, dtype=torch.float64, device="cpu")

        early = _MEANS_CLOSED_AT * (self.width - positions) / max(self.width - first_early, 1)
        progress = (positions / count).log() / max(math.log(first_early / count), 1e-9)
        late = 1 - (1 - _MEANS_CLOSED_AT) * progress
        closes_at = torch.where(positions < first_early, late, early)
        closes_at[:count] = NEVER_CLOSES
        self.gate.closes_at.copy_(closes_at.float())

    def count_in_words(self, domain: str) -> str:
        """Say in a sentence how many directions stay open."""
        return f"The dial for {domain} leaves {self.gate.open_channels} of {self.width} directions open at ω = 1."

    def leakage_in_words(self) -> str:
        """Say in a sentence what ω = 1 does to the leakage of values that were held out."""
        if not self.trials:
            return "What that gains or loses could not be measured, since no value could be held out."
        count = min(self.gate.open_channels, self.rank)
        leakage = curves(self.trials).leakage
        codes = torch.cat([trial.held_out.codes for trial in self.trials])
        return (
            f"On {len(codes)} clips of {len(codes.unique())} values that were held out in turn, a linear probe's R² "
            f"for telling two of them apart goes from {leakage[-1]:.2f} to {leakage[count - 1]:.2f}, "
            "where 1 is always and 0 is never."
        )

    def accuracy_in_words(self) -> str | None:
        """Say what ω = 1 does to a new classifier on those values, if there are any and the label has classes.

        This is no held-out figure where the embeddings hold scores that were fitted on the same clips.
        """
        accuracy = accuracies(self.trials, self.gate.open_channels)
        if accuracy is None:
            return None
        return f"A new linear classifier's accuracy on them goes from {accuracy.before:.1%} to {accuracy.after:.1%}."


def erase(problem: Problem, open_channels: int | None = None) -> Erasure:
    """Fit the gate that removes a problem's domain. Several gates that act in a row must then be chained.

    Args:
        problem: The clips, on the CPU. The work is done there, in float64.
        open_channels: How many directions stay open at ω = 1. By default, held-out values decide.
    """
    with torch.device("cpu"):
        spanned, basis = _in_span(problem)
        points = content_points(spanned)
        ranking = directions(spanned, points)
        trials = hold_out_values(spanned, points)
        gate = _projection_gate(ranking, basis, problem.x)
        erasure = Erasure(gate, trials, len(ranking.ratios), len(problem.values))
        erasure.leave_open(open_channels or open_count(spanned, ranking.ratios, trials))
    return erasure


def neighbours_of(problem: Problem) -> Neighbours:
    """Find each clip's neighbours among the domain's other values, as `erase` does."""
    with torch.device("cpu"):
        spanned, _ = _in_span(problem)
        return spanned.neighbours(content_points(spanned))


def problems_of(
    embeddings: Tensor,
    domains: Mapping[str, Tensor],
    label: Tensor | None,
    keep: Sequence[Tensor],
    groups: Tensor | None,
    conditional: Collection[str],
) -> dict[str, Problem]:
    """State each domain's problem, in which the other domains are to be kept."""
    x = embeddings.double()
    problems = {}
    for name, codes in domains.items():
        problems[name] = Problem(
            x,
            codes,
            groups=torch.full_like(codes, UNKNOWN) if groups is None else groups,
            label=label,
            keep=keep,
            other_domains=[domains[other] for other in domains if other != name],
            conditional=name in conditional,
        )
    return problems


def sample_size(value_count: int) -> int:
    """How many clips are enough to fit on, if the largest column has so many different values."""
    return min(max(_USUAL_SAMPLE, _CLIPS_A_VALUE * value_count), _LARGEST_SAMPLE)


def sample_rows(columns: Sequence[Tensor]) -> Tensor:
    """Draw enough clips to fit on, and give their rows in order. The draw is the same in every call.

    Args:
        columns: Codes `[clips]`. Each value of each column gets its first clips before the rest is drawn at random,
            so that no rare value is missed.
    """
    order = torch.randperm(len(columns[0]), generator=torch.Generator().manual_seed(0), device="cpu")
    earlier_clips = torch.stack([_earlier_clips_of_its_value(codes[order]) for codes in columns])
    turns = earlier_clips.amin(0).clamp(max=_CLIPS_OF_A_RARE_VALUE)
    size = sample_size(max(int(codes.max()) + 1 for codes in columns))
    drawn = order[turns.argsort(stable=True)[:size]]
    return drawn.sort().values


def check_open_channels(count: object) -> None:
    """Refuse a count of open directions that is neither None nor a whole number from 2."""
    if count is None:
        return
    if not isinstance(count, numbers.Integral) or int(count) < FEWEST_OPEN:
        raise InputError(f"open_channels must be a whole number from {FEWEST_OPEN}; got {count!r}.")


def _earlier_clips_of_its_value(codes: Tensor) -> Tensor:
    sorted_codes, order = codes.sort(stable=True)
    first_of_value = torch.searchsorted(sorted_codes, sorted_codes)
    positions = torch.arange(len(codes), device=codes.device)
    return (positions - first_of_value)[order.argsort()]


def _in_span(problem: Problem) -> tuple[Problem, Tensor | None]:
    """With fewer clips than dimensions, restate a problem in the clips' span, where its matrices are smaller.

    Returns:
        The problem, and an orthonormal basis of the whole space whose leading columns span the clips. The basis is
        None if the problem is unchanged.
    """
    clip_count, width = problem.x.shape
    if clip_count >= width or problem.frame_scatter is not None:
        return problem, None
    mean = problem.x.mean(0)
    basis, triangle = torch.linalg.qr((problem.x - mean).T, mode="complete")
    span = basis[:, :clip_count]
    copies = None if problem.copies is None else (problem.copies - mean) @ span
    head = None if problem.head is None else span.T @ problem.head
    return replace(problem, x=triangle[:clip_count].T, copies=copies, head=head), basis


def _projection_gate(ranking: Directions, basis: Tensor | None, x: Tensor) -> ProjectionGate:
    """The gate with these directions. If they lie in the span of the clips `x`, all others follow behind them."""
    mean, read, write, _ = ranking
    if basis is not None:
        span = basis[:, : len(mean)]
        rest = basis[:, len(mean) :]
        deviation = x.var(0).mean().sqrt() + 1e-30  # gives the other coordinates about the size of white ones
        mean = x.mean(0) + span @ mean
        read = torch.cat([read @ span.T, rest.T / deviation])
        write = torch.cat([span @ write, rest * deviation], dim=1)
    gate = ProjectionGate(len(mean))
    gate.load_state_dict({"mean": mean, "read": read, "write": write}, strict=False)
    return gate
