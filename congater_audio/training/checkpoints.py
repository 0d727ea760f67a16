"""The state from which an interrupted training goes on, and the checks that it is the same training."""

import io
from collections import defaultdict
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..files import StrPath, atomic_path, expanded
from ..runtime.batches import Loader
from ..runtime.hardware import Hardware, random_state_kept

Sketch: TypeAlias = dict[str, list[tuple[float, float]]]
"""By key of the batches, two numbers for each batch: a fixed weighted sum of its values, and their norm."""

STATE_FILE = "training-state.pt"

# Enough to cover a usual corpus whole, while a huge one is read in seconds.
_SKETCHED_CLIPS = 4096
# As a share of the norm. Other clips move the weighted sum by about the norm, and other rounding by about 1e-6 of it.
_SKETCH_TOLERANCE = 1e-3


def write_state(folder: StrPath, state: dict[str, Any]) -> None:
    """Replace the state in `folder`, whole or not at all."""
    # Python writes the bytes, so that a full disk is an ordinary OSError and not one from inside torch's writer.
    content = io.BytesIO()
    torch.save(state, content)
    for leftover in expanded(folder).glob(".partial-*.pt"):  # of a process that was killed while writing
        leftover.unlink()
    with atomic_path(expanded(folder) / STATE_FILE) as scratch:
        scratch.write_bytes(content.getbuffer())


def read_state(folder: StrPath, settings: dict[str, Any], sketch: Sketch) -> dict[str, Any] | None:
    """Return the state in `folder`, or None if it has none. It must come from the same settings and the same clips."""
    path = expanded(folder) / STATE_FILE
    if not path.exists():
        return None
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
            stored_settings = dict(state["settings"])
            stored_sketch = dict(state["sketch"])
        except Exception as error:  # damage can surface as nearly any type
            raise InputError(
                f"{path} is damaged, or another release wrote it. Delete it to start training again."
            ) from error
    differences = [name for name, value in settings.items() if stored_settings.get(name) != value]
    if not differences:  # another batch size would change the sketch too
        shared_keys = [key for key in sketch if key in stored_sketch]
        differences = [f"the clips' {key}" for key in shared_keys if not _agree(sketch[key], stored_sketch[key])]
    if differences:
        raise InputError(
            f"{path} is from a training that differs in: {', '.join(differences)}. "
            "Repeat that training's data and settings to resume it, or use another folder."
        )
    return state


def sketch_of(loader: Loader, hardware: Hardware) -> Sketch:
    """Summarise a loader's content, so that a checkpoint is not resumed on other clips.

    The loader is read twice. A key that differs between the two passes is left out, since it is augmented by a random
    generator that no seed reaches.
    """
    first = _sketch_of_one_pass(loader, hardware)
    second = _sketch_of_one_pass(loader, hardware)
    repeatable = {key: sums for key, sums in first.items() if _agree(sums, second.get(key, []))}
    return hardware.from_all(repeatable)[0]


def _sketch_of_one_pass(loader: Loader, hardware: Hardware) -> Sketch:
    sketch = defaultdict(list)
    with random_state_kept():
        sample = hardware.spread(loader, _SKETCHED_CLIPS)
        for batch in hardware.batches(sample, 0, equal=True):
            for key, value in batch.items():
                if isinstance(value, Tensor):
                    sketch[key].append(_sum_and_norm(value))
    return dict(sketch)


def _sum_and_norm(tensor: Tensor) -> tuple[float, float]:
    values = tensor.detach().cpu().double().flatten().nan_to_num(0, 0, 0)
    # A chirp has no period in common with any data, and is the same on every machine.
    weights = torch.arange(len(values), dtype=torch.float64, device="cpu").square().cos()
    return (values @ weights).item(), values.norm().item()


def _agree(first: list[tuple[float, float]], second: list[tuple[float, float]]) -> bool:
    if len(first) != len(second):
        return False
    for (first_sum, first_norm), (second_sum, second_norm) in zip(first, second, strict=True):
        difference = abs(first_sum - second_sum) + abs(first_norm - second_norm)
        if difference > _SKETCH_TOLERANCE * first_norm:
            return False
    return True
