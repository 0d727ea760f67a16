"""The places where a model runs gates: on its input, behind a block, and at its embedding."""

import copy
import threading
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates.dial import Dial
from ..gates.layer import ConGaterLayer
from .discovery import is_batch_first
from .override import Override, first_tensor, forward_slot

Reads = Literal["output", "input"]
Place = int | Literal["input", "embedding"]
"""A number counts the gated blocks, from 0 or from the end."""
HIDDEN_STATE_KEYS = ("encoder_last_hidden_state", "last_hidden_state")


class GateHook(Override):
    """Runs a layer of gates, which it makes a child of its module, under the dial."""

    attribute = "congater"

    def __init__(self, module: nn.Module, layer: ConGaterLayer, dial: Dial) -> None:
        super().__init__(module)
        self._new_layer, self.dial = layer, dial

    @property
    def layer(self) -> ConGaterLayer:
        """Looked up each time, since peft's `modules_to_save` puts a copy in its place and trains that."""
        return getattr(self.module, self.attribute, self._new_layer)

    def install(self) -> None:
        self.module.add_module(self.attribute, self._new_layer)
        slot = forward_slot(self.module)
        signature = vars(self.module).get(slot, partial(type(self.module).forward, self.module))
        super().install()
        vars(getattr(self.module, slot))["__wrapped__"] = signature  # Trainer, for one, reads the arguments' names

    def remove(self) -> None:
        super().remove()
        delattr(self.module, self.attribute)

    def omega(self) -> dict[str, Tensor]:
        """Of the domains that are on and have a gate here. Read before the module runs, as checkpointing needs."""
        here = list(self._new_layer.domain_of.values())
        return {domain: value for domain, value in self.dial.turned_on().items() if domain in here}

    def gated(self, x: Tensor, omega: dict[str, Tensor], source: Tensor, batch_axis: int = 0) -> Tensor:
        if not omega:
            return x
        if torch.jit.is_tracing() and torch.is_grad_enabled():  # its check would run the gates' in-place form
            raise InputError(
                "torch.jit.trace cannot follow the dial. Use export_onnx or torch.compile, "
                "or trace under torch.no_grad() to fix ω at its present value."
            )
        if x.is_nested:  # nn.TransformerEncoder's fast path for a padded batch
            padded = self.layer.run_gates(x.to_padded_tensor(0.0), omega, source=source.to_padded_tensor(0.0))
            return torch.nested.as_nested_tensor([row[: len(old)] for row, old in zip(padded, x.unbind(), strict=True)])
        for value in omega.values():  # the suggested axis, unless only the other one fits a per-sample ω
            if value.ndim == 1 and x.ndim == 3 and x.shape[batch_axis] != len(value) == x.shape[1 - batch_axis]:
                return self.layer.run_gates(x, omega, source=source, batch_axis=1 - batch_axis)
        return self.layer.run_gates(x, omega, source=source, batch_axis=batch_axis)


class BlockHook(GateHook):
    def __init__(self, block: nn.Module, layer: ConGaterLayer, dial: Dial, reads: Reads) -> None:
        super().__init__(block, layer, dial)
        self.reads, self.batch_axis = reads, 0 if is_batch_first(block) else 1

    def run(self, *args: Any, **kwargs: Any) -> Any:
        omega = self.omega()
        output = self.original(*args, **kwargs)
        x = output if isinstance(output, Tensor) else output[0]
        if self.batch_axis and head_input.offered is not None:
            head_input.states_shape = x.shape
        gated = self.gated(x, omega, x if self.reads == "output" else first_tensor(args, kwargs), self.batch_axis)
        return _with_first(output, gated) if omega else output


class InputHook(GateHook):
    """Gates the model's first float argument."""

    attribute = "congater_input"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if omega := self.omega():
            x = next(one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and one.is_floating_point())
            args, kwargs = _replaced(args, kwargs, x, self.gated(x, omega, x))
        return self.original(*args, **kwargs)


class EmbeddingHook(GateHook):
    """Gates what enters the head, through its tap, or else the hidden states that the model returns."""

    attribute = "congater_embedding"
    head_path: str | None = None
    tap: "HeadTap | None" = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.tap is not None and self.head_path is not None:
            if (head := self.module.get_submodule(self.head_path)) is not self.tap.module:  # it has been replaced
                self.tap.remove()
                self.tap.module, self.tap.active = head, True
                self.tap.install()
            return self.original(*args, **kwargs)
        omega = self.omega()
        output = self.original(*args, **kwargs)
        if omega and isinstance(output, Tensor | tuple | list):
            return _with_first(output, self._states(output if isinstance(output, Tensor) else output[0], omega))
        if omega and isinstance(output, dict):
            for name in [*[key for key in HIDDEN_STATE_KEYS if key in output][:1], *output.keys() & {"pooler_output"}]:
                output[name] = self._states(output[name], omega)
        return output

    def _states(self, x: Tensor, omega: dict[str, Tensor]) -> Tensor:
        if x.ndim == 4:  # CLAP's [batch, channels, frequency, time]
            return self.gated(x.movedim(1, -1), omega, x.movedim(1, -1)).movedim(-1, 1)
        return self.gated(x, omega, x)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EmbeddingHook":
        """A copy of the head alone, as peft makes one, must not take the whole model along."""
        if id(self.module) not in memo:
            return self
        duplicate = memo[id(self)] = copy.copy(self)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


class HeadTap(Override):
    hook: EmbeddingHook | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        embedding = x = first_tensor(args, kwargs)
        if self.hook is not None and self.hook.tap is self:
            embedding = self.hook.gated(x, self.hook.omega(), x)
            args, kwargs = _replaced(args, kwargs, x, embedding)
        offer_embedding(embedding)
        return self.original(*args, **kwargs)


def _replaced(args: tuple[Any, ...], kwargs: dict[str, Any], old: Tensor, new: Tensor) -> tuple[Any, dict[str, Any]]:
    named = {name: new if value is old else value for name, value in kwargs.items()}
    return tuple(new if value is old else value for value in args), named


def _with_first(output: Any, first: Tensor) -> Any:
    if isinstance(output, Tensor):
        return first
    parts = (first, *output[1:])
    return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)


class DenseForBackward:
    """Keeps an nn.TransformerEncoder off its fast path while a gate needs gradients.

    Seeing only frozen weights, the encoder would pack a padded batch into a nested tensor, which has no backward pass.
    """

    def __init__(self, encoder: nn.TransformerEncoder, dial: Dial) -> None:
        self.dial = dial
        self.handle = encoder.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(("src", "mask", "src_key_padding_mask", "is_causal"), args, strict=False)) | kwargs
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or encoder.layers[0].training:
            return None
        if given.get("src_key_padding_mask") is None or given["src"].requires_grad or not self.dial.turned_on():
            return None
        return (), given | {"src": given["src"].detach().requires_grad_()}


class _HeadInput(threading.local):
    def __init__(self) -> None:
        self.offered: list[Tensor] | None = None
        self.states_shape: torch.Size | None = None  # of a sequence-first block's output


head_input = _HeadInput()
"""Where `embed` waits for the head's input. It is kept off the model, where a tensor would break deepcopy."""


def offer_embedding(embedding: Tensor) -> None:
    """Hand `embedding` to an `embed` call that is waiting in this thread, if any. The last offer counts."""
    if head_input.offered is not None:
        head_input.offered.append(embedding)
