"""A bounded sample of the training clips' embeddings at ω = 0, with what is known of each clip."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...errors import TrainingError
from ...runtime.batches import Batch
from ...runtime.clips import Clips
from ...runtime.hardware import random_state_kept
from ...runtime.progress import progress_bar
from ...runtime.runner import Outputs, Runner, training_mode
from ...tasks.base import LabelTask, Task
from ...tasks.classes import Classification
from ...wrapper.embedding import listening_to_frames

Augmentation: TypeAlias = Callable[[Tensor], Tensor]
TASK = "(task)"
NOT_FINITE = "The model's outputs are non-finite before training. Check the inputs for NaN, and avoid float16."
_FEWEST_CLIPS, _CLIPS_A_VALUE, _MOST_CLIPS = 4096, 16, 16_384
_MOST_COLUMNS = 1024


@dataclass(frozen=True)
class Sample:
    embeddings: Tensor
    facts: dict[str, Tensor]
    """For each domain and for `TASK`: a code, or a row of numbers, for each clip."""
    twins: dict[str, Tensor]
    """By augmented domain, the embeddings of the same clips after augmentation."""
    logits: Tensor | None
    targets: Tensor | None
    frame_scatter: Tensor | None = None
    """Of the frames around their clip's mean, where later layers read single frames."""


def facts_of(batch: Batch, outputs: Outputs, task: Task, clips: Clips) -> dict[str, Tensor]:
    """An unlabelled clip counts as what the model takes it for, and a task of the user's own as the model's outputs."""
    facts = {domain: batch[domain].long() for domain in clips.domains}
    if not isinstance(task, LabelTask):
        has_rows = task.is_predicted and outputs.logits is not None and outputs.logits.ndim == 2
        return facts | {TASK: outputs.logits} if has_rows and outputs.logits is not None else facts
    targets = task.targets(batch[task.key])
    if outputs.logits is not None:
        guesses = outputs.logits.argmax(1) if isinstance(task, Classification) else task.probabilities(outputs.logits)
        targets = torch.where(targets >= 0, targets, guesses)
    return facts | {TASK: targets if targets.ndim == 1 else targets.clamp(min=0)[:, :_MOST_COLUMNS]}


@torch.no_grad()
def draw_sample(
    runner: Runner,
    task: Task,
    clips: Clips,
    augment: Mapping[str, Augmentation],
    *,
    progress: bool,
    of_frames: bool = False,
) -> Sample:
    """The same in every process and for every seed, so that a resumed training finds the same gate again."""
    hardware, key = runner.hardware, runner.main_input
    groups = max(task.outputs or 0, *(len(clips.values_seen(domain)) for domain in clips.domains))
    size = min(max(_FEWEST_CLIPS, _CLIPS_A_VALUE * groups), _MOST_CLIPS)
    scored = task.is_predicted and clips.targets is not None and (task.outputs or 0) <= _MOST_COLUMNS
    rows: list[tuple[int, dict[object, Tensor]]] = []
    products, frame_count = torch.zeros(runner.width, runner.width, dtype=torch.float64), 0
    with random_state_kept(), training_mode(runner.model, False), progress_bar(progress and hardware.is_main) as bar:
        done = bar.add_task("Embeddings", total=min(size, clips.count))
        for number, batch in enumerate(hardware.spread_batches(clips.loader, size, clips.transform)):
            listening: Any = listening_to_frames() if of_frames else nullcontext([])
            with listening as heard:
                outputs = runner(batch, {})
            for frames in heard:
                products += (frames.float().T @ frames.float()).cpu()
                frame_count += len(frames)
            row: dict[object, Tensor] = {"embeddings": outputs.embedding}
            row |= {("fact", name): fact for name, fact in facts_of(batch, outputs, task, clips).items()}
            for domain, change in augment.items():
                row["twin", domain] = runner({**batch, str(key): change(batch[str(key)])}, {}).embedding
            if scored and outputs.logits is not None and outputs.logits.ndim == 2:
                row |= {"logits": outputs.logits, "targets": task.targets(batch[task.key])}
            rows.append((number * hardware.processes + hardware.rank, {k: v.cpu().clone() for k, v in row.items()}))
            bar.advance(done, len(outputs.embedding) * hardware.processes)
    rows = sorted((row for share in hardware.from_all(rows) for row in share), key=lambda row: row[0])
    joined = {name: torch.cat([row[name] for _, row in rows]) for name in rows[0][1]}
    if not all(tensor.isfinite().all() for tensor in joined.values()):
        raise TrainingError(NOT_FINITE)
    # A stream has no length to spread the batches over.
    joined = {name: tensor[:: 1 + len(tensor) // (2 * size)] for name, tensor in joined.items()}
    facts, twins = (
        {name[1]: tensor for name, tensor in joined.items() if isinstance(name, tuple) and name[0] == kind}
        for kind in ("fact", "twin")
    )
    frame_count = sum(hardware.from_all(frame_count))
    within = torch.stack(hardware.from_all(products)).sum(0) / frame_count if frame_count else None
    return Sample(joined["embeddings"].double(), facts, twins, joined.get("logits"), joined.get("targets"), within)
