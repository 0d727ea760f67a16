"""The state from which an interrupted training goes on."""

import io
from typing import Any

import torch

from ..errors import InputError
from ..files import StrPath, atomic_path, expanded

STATE_FILE = "training-state.pt"


def write_state(folder: StrPath, state: dict[str, Any]) -> None:
    # Through memory, so that a full disk is an ordinary OSError and not one from inside torch's writer.
    content = io.BytesIO()
    torch.save(state, content)
    for leftover in expanded(folder).glob(".partial-*.pt"):  # of a process that was killed while writing
        leftover.unlink()
    with atomic_path(expanded(folder) / STATE_FILE) as scratch:
        scratch.write_bytes(content.getbuffer())


def read_state(folder: StrPath, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The stored state, if there is one. It must come from a training with the same `settings`."""
    path = expanded(folder) / STATE_FILE
    if not path.exists():
        return None
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
            stored = dict(state["settings"])
        except Exception as error:  # damage can surface as nearly any type
            raise InputError(f"{path} is damaged. Delete it to start training again.") from error
    if changed := [name for name, value in settings.items() if stored.get(name) != value]:
        raise InputError(
            f"{path} is from a training that differs in: {', '.join(changed)}. "
            "Repeat that training's settings to resume it, or use another folder."
        )
    return state
