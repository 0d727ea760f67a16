"""A user's own model as an `AudioClassifier`: its front end, its task, and the names of its classes."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import confusion_matrix
from torch import nn

from ..backbones.head_matching import NUMBERS, TAGS, head_labels
from ..backbones.loading import frontend_of
from ..classifier import AudioClassifier
from ..data.columns import Columns
from ..data.manifest import Manifest
from ..data.report import quoted
from ..data.tags import each_label
from ..errors import InputError
from ..hooks.discovery import find_head
from ..wrapper.controls import controller_of, is_wrapped
from ..wrapper.embedding import core_of
from ..wrapper.taps import cleans_frames

# The sorted order of classes is tried on this many clips. It is refused if another order gains this much accuracy,
# which is several times the noise of such a sample.
_CLIPS_TO_TRY_ORDER = 100
_GAIN_OF_ANOTHER_ORDER = 0.25


def columns_for_head(model: nn.Module) -> Columns:
    """Return the usual columns for the task that the model's head does."""
    if isinstance(model, AudioClassifier):
        if not model.labels:
            return Columns(label=None)
        return Columns(regression=model.regression)
    problem_type = _problem_type(model)
    if problem_type is None:
        return Columns(regression=_output_count(model) == 1)
    return Columns(regression=problem_type == NUMBERS)


def is_bare_encoder(model: nn.Module) -> bool:
    """Tell whether this is a user's model without a head. It needs no labels, but its gates keep any that it gets."""
    return not isinstance(model, AudioClassifier) and _output_count(model) == 0


def gives_tags(model: nn.Module) -> bool | None:
    """Tell whether the model's head gives tags, or return None if the model does not say."""
    if isinstance(model, AudioClassifier):
        return model.multi_label
    problem_type = _problem_type(model)
    return None if problem_type is None else problem_type == TAGS


def labels_in(manifest: Manifest) -> list[str]:
    """Return the sorted classes or tags of all splits, or the name of the number to predict."""
    if manifest.regression:
        return [manifest.numeric["label"]]
    return sorted(each_label(manifest.table["label"], manifest.multi_label).unique())


def as_classifier(model: nn.Module, manifest: Manifest, feature_extractor: Any = None) -> AudioClassifier:
    """Put a front end before the model, and name its outputs as the manifest spells them.

    The model is shared and not copied, so whatever is fitted on the classifier is fitted on the model.
    """
    if isinstance(model, AudioClassifier):
        if feature_extractor is not None:
            raise InputError("An AudioClassifier has its own front end. Leave out feature_extractor=.")
        return model
    classifier = AudioClassifier(
        frontend_of(model, feature_extractor),
        model,
        None,
        multi_label=manifest.multi_label,
        regression=manifest.regression,
        on_frames=cleans_frames(model),
    )
    if _output_count(model):
        classifier.labels = _output_names(classifier, manifest)
    return classifier


def name_new_outputs(model: nn.Module, manifest: Manifest) -> None:
    """Give a head that is about to learn the manifest's classes their names, unless it has names of its own."""
    labels = labels_in(manifest)
    if isinstance(model, AudioClassifier) or _own_names(model) is not None or _are_codes(labels):
        return
    if len(labels) == _output_count(model):
        _set_own_names(model, labels)


def _output_names(classifier: AudioClassifier, manifest: Manifest) -> list[str]:
    model = classifier.backbone
    labels = labels_in(manifest)
    own_names = _own_names(model)
    placeholders = [f"LABEL_{code}" for code in range(_output_count(model))]
    if not manifest.has_labels:
        return own_names or placeholders
    if own_names is None and not manifest.regression and not _are_codes(labels):
        _assume_sorted_order(classifier, manifest, labels)
        return labels
    head = SimpleNamespace(id2label=dict(enumerate(own_names or placeholders)), problem_type=_problem_type(model))
    if head.problem_type is None and manifest.multi_label:
        head.problem_type = TAGS  # the caller said so
    names = head_labels(head, labels, multi_label=manifest.multi_label, regression=manifest.regression)
    return names or own_names or placeholders


def _assume_sorted_order(classifier: AudioClassifier, manifest: Manifest, labels: list[str]) -> None:
    """A head that names no classes is taken to have the sorted ones, as all heads that this package trains do."""
    model = classifier.backbone
    advice = "Say which output is which class, as in model.label2id = {'dog': 0, 'rain': 1}."
    if len(labels) != _output_count(model):
        raise InputError(
            f"The model's {_output_count(model)} outputs have no names, and the data has {len(labels)} labels: "
            f"{quoted(labels)}. {advice}"
        )
    if not manifest.multi_label and _prefers_another_order(classifier, manifest, labels):
        raise InputError(
            f"The model's outputs have no names, and its answers do not fit the sorted labels {quoted(labels)}. "
            + advice
        )
    _set_own_names(model, labels)


def _prefers_another_order(classifier: AudioClassifier, manifest: Manifest, labels: list[str]) -> bool:
    labelled = manifest.table[manifest.table["label"] != ""]
    rows = labelled.sample(min(len(labelled), _CLIPS_TO_TRY_ORDER), random_state=0).index
    sample = manifest.take(rows).readable()
    if not len(sample):
        return False
    trial = AudioClassifier(classifier.frontend, classifier.backbone, labels)
    answers = [prediction.label for prediction in trial.predict(sample.recordings())]
    confusion = confusion_matrix(sample.table["label"], answers, labels=labels)
    best_order = linear_sum_assignment(confusion, maximize=True)
    gain = (confusion[best_order].sum() - np.trace(confusion)) / len(sample)
    return bool(gain >= _GAIN_OF_ANOTHER_ORDER)


def _own_names(model: nn.Module) -> list[str] | None:
    """Read the names from `label2id`, of the model or of its configuration. Names like LABEL_0 are none."""
    core = core_of(model)
    config = getattr(core, "config", None)
    own_codes = getattr(core, "label2id", None)
    candidates = [own_codes, getattr(config, "label2id", None)]
    # A configuration may have been given only id2label, and its label2id then still holds the made-up names.
    candidates.append({name: code for code, name in (getattr(config, "id2label", None) or {}).items()})
    for label2id in filter(None, candidates):
        codes = {str(name): int(code) for name, code in label2id.items()}
        if all(name == f"LABEL_{code}" for name, code in codes.items()):
            continue
        if sorted(codes.values()) == list(range(_output_count(model))):
            return sorted(codes, key=codes.__getitem__)
        if label2id is own_codes:
            raise InputError(f"label2id must give a name to each of the model's {_output_count(model)} outputs.")
    return None


def _set_own_names(model: nn.Module, labels: list[str]) -> None:
    """Later data may hold only some of the classes, so their order has to stay with the model."""
    core = core_of(model)
    owner: Any = getattr(core, "config", core)
    owner.label2id = {label: code for code, label in enumerate(labels)}
    owner.id2label = dict(enumerate(labels))


def _are_codes(labels: list[str]) -> bool:
    return all(label.removeprefix("LABEL_").isdecimal() for label in labels)


def _problem_type(model: nn.Module) -> str | None:
    config = getattr(core_of(model), "config", None)
    return getattr(config, "problem_type", None)


def _output_count(model: nn.Module) -> int:
    """Count the outputs of the head's last linear layer. A model without a head has none."""
    core = core_of(model)
    head_path = controller_of(model).head_path if is_wrapped(model) else find_head(core, None)
    if head_path is None:
        return 0
    layers = [module for module in core.get_submodule(head_path).modules() if isinstance(module, nn.Linear)]
    return layers[-1].out_features if layers else 0
