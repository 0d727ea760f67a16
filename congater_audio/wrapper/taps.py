"""Reading what passes through a model: its input, and the frames that leave a block."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import is_batch_first
from ..hooks.frames import Frames
from ..hooks.override import first_float_tensor, main_output
from .controls import controller_of, is_wrapped
from .embedding import core_of, frames_of


@dataclass
class Tapped:
    """The arguments of the latest call to the wrapped model, and each tapped block's output."""

    core: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)

    def signal(self) -> Tensor:
        """Return the waveforms or spectrograms, as they were before any gate."""
        signal = first_float_tensor(self.args, self.kwargs)
        if signal is None:
            raise InputError("This dial has a gate on the model's input, so forward= has to call the model itself.")
        return signal

    def frames(self, block: nn.Module) -> Frames:
        """Return the frames that left `block`, under the call's mask."""
        states = self.outputs.get(block)
        if states is None:
            raise InputError(f"A {type(block).__name__} of the model never ran, so its frames cannot be read.")
        if states.is_nested:
            return Frames.of_nested(states)
        batch_axis = 0 if is_batch_first(block) else 1
        states = states.movedim(batch_axis, 0).flatten(1, -2)
        return frames_of(self.core, states, self.args, self.kwargs, batch_first=True)


@contextmanager
def tapping(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[Tapped]:
    """Note this thread's calls of the model and of `blocks`.

    Only the latest call is kept, so give a classifier clips of one length, which it runs at once.
    """
    tapped = Tapped(core_of(model))
    thread = threading.get_ident()

    def note_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            tapped.args = args
            tapped.kwargs = kwargs

    def note_output(block: nn.Module, _: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            tapped.outputs[block] = main_output(output)

    # Compiled code would skip the hooks.
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        hooks.enter_context(tapped.core.register_forward_pre_hook(note_input, with_kwargs=True))
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(note_output))
        yield tapped


def last_gated_block(model: nn.Module) -> nn.Module:
    """Return the block whose output is the place "frames"."""
    return controller_of(model).blocks[-1].module


def cleans_frames(model: nn.Module) -> bool:
    """Say whether a dial cleans the frames, or the classifier was made for such a dial."""
    if getattr(model, "on_frames", False):
        return True
    return is_wrapped(model) and controller_of(model).cleans_frames
