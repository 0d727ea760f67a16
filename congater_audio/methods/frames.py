"""How many directions a gate on single frames leaves open.

The frames' time averages cannot tell what a recogniser needs. So the model itself runs with several counts, and the
smallest that keeps its error down is taken.
"""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.batches import Batch, TapedBatch
from ..runtime.clips import Clips
from ..runtime.collected import Omega
from ..runtime.runner import Runner, training_mode
from ..solvers.erasing import Erasure
from ..solvers.validation import FEWEST_OPEN
from ..wrapper.controller import PlacedGate
from ..wrapper.controls import controller_of
from .base import FittedPlace

_JUDGED_CLIPS = 32  # each count is compared on the same clips, and each clip has many frames
_TOLERANCE = 0.01  # the share of the worst rise in error that is accepted
_LEAST_OPEN_SHARE = 1 / 6  # an easy task would otherwise leave nothing for other readers of the frames
_COUNTS_TO_CHOOSE_FROM = 48  # bisection tries about six of them
_IGNORED_TOKEN = -100  # as in torch's cross-entropy


class Error(NamedTuple):
    """How badly the model does, by the measure that `name` gives in words."""

    name: str
    value: float


Judge = Callable[[Omega], Error]
"""Gives the model's error on one batch, at a setting of the dials."""


@torch.no_grad()
def open_what_frames_need(runner: Runner, clips: Clips, place: FittedPlace, domain: str, erasure: Erasure) -> str:
    """Leave open the fewest directions that keep the model's error down, and give a sentence on the outcome."""
    width = erasure.width
    fewest = max(round(_LEAST_OPEN_SHARE * width), FEWEST_OPEN)
    if runner.task.is_predicted:
        make_judge = _judge_by_task
    elif runner.call.needs_prompt and hasattr(runner.model, "generate"):
        make_judge = _judge_by_own_transcripts
    else:
        erasure.leave_open(fewest)
        return "No task judges the frames, so check what reads them at ω = 1."

    with _only_gate_of(runner, domain, erasure, place), training_mode(runner.model, False):
        judges = [make_judge(runner, batch) for batch in clips.replay(runner, _JUDGED_CLIPS)]

        @cache
        def error_with(count: int) -> float:
            erasure.leave_open(count)
            return _mean_error(runner, judges, {domain: 1.0}).value

        ungated = _mean_error(runner, judges, {})
        # Where even closing everything is nearly harmless, the tolerance is a share of 1.
        worst_rise = max(error_with(FEWEST_OPEN) - ungated.value, 1)
        allowed = ungated.value + _TOLERANCE * worst_rise
        count = _smallest_count(fewest, width, is_enough=lambda count: error_with(count) <= allowed)
        gated = error_with(count)

    erasure.leave_open(count)
    if count == width:
        return f"So it removes nothing: closing any raises the {ungated.name}. Set open_channels to close some anyway."
    return f"On a few training clips, the {ungated.name} goes from {ungated.value:.3f} to {gated:.3f}."


@contextmanager
def _only_gate_of(runner: Runner, domain: str, erasure: Erasure, place: FittedPlace) -> Iterator[None]:
    """Inside the block, the erasure's gate replaces all gates of the domain."""
    controller = controller_of(runner.model)
    earlier_gates = controller.placed()
    controller.set_gates([domain], [PlacedGate(controller.checked_place(place), domain, erasure.gate)])
    try:
        yield
    finally:
        controller.set_gates(controller.domains, earlier_gates)


def _smallest_count(fewest: int, width: int, is_enough: Callable[[int], bool]) -> int:
    """The smallest count from `fewest` on that is enough, or else the whole width."""
    # The error need not fall steadily, so bisection could pass over the fewest although they are enough.
    if is_enough(fewest):
        return fewest
    step = max(width // _COUNTS_TO_CHOOSE_FROM, 1)
    counts = [*range(fewest, width, step), width]
    first_enough = bisect.bisect_left(counts, True, hi=len(counts) - 1, key=is_enough)
    return counts[first_enough]


def _mean_error(runner: Runner, judges: list[Judge], omega: Omega) -> Error:
    """Average over the batches of all processes."""
    errors = [judge(omega) for judge in judges]
    values = runner.hardware.from_all([error.value for error in errors])
    return Error(errors[0].name, torch.tensor(values).nanmean().item())


def _judge_by_task(runner: Runner, batch: Batch) -> Judge:
    task: Any = runner.task
    targets = task.targets(batch[task.key])

    def judge(omega: Omega) -> Error:
        logits = runner(batch, omega).logits
        return Error(*task.error(logits, targets))

    return judge


def _judge_by_own_transcripts(runner: Runner, batch: Batch) -> Judge:
    """The error is the decoder's cross-entropy on the tokens that it writes at ω = 0."""
    model: Any = runner.model
    controller = controller_of(model)
    inputs = TapedBatch({key: batch[key] for key in runner.call.named})
    with controller.dial.use(dict.fromkeys(controller.domains, 0.0)):
        tokens = model.generate(**inputs, return_dict_in_generate=True).sequences

    # A finished transcript is padded by repeating its last token, which the model was never taught to do.
    equals_last = tokens[:, :-1] == tokens[:, -1:]
    precedes_padding = equals_last.flip(1).cumprod(1).flip(1).bool()
    next_tokens = tokens[:, 1:].masked_fill(precedes_padding, _IGNORED_TOKEN)
    token_count = (~precedes_padding).sum().clamp(min=1)

    def token_losses(model: Any, inputs: Batch) -> tuple[None, Tensor]:
        logits = model(**inputs, decoder_input_ids=tokens[:, :-1], use_cache=False).logits
        return None, F.cross_entropy(logits.float().mT, next_tokens, reduction="none")

    # A runner does the encoder's work only once. It hands the losses back in the place of an embedding.
    decoder = Runner(model, runner.hardware, inputs, (), token_losses)

    def judge(omega: Omega) -> Error:
        loss = decoder(inputs, omega).embedding.sum() / token_count
        return Error("decoder's loss on its own transcripts", loss.item())

    return judge
