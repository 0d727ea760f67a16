"""From a backbone's name to a model with its front end, and from a user's own model to its front end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError
from ..files import StrPath, expanded
from .backbone import Backbone, checked_labels
from .mel import PaSSTMel
from .passt import PaSST
from .passt_weights import CHECKPOINT_SUFFIXES, load_passt

_PASST_NAMES = ("passt", "passt-mini")


def load_backbone(
    name: StrPath,
    labels: Sequence[str] | None,
    *,
    multi_label: bool = False,
    revision: str | None = None,
    ctc: bool = False,
    regression: bool = False,
    new_head: bool = False,
) -> Backbone:
    """Load a backbone with a head for `labels`. It is in eval mode and not yet wrapped.

    A fine-tuned transformers classifier keeps its head, in its own order of labels, if that head plainly does the
    task. It gets a new head if it plainly does another. Where that cannot be told, it is refused.

    Args:
        name: "passt" (AudioSet weights), "passt-mini" (random weights), a PaSST checkpoint file, or the hub id or
            folder of a transformers audio model.
        labels: The names of the classes, tags or numbers. With None the model has no head and gives embeddings.
        multi_label: Whether the labels are tags.
        revision: A branch, tag or commit of a model on the hub.
        ctc: Load a speech recogniser, which keeps its own head and gives its `alphabet`.
        regression: Whether the labels name numbers to predict.
        new_head: Replace a fine-tuned classifier's head, whatever it knows.
    """
    is_passt = name in _PASST_NAMES or str(name).endswith(CHECKPOINT_SUFFIXES)
    if revision is not None and (is_passt or expanded(name).exists()):
        raise InputError(f"Only a model on the hub has revisions, and {name} is none. Leave the revision out.")
    label_names = checked_labels(labels)
    if ctc and (label_names or is_passt):
        raise InputError("Transcripts need a CTC model, such as facebook/wav2vec2-base-960h, and no labels.")
    if is_passt:
        return _load_passt_backbone(name, label_names)

    from . import transformers_loading  # transformers is an extra

    if ctc:
        return transformers_loading.load_recogniser(str(name), revision)
    return transformers_loading.load_classifier(
        str(name), revision, label_names, multi_label=multi_label, regression=regression, new_head=new_head
    )


def _load_passt_backbone(name: StrPath, labels: list[str]) -> Backbone:
    pretrained = name != "passt-mini"
    if pretrained:
        model = load_passt("audioset" if name == "passt" else name, len(labels))
    else:
        model = load_passt(None, len(labels), size="mini")
    return Backbone(PaSSTMel(), model, labels, head_is_trained=False, pretrained=pretrained, name=Path(name).name)


def frontend_of(model: nn.Module, feature_extractor: Any = None) -> nn.Module:
    """Return the front end that turns waveforms into this model's input.

    It pads a short clip as the model's feature extractor does. Given the first `max_samples` of a longer clip, it
    gives what the extractor gives for the whole, since the extractors of Whisper and AST drop the rest.

    Args:
        model: PaSST or a transformers audio model, which may be wrapped, compiled or inside peft. With a
            `feature_extractor` it can be any model.
        feature_extractor: A transformers feature extractor or processor, the folder or hub id of one, or a module
            with a `sample_rate` that maps waveforms to the model's input. By default PaSST gets its own front end,
            and a transformers model gets the one in the folder or hub repository that it was loaded from.
    """
    if isinstance(feature_extractor, nn.Module):
        return feature_extractor
    if feature_extractor is None and any(isinstance(module, PaSST) for module in model.modules()):
        return PaSSTMel()

    from .transformers_loading import transformers_frontend_of  # transformers is an extra

    return transformers_frontend_of(model, feature_extractor)
