"""A model together with its front end and labels."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ..alphabet import Alphabet
from ..errors import InputError
from .frontend import Frontend


@dataclass(frozen=True)
class Backbone:
    """`model(frontend(waveforms))` gives logits in the order of `labels`, or embeddings when `labels` is empty."""

    frontend: Frontend
    model: nn.Module
    labels: list[str]
    head_is_trained: bool
    pretrained: bool
    name: str | None = None
    revision: str | None = None
    """The commit that was loaded, for a model from the hub."""
    alphabet: Alphabet | None = None
    """Of a speech recogniser, whose logits are `[batch, frames, symbols]`."""


def checked_labels(labels: Sequence[str] | None) -> list[str]:
    if isinstance(labels, str):
        raise InputError(f"labels is the single string {labels!r}. Give a list with one name for each class.")
    names = [] if labels is None else list(labels)
    if not all(isinstance(name, str) for name in names):
        raise InputError("Labels must be text. Give [str(label) for label in labels].")
    if len(set(names)) < len(names):
        raise InputError("Some labels occur twice. Give each class a name of its own.")
    return names
