"""Shutting all but a few channels of the last gate.

An adversary can only make a domain's trace small, and a probe that whitens blows it up again. A shut channel is exactly
zero, so its part of the trace is gone, and the adversaries have few directions left to clean.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...runtime.batches import Batch
from ...runtime.clips import Clips
from ...runtime.runner import Runner
from ...tasks.base import LabelTask, Task
from ...tasks.tags import Tagging
from ...wrapper.controls import controller_of

SHUT = -200.0
"""A bias whose sigmoid, and so whose gradient, is exactly 0 in float32."""
_CHANNELS_A_CLASS, _FEWEST_CHANNELS = 2, 20
_SHARE_WITHOUT_A_TASK, _LARGEST_SHARE = 1 / 16, 1 / 2
_CLIPS_A_CLASS, _CLIPS_WITHOUT_A_TASK = 32, 512
_SMALLEST_BATCH_TO_CENTRE = 4


def shut_channels(runner: Runner, domain: str) -> Tensor:
    return controller_of(runner.model).scaling_gates(domain)[-1].bias <= SHUT


def check_open_channels(runner: Runner, task: Task, clips: Clips, count: int | None) -> None:
    if count is not None and count < _width(runner) and (obstacle := _obstacle(runner, task, clips, count)):
        raise InputError(f"The last gate cannot be narrowed to {count} open channels: {obstacle}.")


def usual_open_channels(runner: Runner, task: Task, clips: Clips) -> int:
    if not task.is_predicted:
        count = max(_FEWEST_CHANNELS, round(_SHARE_WITHOUT_A_TASK * _width(runner)))
    elif task.kind != "single_label":  # how many channels real tags need has not been measured
        return _width(runner)
    else:
        classes = max(1, len(_class_counts(task, clips).nonzero()))
        count = classes * max(_CHANNELS_A_CLASS, math.ceil(_FEWEST_CHANNELS / classes))
    return _width(runner) if count > _LARGEST_SHARE * _width(runner) or _obstacle(runner, task, clips, count) else count


def narrow_last_gates(
    runner: Runner, task: Task, clips: Clips, domains: Sequence[str], batches: Iterable[Batch], count: int
) -> None:
    """Leave open the `count` channels that speak most for the classes or, without a task, that vary most."""
    if count >= _width(runner):
        return
    controller = controller_of(runner.model)
    # Gates multiply, so all domains must leave the same channels open.
    shut = torch.stack([shut_channels(runner, name) for name in controller.domains]).any(0)
    if not shut.any():
        rankings = (
            _variances(runner, batches)[None] if not task.is_predicted else _evidence(runner, task, clips, batches)
        )
        if not rankings.any(1).all():  # no gradient reaches the last gate, which training will report
            return
        shut = torch.ones_like(shut)
        for ranking in itertools.islice(itertools.cycle(rankings), count):
            shut[ranking.masked_fill(~shut, -math.inf).argmax()] = False
    for domain in domains:
        controller.scaling_gates(domain)[-1].bias.data.masked_fill_(shut, SHUT)


def _width(runner: Runner) -> int:
    return controller_of(runner.model).sites[-1].width


def _class_counts(task: Task, clips: Clips) -> Tensor:
    """The clips of each class or tag; empty for other tasks."""
    if not isinstance(task, LabelTask) or clips.targets is None:
        return torch.zeros(0, dtype=torch.long)
    return task.counts(task.targets(clips.targets))


def _obstacle(runner: Runner, task: Task, clips: Clips, count: int) -> str | None:
    if not task.is_predicted:
        if runner.width != _width(runner):
            return "the embedding is not as wide as the gate"
        if len(runner.example_outputs.embedding) < _SMALLEST_BATCH_TO_CENTRE:
            return f"without a task, that takes batches of {_SMALLEST_BATCH_TO_CENTRE} clips or more"
        return None
    counts = _class_counts(task, clips)
    if (classes := len(counts.nonzero())) < 2:
        return "that takes two or more classes or tags, or no task"
    if isinstance(task, Tagging):
        return f"each of the {classes} tags needs one, and so does their absence" if count <= classes else None
    if classes < len(counts) and counts.sum() < clips.count:
        return "an unlabelled clip may be of a class that no label names, and that class would get no channel"
    return f"each of the {classes} classes needs one" if count < classes else None


@torch.no_grad()
def _variances(runner: Runner, batches: Iterable[Batch]) -> Tensor:
    embeddings = []
    for batch in batches:
        embeddings.append(runner(batch, {}).embedding)
        if sum(map(len, embeddings)) >= _CLIPS_WITHOUT_A_TASK:
            break
    return runner.hardware.total(torch.cat(embeddings).var(0, correction=0))


def _evidence(runner: Runner, task: Task, clips: Clips, batches: Iterable[Batch]) -> Tensor:
    """For each class that occurs, how far its logit rises above the others as each channel grows, on its own clips.

    A gate can resize a channel but not flip it, so only the channel's sign enters. Tags get one more row, for
    the channels that lower all logits.
    """
    assert isinstance(task, LabelTask)
    controller, device = controller_of(runner.model), runner.hardware.device
    wanted = _class_counts(task, clips).clamp(max=_CLIPS_A_CLASS)
    occurring = wanted > 0
    evidence = torch.zeros(len(wanted), _width(runner), device=device)
    absence = torch.zeros(1, _width(runner), device=device)
    growth = torch.zeros(_width(runner), device=device, requires_grad=True)

    def grown(module: nn.Module, inputs: Any, output: Any) -> Any:
        x = output if isinstance(output, Tensor) else output[0]
        x = x + x.sign() * growth.to(x.dtype)
        return x if isinstance(output, Tensor) else (x, *output[1:])

    with (
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),  # a compiled model would skip the hook
        controller.blocks[-1].module.register_forward_hook(grown),
        # Barely on and not off, which keeps nn.TransformerEncoder on a path that has gradients.
        controller.dial.use(dict.fromkeys(controller.domains, 1e-6)),
    ):
        for batch in batches:
            members = task.indicators(task.targets(batch[task.key]), len(wanted)) > 0.5
            if not (lacking := (members.any(0).cpu() & (wanted > 0)).nonzero()[:, 0].tolist()):
                continue
            logits = runner(batch).logits
            if logits is None or not logits.requires_grad:
                break
            for label in lacking:
                own = logits[members[:, label]]
                evidence[label] += torch.autograd.grad((own[:, label] - own.mean(1)).sum(), growth, retain_graph=True)[
                    0
                ]
                wanted[label] -= len(own)
            absence -= torch.autograd.grad(logits.sum(), growth)[0]
            if (wanted <= 0).all():
                break
    rows = [evidence[occurring], absence] if isinstance(task, Tagging) else [evidence[occurring]]
    return runner.hardware.total(torch.cat(rows))
