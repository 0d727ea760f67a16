"""A model together with its front end and labels."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ..alphabet import Alphabet
from ..errors import InputError
from .frontend import Frontend


@dataclass(frozen=True)
class Backbone:
    """What `load_backbone` gives. `model(frontend(waveforms))` returns logits, or embeddings if there is no head.

    Attributes:
        frontend: Maps waveforms to the model's input.
        model: The transformer with its head.
        labels: One name for each logit. A speech recogniser and a model without a head have none.
        head_is_trained: Whether the head came with the weights. Otherwise it is random.
        pretrained: Whether the transformer's weights were loaded. Otherwise they are random.
        name: The hub id, or the name of the file or folder without its path.
        revision: The commit that was loaded, for a model from the hub.
        alphabet: The symbols of a speech recogniser, whose logits are `[batch, frames, symbols]`.
    """

    frontend: Frontend
    model: nn.Module
    labels: list[str]
    head_is_trained: bool
    pretrained: bool
    name: str | None = None
    revision: str | None = None
    alphabet: Alphabet | None = None


def checked_labels(labels: Sequence[str] | None) -> list[str]:
    """Return the labels as a list, which is empty for None. They must be distinct texts."""
    if labels is None:
        return []
    if isinstance(labels, str):
        raise InputError(f"labels is the single string {labels!r}. Give a list with one name for each class.")
    names = list(labels)
    if not all(isinstance(name, str) for name in names):
        raise InputError("Labels must be text. Give [str(label) for label in labels].")
    if len(set(names)) < len(names):
        raise InputError("Some labels occur twice. Give each class a name of its own.")
    return names
