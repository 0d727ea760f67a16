"""Everything that training and analysis learn about a model and its loader before they begin."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gating.controls import controller_of
from ..gating.layer import check_domains, check_known
from .batches import Batch, Caller, Forward, Loader, find_target, first_batch, to_device, training_mode
from .census import Census, take_census
from .engine import Engine, random_state_kept
from .loop import Transform
from .tasks import ClassWeights, Loss, Metric, Task, make_task


@dataclass(frozen=True)
class Job:
    model: nn.Module
    engine: Engine
    call: Caller
    census: Census
    task: Task | None
    classes: int | None
    """The number of logits, or None for a model without a head."""
    width: int
    example: dict[str, Tensor]


def chosen_domains(model: nn.Module, domains: Sequence[str] | None) -> tuple[str, ...]:
    known = controller_of(model).domains
    chosen = known if domains is None else check_domains(domains)
    for domain in chosen:
        check_known(domain, known)
    return chosen


def inspect_job(
    model: nn.Module,
    loader: Loader,
    engine: Engine,
    domains: Sequence[str],
    *,
    target: str | None,
    forward: Forward | None = None,
    multi_label: bool | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    class_weights: ClassWeights = None,
    transform: Transform | None = None,
) -> Job:
    """Move the model to the engine's device, try it on one batch, and check every target and domain code."""
    with random_state_kept():
        moved = to_device(first_batch(loader), engine.device)
        key = find_target(model, moved, target)
        census = take_census(loader, key, domains)
        model.to(engine.device)
        batch = moved if transform is None else transform(moved)
        call = Caller(model, batch, [key], forward)
        with torch.no_grad(), training_mode(model, False), engine.autocast():
            logits, embedding = call(batch)
    if len(embedding) != (clips := _clips_in(batch, [key, *domains], len(embedding))):
        raise InputError(
            f"The model gives {len(embedding)} embeddings for {clips} clips. "
            "Pass a forward= that returns (logits, embedding) with one row a clip."
        )
    task = None
    if key is not None:
        task = make_task(
            key, census.targets, logits, multi_label=multi_label, loss=loss, metric=metric, class_weights=class_weights
        )
    elif loss is not None or class_weights is not None:
        raise InputError("loss= and class_weights= need targets. Name their key in the batch with target=.")
    return Job(
        model, engine, call, census, task, None if logits is None else logits.shape[-1], embedding.shape[1], dict(batch)
    )


def _clips_in(batch: Batch, keys: Sequence[str | None], default: int) -> int:
    return next((len(batch[key]) for key in keys if key is not None and key in batch), default)
