"""Reading what passes through a model: its input, and the frames that leave its blocks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import is_batch_first
from .controls import controller_of, is_wrapped
from .embedding import Frames, core_of, frames_of


@dataclass
class Tapped:
    """The latest call's arguments to the wrapped model itself, and each tapped block's output."""

    core: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)

    def signal(self) -> Tensor:
        """The waveforms or spectrograms, before any gate."""
        for value in (*self.args, *self.kwargs.values()):
            if isinstance(value, Tensor) and value.is_floating_point():
                return value
        raise InputError("This dial has a gate on the model's input, so forward= has to call the model itself.")

    def frames(self, block: nn.Module) -> Frames:
        if (states := self.outputs.get(block)) is None:
            raise InputError(f"A {type(block).__name__} of the model never ran, so its frames cannot be read.")
        if states.is_nested:  # nn.TransformerEncoder's fast path for a padded batch
            real = torch.ones_like(states).to_padded_tensor(0.0)[..., 0] > 0
            return Frames(states.to_padded_tensor(0.0), real)
        states = states.movedim(0 if is_batch_first(block) else 1, 0).flatten(1, -2)
        return frames_of(self.core, states, self.args, self.kwargs, batch_first=True)


@contextmanager
def tapping(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[Tapped]:
    """Note this thread's calls. Each must run the wrapped model once, as a classifier does for clips of one length."""
    tapped, thread = Tapped(core_of(model)), threading.get_ident()

    def note_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            tapped.args, tapped.kwargs = args, kwargs

    def note_output(block: nn.Module, _: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            tapped.outputs[block] = output if isinstance(output, Tensor) else output[0]

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # a compiled model would skip the hooks
        hooks.enter_context(tapped.core.register_forward_pre_hook(note_input, with_kwargs=True))
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(note_output))
        yield tapped


def last_gated_block(model: nn.Module) -> nn.Module:
    return controller_of(model).blocks[-1].module


def cleans_frames(model: nn.Module) -> bool:
    """Whether the model's gates sit on the frames, or it is a classifier that was made for such gates."""
    return getattr(model, "on_frames", False) or (is_wrapped(model) and controller_of(model).cleans_frames)
