"""A run on disk: run.json, the backbone's weights and the gates, enough to rebuild a classifier offline."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from .backbones.descriptions import build_frontend, build_model, check_model, describe_frontend, describe_model
from .errors import InputError, MissingExtraError
from .files import JSON_SIGNATURE, FileSet, StrPath, locate_folder, read_json, read_tensors, write_json, write_tensors
from .hooks.weights import backbone_state, check_plain_weights
from .tasks.choice import READOUTS
from .wrapper.controls import controller_of, is_wrapped
from .wrapper.loading import load_gates
from .wrapper.saving import GATE_FILES, save_gates
from .wrapper.sharing import push_folder
from .wrapper.taps import cleans_frames

FORMAT_VERSION = 1
RUN_FILE, WEIGHTS_FILE, SPECTRA_FILE = "run.json", "model.safetensors", "spectra.safetensors"
RUN_FILES = [RUN_FILE, WEIGHTS_FILE, SPECTRA_FILE, *GATE_FILES]
SPLIT_FILE = "split.csv"
RUN_SET = FileSet(RUN_FILE, JSON_SIGNATURE, members=tuple(RUN_FILES[1:]))
SPLIT_WAS_MADE = "split_was_made"
"""The key in a run's metadata that says that its folder also lists the clips of each split."""
CURVE = "measured_curve"
"""The key of the sweep that its training ended with."""

Built = TypeVar("Built")


def write_run(folder: StrPath, run: Any, metadata: dict[str, Any] | None = None) -> None:
    """Check that a classifier can be read back, then write it; run.json comes last and marks it as complete."""
    backbone = getattr(run.backbone, "_orig_mod", run.backbone)  # torch.compile's wrapper
    check_plain_weights(backbone)
    content = {
        "format_version": FORMAT_VERSION,
        "task": run.task,
        "labels": run.labels,
        "window_seconds": run.window_seconds,
        "gated": is_wrapped(backbone),
        "spectra": run.training_spectra is not None,
        **run.readout.stored(),
        "on_frames": cleans_frames(run),
        "frontend": describe_frontend(run.frontend),
        "model": describe_model(backbone),
        "metadata": run.metadata if metadata is None else metadata,
    }
    try:
        content = json.loads(json.dumps(content))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The run's metadata is not JSON ({error}). Keep to text, numbers, lists and dicts."
        ) from error
    state = backbone_state(backbone)
    try:
        build_frontend(content["frontend"])
        check_model(content["model"], state)
        _check_label_count(backbone, run.labels)
    except InputError as error:
        raise InputError(
            f"This classifier could not be loaded again, so it was not saved. {error} Merge any LoRA and undo "
            "changes to its modules, or store the model yourself and its gates with save_gates."
        ) from error
    with RUN_SET.writing(folder) as scratch:
        write_tensors(scratch / WEIGHTS_FILE, state)
        if content["spectra"]:
            write_tensors(scratch / SPECTRA_FILE, run.training_spectra)
        if split_csv := getattr(run, "split_csv", None):
            (scratch / SPLIT_FILE).write_text(split_csv, encoding="utf-8", newline="")
        if content["gated"]:
            save_gates(backbone, scratch, head=False)
        write_json(scratch / RUN_FILE, content)


def push_run(repo_id: str, run: Any, sweep: Any, *, private: bool | None, token: str | None) -> str:
    from .wrapper.model_card import Curve, model_card  # the hub's client is slow to import

    # The list of a split that training made names the user's files, and stays at home.
    metadata = {name: value for name, value in run.metadata.items() if name != SPLIT_WAS_MADE}
    origin, stored = run.metadata.get("backbone"), run.metadata.get(CURVE)
    origin = origin if isinstance(origin, dict) else {"name": origin and str(origin)}
    card = model_card(
        repo_id,
        usage=f"from congater_audio import AudioClassifier\n\nmodel = AudioClassifier.from_pretrained({repo_id!r})",
        omega=controller_of(run.backbone).dial.shared.omega if is_wrapped(run.backbone) else {},
        backbone=origin.get("name"),
        revision=origin.get("revision"),
        curve=Curve.of(sweep) if sweep is not None else Curve(**stored) if stored else None,
        labels=run.labels,
    )
    return push_folder(repo_id, lambda folder: write_run(folder, run, metadata), card, private=private, token=token)


def read_run(run_or_hub_id: StrPath, build: Callable[..., Built], *, revision: str | None = None) -> Built:
    """`build` is a classifier's constructor, whose refusals count as damage to run.json too."""
    folder = locate_folder(run_or_hub_id, RUN_FILES, revision=revision)
    content = read_json(folder / RUN_FILE, newest_version=FORMAT_VERSION)
    state = read_tensors(folder / WEIGHTS_FILE)
    spectra = read_tensors(folder / SPECTRA_FILE) if content.get("spectra") else None
    try:
        if content["task"] not in READOUTS:
            raise InputError(f"Its task is {content['task']!r}, not one of {', '.join(READOUTS)}.")
        frontend, backbone = build_frontend(content["frontend"]), build_model(content["model"], state)
        _check_label_count(backbone, content["labels"])
        options = {name: content[name] for name in ("window_seconds", "metadata")}
        options |= READOUTS[content["task"]].classifier_options(content)
        built = build(frontend, backbone, content["labels"], on_frames=bool(content.get("on_frames")), **options)
        vars(built)["training_spectra"], gated = spectra, content["gated"]
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:  # a wrong value can fail anywhere in a constructor, with any type
        cause = str(error) if isinstance(error, InputError) else f"It is damaged ({error!r})."
        raise InputError(f"{folder / RUN_FILE} cannot be used. {cause} Copy or save the run again.") from error
    if gated:
        load_gates(backbone, folder)
    if (folder / SPLIT_FILE).is_file():
        vars(built)["split_csv"] = (folder / SPLIT_FILE).read_bytes().decode()
    return built


def _check_label_count(backbone: Any, labels: list[str]) -> None:
    outputs = backbone.num_classes if hasattr(backbone, "num_classes") else backbone.config.num_labels
    if labels and len(labels) != outputs:
        raise InputError(f"It has {len(labels)} labels for a head with {outputs} outputs.")
