"""What a wrapped model runs: a gate behind each block, and a tap in front of the head."""

import threading
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .dial import Dial
from .discovery import is_batch_first
from .layer import ConGaterLayer
from .override import Override, first_tensor

GATE_ATTRIBUTE = "congater"
Reads = Literal["output", "input"]


class GatedBlock(Override):
    def __init__(self, block: nn.Module, layer: ConGaterLayer, dial: Dial, reads: Reads) -> None:
        super().__init__(block)
        self._new_layer, self.dial, self.reads = layer, dial, reads
        self.batch_axis = 0 if is_batch_first(block) else 1

    @property
    def layer(self) -> ConGaterLayer:
        """Looked up each time, since peft's `modules_to_save` puts a copy in its place and trains that."""
        return getattr(self.module, GATE_ATTRIBUTE, self._new_layer)

    def install(self) -> None:
        self.module.add_module(GATE_ATTRIBUTE, self._new_layer)
        super().install()

    def remove(self) -> None:
        super().remove()
        delattr(self.module, GATE_ATTRIBUTE)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        strengths = self.dial.strengths()
        output = self.original(*args, **kwargs)
        if not strengths and not self.batch_axis:
            return output
        x = output if isinstance(output, Tensor) else output[0]
        if self.batch_axis and listener.heard is not None:
            listener.states_shape = x.shape
        if not strengths:
            return output
        source = x if self.reads == "output" else first_tensor(args, kwargs)
        if x.is_nested:
            gated = self._scale_nested(x, source, strengths)
        else:
            gated = self.layer.scale(x, strengths, source=source, batch_axis=self._batch_axis(x, strengths))
        if isinstance(output, Tensor):
            return gated
        parts = (gated, *output[1:])
        return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)

    def _batch_axis(self, x: Tensor, strengths: dict[str, Tensor]) -> int:
        """The axis that the attention module suggests, unless only the other one fits a per-sample ω."""
        other = 1 - self.batch_axis
        for strength in strengths.values():
            if strength.ndim == 1 and x.ndim == 3 and x.shape[self.batch_axis] != len(strength) == x.shape[other]:
                return other
        return self.batch_axis

    def _scale_nested(self, x: Tensor, source: Tensor, strengths: dict[str, Tensor]) -> Tensor:
        """nn.TransformerEncoder's fast path passes a padded batch as a nested tensor."""
        padded = self.layer.scale(x.to_padded_tensor(0.0), strengths, source=source.to_padded_tensor(0.0))
        return torch.nested.as_nested_tensor([row[: len(old)] for row, old in zip(padded, x.unbind(), strict=True)])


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
        if given.get("src_key_padding_mask") is None or given["src"].requires_grad or not self.dial.strengths():
            return None
        return (), given | {"src": given["src"].detach().requires_grad_()}


class _Listener(threading.local):
    def __init__(self) -> None:
        self.heard: list[Tensor] | None = None
        self.states_shape: torch.Size | None = None  # of a sequence-first block's output


listener = _Listener()
"""Where `embed` waits for the head's input. It is kept off the model, where a tensor would break deepcopy."""


def offer_embedding(embedding: Tensor) -> None:
    """Hand `embedding` to an `embed` call that is waiting in this thread, if any. The last offer counts."""
    if listener.heard is not None:
        listener.heard.append(embedding)


class HeadTap(Override):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        offer_embedding(first_tensor(args, kwargs))
        return self.original(*args, **kwargs)
