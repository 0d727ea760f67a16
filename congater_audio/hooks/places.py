"""The places where a model runs gates: on its input, behind a block, and at its embedding."""

import copy
import threading
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates.dial import Dial
from ..gates.layer import ConGaterLayer
from .depths import DepthReader, Recording, open_recording
from .discovery import is_batch_first
from .override import Override, first_float_tensor, first_tensor, main_output

Reads = Literal["output", "input"]
"""Which side of its block a scaling gate reads."""
Place = int | Literal["input", "embedding"]
"""A number counts the gated blocks, from 0 or from the end."""
HIDDEN_STATE_KEYS = ("encoder_last_hidden_state", "last_hidden_state")


class GateHook(Override):
    """Makes a layer of gates a child of a module, and runs it as the dial says."""

    attribute = "congater"
    """The layer's name in the module, and so in the state dict."""

    def __init__(self, module: nn.Module, layer: ConGaterLayer, dial: Dial) -> None:
        super().__init__(module)
        self._own_layer = layer
        self.dial = dial

    @property
    def layer(self) -> ConGaterLayer:
        """The layer is looked up each time, since peft's `modules_to_save` puts a copy in its place."""
        return getattr(self.module, self.attribute, self._own_layer)

    def install(self) -> None:
        self.module.add_module(self.attribute, self._own_layer)
        super().install()

    def remove(self) -> None:
        super().remove()
        delattr(self.module, self.attribute)

    def omega(self) -> dict[str, Tensor]:
        """Return the ω of the domains that are on and have a gate here.

        Gradient checkpointing needs it to be read before the module runs.
        """
        domains_here = list(self._own_layer.domain_of.values())
        return {domain: value for domain, value in self.dial.turned_on().items() if domain in domains_here}

    def gated(
        self,
        x: Tensor,
        omega: dict[str, Tensor],
        source: Tensor,
        batch_axis: int = 0,
        depths: dict[int, Tensor] | None = None,
    ) -> Tensor:
        """Pass `x` through the gates that are on. They may read `source` and the pooled `depths`."""
        if not omega:
            return x
        # The tracer checks its graph without gradients, where the gates take their in-place form.
        if torch.jit.is_tracing() and torch.is_grad_enabled():
            raise InputError(
                "torch.jit.trace cannot follow the dial. Use export_onnx or torch.compile, "
                "or trace under torch.no_grad() to fix ω at its present value."
            )
        if x.is_nested:  # nn.TransformerEncoder's fast path for a padded batch
            source = source.to_padded_tensor(0.0)
            padded = self.layer.run_gates(x.to_padded_tensor(0.0), omega, source=source, depths=depths)
            clips = [row[: len(clip)] for row, clip in zip(padded, x.unbind(), strict=True)]
            return torch.nested.as_nested_tensor(clips)
        batch_axis = _batch_axis(x, [*omega.values(), *(depths or {}).values()], batch_axis)
        return self.layer.run_gates(x, omega, source=source, batch_axis=batch_axis, depths=depths)


def _batch_axis(x: Tensor, per_clip: list[Tensor], usual_axis: int) -> int:
    """Return the usual axis, unless only the other one matches the tensors that have a row a clip."""
    other_axis = 1 - usual_axis
    for tensor in per_clip:
        if tensor.ndim and x.ndim == 3 and x.shape[usual_axis] != tensor.shape[0] == x.shape[other_axis]:
            return other_axis
    return usual_axis


class BlockHook(GateHook):
    """Gates a block's output."""

    def __init__(self, block: nn.Module, layer: ConGaterLayer, dial: Dial, reads: Reads) -> None:
        super().__init__(block, layer, dial)
        self.reads = reads
        self.batch_axis = 0 if is_batch_first(block) else 1

    def run(self, *args: Any, **kwargs: Any) -> Any:
        omega = self.omega()
        output = self.original(*args, **kwargs)
        states = main_output(output)
        if self.batch_axis == 1 and head_input.offered is not None:
            head_input.states_shape = states.shape
        source = states if self.reads == "output" else first_tensor(args, kwargs)
        gated = self.gated(states, omega, source, self.batch_axis)
        if not omega:
            return output
        return _with_main_output(output, gated)


class InputHook(GateHook):
    """Gates the model's waveforms or features."""

    attribute = "congater_input"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        omega = self.omega()
        signal = first_float_tensor(args, kwargs)
        if omega and signal is not None:
            args, kwargs = _replaced(args, kwargs, signal, self.gated(signal, omega, signal))
        return self.original(*args, **kwargs)


class _GatedCall(Recording):
    """One call of a model whose gates read depths. It keeps the ω that the depths were chosen for."""

    def __init__(self, reader: DepthReader, depths: list[int], omega: dict[str, Tensor]) -> None:
        super().__init__(reader, depths)
        self.omega = omega


