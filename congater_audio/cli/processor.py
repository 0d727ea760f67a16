"""`--processor`. Its name is not `--device`, since a device is a domain here."""

import os
from typing import Literal, TypeAlias

from ..errors import InputError

ProcessorName: TypeAlias = Literal["cpu", "cuda", "mps", "xpu"]


def use_processor(name: ProcessorName | None) -> None:
    """Refuse one that is not there, and tell accelerate, which every later step of the command asks."""
    if name is None:
        return
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    present = ["cpu"] if found is None else ["cpu", found.type]
    if name not in present:
        raise InputError(f"torch finds no {name} processor here. Give --processor {' or '.join(present)}.")
    os.environ["ACCELERATE_USE_CPU"] = str(name == "cpu")
