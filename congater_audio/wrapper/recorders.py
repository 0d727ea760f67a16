"""Telling which of a model's adapted recorders a clip seems to be from."""

from collections.abc import Callable

from torch import Tensor, nn

from ..gates.depth import RecorderGate, recorder_shares
from ..hooks.depths import Recording
from ..hooks.places import EmbeddingHook
from .controls import controller_of, is_wrapped


def recorder_gates(model: nn.Module) -> dict[str, RecorderGate]:
    """Return the gates that recognise a recorder's clips, by the name of their dial."""
    placed = controller_of(model).placed() if is_wrapped(model) else []
    return {domain: gate for _, domain, gate in placed if isinstance(gate, RecorderGate)}


def with_recorder_shares(model: nn.Module, call: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """Make a call that runs the model on one batch, and return its result with each clip's shares.

    The shares are `[batch, 1 + recorders]`: the training's, and then those of `recorder_gates`.
    """
    gates = recorder_gates(model).values()
    hook = controller_of(model).hooks["embedding"]
    assert isinstance(hook, EmbeddingHook) and hook.reader is not None
    with Recording(hook.reader, range(hook.reader.count)) as recording:
        result = call()
    depths = recording.stacked()
    log_odds = [gate.log_odds(gate.centred(depths[:, list(gate.depths)])) for gate in gates]
    return result, recorder_shares(log_odds)