class EmbeddingHook(GateHook):
    """Gates what enters the head, through a `HeadTap`.

    In a model without a head, it gates the hidden states that the model returns.
    """

    attribute = "congater_embedding"

    def __init__(self, module: nn.Module, layer: ConGaterLayer, dial: Dial) -> None:
        super().__init__(module, layer, dial)
        self.head_path: str | None = None
        self.tap: HeadTap | None = None
        self.reader: DepthReader | None = None
        self.watchers: list[Override] = []

    def watch_depths(self, reader: DepthReader) -> None:
        """From now on, pool the depths that the gates here read. The hook has to be installed."""
        self.reader = reader
        self.watchers = reader.watchers()
        for watcher in self.watchers:
            watcher.install()

    def remove(self) -> None:
        for watcher in self.watchers:
            watcher.remove()
        super().remove()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        omega = self.omega()
        if self.reader is None:
            return self._run_model(omega, args, kwargs)
        with _GatedCall(self.reader, self._own_layer.depths_read(omega), omega) as call:
            if call.depths:
                call.note_call(self.module, self.reader.argument_names, args, kwargs)
            return self._run_model(omega, args, kwargs)

    def _run_model(self, omega: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.tap is not None and self.head_path is not None:
            self.tap.move_to(self.module.get_submodule(self.head_path))
            return self.original(*args, **kwargs)
        output = self.original(*args, **kwargs)
        if not omega:
            return output
        if isinstance(output, Tensor | tuple | list):
            return _with_main_output(output, self._gated_states(main_output(output), omega))
        if isinstance(output, dict):
            hidden_states = [key for key in HIDDEN_STATE_KEYS if key in output]
            for key in [*hidden_states[:1], "pooler_output"]:
                if key in output:
                    output[key] = self._gated_states(output[key], omega)
        return output

    def _gated_states(self, states: Tensor, omega: dict[str, Tensor]) -> Tensor:
        if states.ndim != 4:
            return self.gated_embedding(states, omega)
        channels_last = states.movedim(1, -1)  # CLAP's are [batch, channels, frequency, time]
        return self.gated_embedding(channels_last, omega).movedim(-1, 1)

    def gated_embedding(self, embedding: Tensor, omega: dict[str, Tensor]) -> Tensor:
        """Gate the embedding, with the depths of the model's call that is under way."""
        call = None if self.reader is None else open_recording(self.reader)
        if not isinstance(call, _GatedCall):
            return self.gated(embedding, omega, embedding)
        depths = call.by_depth() if call.depths else None
        return self.gated(embedding, call.omega, embedding, 0, depths)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EmbeddingHook":
        """A copy of the head alone, as peft makes one, must not take the whole model along."""
        if id(self.module) not in memo:
            return self
        duplicate = copy.copy(self)
        memo[id(self)] = duplicate
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


class HeadTap(Override):
    """Stands before the task head. It gates the head's input, and offers the result to `embed`."""

    hook: EmbeddingHook | None = None

    def move_to(self, head: nn.Module) -> None:
        """Follow a head that the user or peft has replaced."""
        if head is not self.module:
            self.remove()
            self.module = head
            self.active = True
            self.install()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        embedding = first_tensor(args, kwargs)
        if self.hook is not None and self.hook.tap is self:
            gated = self.hook.gated_embedding(embedding, self.hook.omega())
            args, kwargs = _replaced(args, kwargs, embedding, gated)
            embedding = gated
        offer_embedding(embedding)
        return self.original(*args, **kwargs)


def _replaced(
    args: tuple[Any, ...], kwargs: dict[str, Any], old: Tensor, new: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments with `new` wherever `old` was."""
    new_args = tuple(new if value is old else value for value in args)
    new_kwargs = {name: new if value is old else value for name, value in kwargs.items()}
    return new_args, new_kwargs


def _with_main_output(output: Any, states: Tensor) -> Any:
    """Return a module's output, in its own type, with `states` in the first position."""
    if isinstance(output, Tensor):
        return states
    parts = (states, *output[1:])
    if hasattr(output, "_fields"):  # a named tuple
        return type(output)(*parts)
    return type(output)(parts)


class DenseForBackward:
    """Keeps an nn.TransformerEncoder off its fast path while a gate needs gradients.

    The encoder sees only its own frozen weights. It would pack a padded batch into a nested tensor,
    which has no backward pass.
    """

    def __init__(self, encoder: nn.TransformerEncoder, dial: Dial) -> None:
        self.dial = dial
        self.handle = encoder.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or encoder.layers[0].training:
            return None
        names = ("src", "mask", "src_key_padding_mask", "is_causal")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        tokens = arguments["src"]
        is_padded = arguments.get("src_key_padding_mask") is not None
        if not is_padded or tokens.requires_grad or not self.dial.turned_on():
            return None
        return (), arguments | {"src": tokens.detach().requires_grad_()}


class _HeadInput(threading.local):
    def __init__(self) -> None:
        self.offered: list[Tensor] | None = None
        self.states_shape: torch.Size | None = None  # of a sequence-first block's output


head_input = _HeadInput()
"""Where `embed` waits for the head's input. On the model itself, that tensor would break deepcopy."""


def offer_embedding(embedding: Tensor) -> None:
    """Hand `embedding` to an `embed` call that is waiting in this thread. The last offer counts."""
    if head_input.offered is not None:
        head_input.offered.append(embedding)
