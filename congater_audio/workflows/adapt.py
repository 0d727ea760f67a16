"""`adapt`, which gives a model a dial for a new recorder."""

import warnings
from dataclasses import replace
from typing import Any

from torch import nn

from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary, WindowLoader, manifest_behind
from ..data.manifest import Manifest
from ..data.report import quoted
from ..errors import InputError
from ..methods.adaptation import adapting
from ..runtime.batches import Loader
from .corpus import task_keywords
from .known_clips import remember_adaptation, with_known_splits
from .own_model import as_classifier, columns_for_head, gives_tags
from .reading import Reading, is_loader, read_for_model, refuse_reading_keywords

# A recorder's own character is well known from this many windows, and more would only cost time.
_MOST_NEW_WINDOWS = 512
# The training's covariances need several times as many clips as the embedding has dimensions.
_MOST_TRAINING_WINDOWS = 2048


def adapt(
    model: nn.Module, data: Any, train_loader: Any = None, *, name: str, labels: Any = None, **options: Any
) -> None:
    """Add the dial `name` for a new recorder, and set it to 1.

    A closing sentence says what the dial gained. Adapting again under the same name replaces the dial. The model
    remembers the clips, and never scores them as held out.

    A model that was fitted without labels, or that transcribes, gets an equaliser instead. That dial cannot tell its
    recorder's clips from others, so it starts at 0.

    Args:
        model: A wrapped model whose gates have been fitted, or an `AudioClassifier`.
        data: The new recorder's clips: audio files, `Segment`s, or whatever `fit` takes. All of them are used, whatever
            their split, and a minute of varied sounds is enough. A file that cannot be read is skipped with a warning.
            Labels are used where the data has some.
        train_loader: The training data, in any of those forms. It is needed only for gates that were stored without
            the statistics of their training.
        name: The new dial's name.
        labels: For each clip a class, a list of tags, a number or None. They replace the data's own labels.
        options: The keywords of `fit` on reading data, on the task and on the hardware. `label=None` ignores labels.
    """
    if is_loader(data):
        refuse_reading_keywords(options, labels=labels)
        adapting.adapt(model, data, train_loader, name=name, **options)
        loaded_clips = manifest_behind(data)
        if loaded_clips is not None:
            remember_adaptation(model, loaded_clips)
        return

    adapting.check_name(model, name)
    reading, options = Reading.from_keywords(options)
    manifest = _read_new_clips(model, data, labels, reading)
    classifier = as_classifier(model, manifest, reading.feature_extractor)
    labels_were_asked_for = labels is not None or bool(reading.columns.get("label"))
    manifest = _with_usable_labels(manifest, classifier, refuse_unknown=labels_were_asked_for).readable()
    for problem in manifest.skipped:
        warnings.warn(f"Skipped: {problem}", stacklevel=2)
    if not len(manifest):
        raise InputError("There is no audio that can be read. Give the new recorder's clips, their folder or a table.")

    loader = _windows(classifier, manifest, _MOST_NEW_WINDOWS)
    task = task_keywords(manifest)
    if train_loader is not None and not is_loader(train_loader):
        train = _read_training_clips(classifier, train_loader)
        train_loader = _windows(classifier, train, _MOST_TRAINING_WINDOWS)
        task = task_keywords(train if train.has_labels else manifest)
    options = task | options
    adapting.adapt(classifier, loader, train_loader, name=name, **options)
    remember_adaptation(model, manifest)


def _read_new_clips(model: nn.Module, data: Any, labels: Any, reading: Reading) -> Manifest:
    if not isinstance(data, Manifest):
        # A new recorder's files need not be named as the training's were, and transcripts are not used.
        reading = replace(reading, columns={"pattern": None, "text": None, **reading.columns})
    manifest = read_for_model(model, data, (), reading, optional=["label"], skip_bad_rows=True)
    if labels is None:
        return manifest
    # Data without a column of labels has not said what kind they are.
    manifest = replace(manifest, multi_label=bool(manifest.multi_label or reading.multi_label or gives_tags(model)))
    return manifest.with_labels(labels, regression=columns_for_head(model).regression)


def _read_training_clips(classifier: AudioClassifier, data: Any) -> Manifest:
    manifest = read_for_model(classifier, data, (), Reading(), optional=["label"])
    if manifest.split_was_made:
        manifest = with_known_splits(manifest, classifier)
    if "train" in manifest.splits:
        manifest = manifest.select("train")
    return _with_usable_labels(manifest, classifier, refuse_unknown=False)


def _with_usable_labels(manifest: Manifest, classifier: AudioClassifier, *, refuse_unknown: bool) -> Manifest:
    """A clip whose label the model does not know counts as unlabelled, unless the caller asked for that label."""
    manifest, unknown = manifest.with_known_labels(classifier.labels)
    if len(unknown):
        problem = f"The model does not know the labels {quoted(unknown.unique())}, only {quoted(classifier.labels)}."
        if refuse_unknown:
            raise InputError(problem)
        warnings.warn(f"{problem} Those clips count as unlabelled.", stacklevel=3)
    return manifest


def _windows(classifier: AudioClassifier, manifest: Manifest, most_windows: int) -> Loader:
    labels = classifier.labels if manifest.has_labels else []
    return WindowLoader(
        manifest, Vocabulary.of(manifest, labels), classifier.sample_rate, classifier.window_samples, most_windows
    )
