"""A run on disk: run.json, the backbone's weights and the gates, which are enough to rebuild a classifier offline."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from .backbones.descriptions import build_frontend, build_model, check_model, describe_frontend, describe_model
from .errors import InputError, MissingExtraError
from .files import (
    JSON_SIGNATURE,
    FileSet,
    StrPath,
    expanded,
    locate_folder,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from .hooks.discovery import uncompiled
from .hooks.weights import backbone_state, check_plain_weights
from .tasks.choice import READOUTS
from .wrapper.controls import controller_of, is_wrapped
from .wrapper.loading import load_gates
from .wrapper.model_card import Curve, model_card
from .wrapper.saving import GATE_FILES, save_gates
from .wrapper.sharing import push_folder, training_data_withheld
from .wrapper.split_file import SPLIT_FILE, with_split
from .wrapper.taps import cleans_frames

FORMAT_VERSION = 1
"""That of run.json. The gates' files have a version of their own."""
RUN_FILE = "run.json"
WEIGHTS_FILE = "model.safetensors"
SPECTRA_FILE = "spectra.safetensors"
RUN_FILES = [RUN_FILE, WEIGHTS_FILE, SPECTRA_FILE, *GATE_FILES]
"""All that a run can hold."""
RUN_SET = FileSet(RUN_FILE, JSON_SIGNATURE, members=tuple(RUN_FILES[1:]))

CURVE = "measured_curve"
"""The key in a run's metadata of the sweep that its training ended with."""
# Up to version 0.3, this key in a run's metadata said that its folder has a split.csv.
_OLD_SPLIT_KEY = "split_was_made"

Classifier = TypeVar("Classifier")


def write_run(folder: StrPath, classifier: Any) -> None:
    """Write an `AudioClassifier` into a folder, after checking that it could be read back."""
    _write_run(expanded(folder), classifier, classifier.metadata, classifier.training_spectra)


def _write_run(folder: Path, classifier: Any, metadata: dict[str, Any], spectra: dict[str, Tensor] | None) -> None:
    backbone = uncompiled(classifier.backbone)
    check_plain_weights(backbone)
    gated = is_wrapped(backbone)
    content = _as_json(
        {
            "format_version": FORMAT_VERSION,
            "task": classifier.task,
            "labels": classifier.labels,
            "window_seconds": classifier.window_seconds,
            "gated": gated,
            "spectra": spectra is not None,
            **classifier.readout.stored(),
            "on_frames": cleans_frames(classifier),
            "frontend": describe_frontend(classifier.frontend),
            "model": describe_model(backbone),
            "metadata": metadata,
        }
    )
    weights = backbone_state(backbone)
    _check_loadable(content, backbone, weights)
    lists_clips = gated and bool(controller_of(backbone).known_clips)
    without_split = replace(RUN_SET, members=tuple(name for name in RUN_SET.members if name != SPLIT_FILE))
    with with_split(without_split, folder, will_write=lists_clips).writing(folder) as scratch:
        write_tensors(scratch / WEIGHTS_FILE, weights)
        if spectra is not None:
            write_tensors(scratch / SPECTRA_FILE, spectra)
        if gated:
            save_gates(backbone, scratch, head=False)  # the head is among the weights
        write_json(scratch / RUN_FILE, content)


