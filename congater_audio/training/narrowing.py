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

from ..errors import InputError
from ..gating.controls import controller_of
from .batches import Batch
from .job import Job

SHUT = -200.0
"""A bias whose sigmoid, and so whose gradient, is exactly 0 in float32."""
_CHANNELS_A_CLASS, _FEWEST_CHANNELS = 2, 20
_SHARE_WITHOUT_A_TASK, _LARGEST_SHARE = 1 / 16, 1 / 2
_CLIPS_A_CLASS, _CLIPS_WITHOUT_A_TASK = 32, 512
_SMALLEST_BATCH_TO_CENTRE = 4


def shut_channels(job: Job, domain: str) -> Tensor:
    return controller_of(job.model).gates(domain)[-1].bias <= SHUT


def check_open_channels(job: Job, count: int | None) -> None:
    if count is not None and count < _width(job) and (obstacle := _obstacle(job, count)):
        raise InputError(f"The last gate cannot be narrowed to {count} open channels: {obstacle}.")


def usual_open_channels(job: Job) -> int:
    if job.classes is None or job.task is None:
        count = max(_FEWEST_CHANNELS, round(_SHARE_WITHOUT_A_TASK * _width(job)))
    elif job.task.kind != "single_label":  # how many channels real tags need has not been measured
        return _width(job)
    else:
        classes = max(1, len(_class_counts(job).nonzero()))
        count = classes * max(_CHANNELS_A_CLASS, math.ceil(_FEWEST_CHANNELS / classes))
    return _width(job) if count > _LARGEST_SHARE * _width(job) or _obstacle(job, count) else count


def narrow_last_gates(job: Job, domains: Sequence[str], batches: Iterable[Batch], count: int) -> None:
    """Leave open the `count` channels that speak most for the classes or, without a task, that vary most."""
    if count >= _width(job):
        return
    controller = controller_of(job.model)
    # Gates multiply, so all domains must leave the same channels open.
    shut = torch.stack([shut_channels(job, name) for name in controller.domains]).any(0)
    if not shut.any():
        merits = _variances(job, batches)[None] if job.classes is None or job.task is None else _evidence(job, batches)
        if not merits.any(1).all():  # no gradient reaches the last gate, which training will report
            return
        shut = torch.ones_like(shut)
        for merit in itertools.islice(itertools.cycle(merits), count):
            shut[merit.masked_fill(~shut, -math.inf).argmax()] = False
    for domain in domains:
        controller.gates(domain)[-1].bias.data.masked_fill_(shut, SHUT)


def _width(job: Job) -> int:
    return controller_of(job.model).blocks[-1].layer.dim


def _class_counts(job: Job) -> Tensor:
    """The clips of each class or tag; empty for other tasks."""
    if job.task is None or job.task.kind == "custom" or job.census.targets is None:
        return torch.zeros(0, dtype=torch.long)
    labels = job.task.targets(job.census.targets)
    if job.task.kind == "multi_label":
        return (labels > 0.5).sum(0)
    return torch.bincount(labels[labels >= 0], minlength=job.classes or 0)


def _obstacle(job: Job, count: int) -> str | None:
    if job.classes is None or job.task is None:
        if job.width != _width(job):
            return "the embedding is not as wide as the gate"
        if len(job.example[next(iter(job.census.codes))]) < _SMALLEST_BATCH_TO_CENTRE:
            return f"without a task, that takes batches of {_SMALLEST_BATCH_TO_CENTRE} clips or more"
        return None
    counts = _class_counts(job)
    if (classes := len(counts.nonzero())) < 2:
        return "that takes two or more classes or tags, or no task"
    if job.task.kind == "multi_label":
        return f"each of the {classes} tags needs one, and so does their absence" if count <= classes else None
    if classes < len(counts) and counts.sum() < job.census.clips:
        return "an unlabelled clip may be of a class that no label names, and that class would get no channel"
    return f"each of the {classes} classes needs one" if count < classes else None


@torch.no_grad()
def _variances(job: Job, batches: Iterable[Batch]) -> Tensor:
    dial, embeddings = controller_of(job.model).dial, []
    with dial.use(dict.fromkeys(dial.domains, 0.0)), job.engine.autocast():
        for batch in batches:
            embeddings.append(job.call(batch)[1])
            if sum(map(len, embeddings)) >= _CLIPS_WITHOUT_A_TASK:
                break
    return job.engine.total(torch.cat(embeddings).var(0, correction=0))


def _evidence(job: Job, batches: Iterable[Batch]) -> Tensor:
    """For each class that occurs, how far its logit rises above the others as each channel grows, on its own clips.

    A gate can resize a channel but not flip it, so only the channel's sign enters. Tags get one more row, for
    the channels that lower all logits.
    """
    assert job.task is not None
    controller, device = controller_of(job.model), job.engine.device
    wanted = _class_counts(job).clamp(max=_CLIPS_A_CLASS)
    occurring = wanted > 0
    evidence = torch.zeros(len(wanted), _width(job), device=device)
    absence = torch.zeros(1, _width(job), device=device)
    growth = torch.zeros(_width(job), device=device, requires_grad=True)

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
            members = job.task.as_scores(job.task.targets(batch[job.task.key]), len(wanted)) > 0.5
            if not (lacking := (members.any(0).cpu() & (wanted > 0)).nonzero()[:, 0].tolist()):
                continue
            with job.engine.autocast():
                logits, _ = job.call(batch)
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
    rows = [evidence[occurring], absence] if job.task.kind == "multi_label" else [evidence[occurring]]
    return job.engine.total(torch.cat(rows))
