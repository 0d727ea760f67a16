"""How many directions a gate on single frames leaves open. Their time averages cannot tell, so the model is asked."""

import bisect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.batches import Batch, TapedBatch
from ..runtime.clips import Clips
from ..runtime.collected import Omega
from ..runtime.runner import Runner, training_mode
from ..solvers.erasing import Erasure
from ..wrapper.controller import PlacedGate
from ..wrapper.controls import controller_of
from .base import FittedPlace

Judge = Callable[[Omega], tuple[str, float]]

_CLIPS = 32
_TOLERANCE = 0.01
"""Of the rise in error that closing all but two directions gives, or of 1 where even that is nearly harmless."""
_LEAST_SHARE, _STEPS = 1 / 6, 48  # an easy task would otherwise leave nothing for other readers of the frames


@torch.no_grad()
def open_what_frames_need(runner: Runner, clips: Clips, place: FittedPlace, domain: str, erasure: Erasure) -> str:
    """Leave the fewest directions open that hold the model's error, and say what came of it."""
    controller, width = controller_of(runner.model), len(erasure.gate.mean)
    generates = runner.call.needs_prompt and not runner.task.is_predicted and hasattr(runner.model, "generate")
    fewest = max(round(_LEAST_SHARE * width), 2)
    if not (generates or runner.task.is_predicted):
        erasure.open(fewest)
        return erasure.sentence(domain, "No task judges the frames, so check what reads them at ω = 1.")

    before = controller.placed()
    controller.set_gates([domain], [PlacedGate(controller.checked_place(place), domain, erasure.gate)])
    try:
        with training_mode(runner.model, False):
            batches = clips.replay(runner, _CLIPS)
            judges = [(_own_transcripts if generates else _task_error)(runner, batch) for batch in batches]

            @cache
            def error(count: int | None) -> tuple[str, float]:
                erasure.open(count or width)
                names, errors = zip(*(judge({domain: 1.0} if count else {}) for judge in judges), strict=True)
                return names[0], torch.tensor(runner.hardware.from_all(errors)).nanmean().item()

            (judged, plain), counts = error(None), [*range(fewest, width, max(width // _STEPS, 1)), width]
            allowed = plain + _TOLERANCE * max(error(2)[1] - plain, 1)

            def is_enough(count: int) -> bool:
                return error(count)[1] <= allowed

            # The error need not fall steadily, so a search could pass over the fewest although they do.
            last = 0 if is_enough(fewest) else len(counts) - 1
            count = counts[bisect.bisect(counts, False, hi=last, key=is_enough)]
            turned = error(count)[1]
            erasure.open(count)
    finally:
        controller.set_gates(controller.domains, before)
    outcome = f"On a few training clips, the {judged} goes from {plain:.3f} to {turned:.3f}."
    if count == width:
        outcome = f"So it removes nothing: closing any raises the {judged}. Set open_channels to close some anyway."
    return erasure.sentence(domain, outcome)


def _task_error(runner: Runner, batch: Batch) -> Judge:
    task: Any = runner.task
    return lambda omega: task.error(runner(batch, omega).logits, task.targets(batch[task.key]))


def _own_transcripts(runner: Runner, batch: Batch) -> Judge:
    """The decoder's cross-entropy on what it writes at ω = 0."""
    model: Any = runner.model
    inputs = TapedBatch({key: batch[key] for key in runner.call.named})
    with controller_of(model).dial.use(dict.fromkeys(controller_of(model).domains, 0.0)):
        tokens = model.generate(**inputs, return_dict_in_generate=True).sequences
    # Finished transcripts are padded by repeating one token, which the model was never taught to write.
    is_padding = (tokens[:, :-1] == tokens[:, -1:]).flip(1).cumprod(1).flip(1).bool()
    following = tokens[:, 1:].masked_fill(is_padding, -100)

    def forward(model: Any, inputs: Batch) -> tuple[None, Tensor]:
        logits = model(**inputs, decoder_input_ids=tokens[:, :-1], use_cache=False).logits
        return None, F.cross_entropy(logits.float().mT, following, reduction="none")

    decoder = Runner(model, runner.hardware, inputs, (), forward)
    name, count = "decoder's loss on its own transcripts", (~is_padding).sum().clamp(min=1)
    return lambda omega: (name, (decoder(inputs, omega).embedding.sum() / count).item())