def _as_json(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content as it will be read back, with lists for tuples and text for keys."""
    try:
        return json.loads(json.dumps(content))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The run's metadata is not JSON ({error}). Keep to text, numbers, lists and dicts."
        ) from error


def _check_loadable(content: dict[str, Any], backbone: Any, weights: dict[str, Tensor]) -> None:
    try:
        build_frontend(content["frontend"])
        check_model(content["model"], weights)
        _check_label_count(backbone, content["labels"])
    except InputError as error:
        raise InputError(
            f"This classifier could not be loaded again, so it was not saved. {error} Merge any LoRA and undo "
            "changes to its modules, or store the model yourself and its gates with save_gates."
        ) from error


def read_run(run_or_hub_id: StrPath, build: Callable[..., Classifier], *, revision: str | None = None) -> Classifier:
    """Read a run from a folder or the hub. `build` is the classifier's constructor."""
    folder = locate_folder(run_or_hub_id, RUN_FILES, revision=revision)
    content = read_json(folder / RUN_FILE, newest_version=FORMAT_VERSION)
    weights = read_tensors(folder / WEIGHTS_FILE)
    spectra = read_tensors(folder / SPECTRA_FILE) if content.get("spectra") else None
    try:
        classifier = _build_classifier(content, weights, build)
        gated = content["gated"]
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:  # a wrong value can fail anywhere in a constructor, with any type
        cause = str(error) if isinstance(error, InputError) else f"It is damaged ({error!r})."
        raise InputError(f"{folder / RUN_FILE} cannot be used. {cause} Copy or save the run again.") from error
    classifier.training_spectra = spectra
    if gated:
        load_gates(classifier.backbone, folder)
        if classifier.metadata.get(_OLD_SPLIT_KEY) and not controller_of(classifier).known_clips:
            warnings.warn(
                f"{folder} has lost its {SPLIT_FILE}, so its training clips would be scored as held out. "
                "Copy that file from the folder that the run was trained in.",
                stacklevel=3,
            )
    return classifier


def _build_classifier(content: dict[str, Any], weights: dict[str, Tensor], build: Callable[..., Any]) -> Any:
    task = content["task"]
    if task not in READOUTS:
        raise InputError(f"Its task is {task!r}, not one of {', '.join(READOUTS)}.")
    frontend = build_frontend(content["frontend"])
    backbone = build_model(content["model"], weights)
    _check_label_count(backbone, content["labels"])
    return build(
        frontend,
        backbone,
        content["labels"],
        window_seconds=content["window_seconds"],
        metadata=content["metadata"],
        on_frames=bool(content.get("on_frames")),  # version 0.1 has no such key
        **READOUTS[task].classifier_options(content),
    )


def _check_label_count(backbone: Any, labels: list[str]) -> None:
    outputs = backbone.num_classes if hasattr(backbone, "num_classes") else backbone.config.num_labels
    if labels and len(labels) != outputs:
        raise InputError(f"It has {len(labels)} labels for a head with {outputs} outputs.")


def push_run(
    repo_id: str, classifier: Any, sweep: Any, *, private: bool | None, token: str | None, with_statistics: bool = False
) -> str:
    """Upload a run with a model card, and return the commit's hash. The arguments are those of `push_gates`."""
    origin = classifier.metadata.get("backbone") or {}
    if not isinstance(origin, dict):  # a user's own entry may be only a name
        origin = {"name": str(origin)}
    card = model_card(
        repo_id,
        usage=f"from congater_audio import AudioClassifier\n\nmodel = AudioClassifier.from_pretrained({repo_id!r})",
        omega=controller_of(classifier).dial.shared.omega if is_wrapped(classifier) else {},
        backbone=origin.get("name"),
        revision=origin.get("revision"),
        curve=_curve_to_show(classifier, sweep),
        labels=classifier.labels,
    )

    def save(folder: Path) -> None:
        spectra = classifier.training_spectra if with_statistics else None
        with training_data_withheld(classifier, with_statistics=with_statistics):
            _write_run(folder, classifier, _public_metadata(classifier.metadata), spectra)

    return push_folder(repo_id, save, card, private=private, token=token)


def _curve_to_show(classifier: Any, sweep: Any) -> Curve | None:
    if sweep is not None:
        return Curve.of(sweep)
    if CURVE not in classifier.metadata:
        return None
    curve = Curve(**classifier.metadata[CURVE])
    if any(note.startswith("Measured on") for note in curve.notes):
        return curve
    # Version 0.3 stored its curves without saying this.
    return replace(curve, notes=["Measured on the valid clips, with linear probes only.", *curve.notes])


def _public_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Leave out what tells of the training clips. The edges of bins are values of a domain, such as people's ages."""
    public = {key: value for key, value in metadata.items() if key != _OLD_SPLIT_KEY}
    columns = metadata.get("columns")
    if isinstance(columns, Mapping) and columns.get("bins"):
        counts = {domain: _bin_count(bins) for domain, bins in columns["bins"].items()}
        public["columns"] = {**columns, "bins": counts}
    return public


def _bin_count(count_or_edges: Any) -> int:
    if isinstance(count_or_edges, int):
        return count_or_edges
    return len(count_or_edges) + 1
