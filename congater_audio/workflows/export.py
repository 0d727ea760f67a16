"""A classifier as one ONNX file, which is compared with PyTorch before it is put in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..classifier import AudioClassifier
from ..errors import InputError, explanation, needs_extra
from ..files import StrPath, atomic_path, check_output
from ..wrapper.embedding import embed
from ..wrapper.export import OnnxSignature, evaluating, export_onnx

# A wrong graph is off by far more. Rounding alone stays near 1e-5, and grows with a model's depth and activations.
TOLERANCE = 1e-3
# For a model that takes any length, this is the window in which `predict` reads long audio.
_LONGEST_TRIAL_SECONDS = 30
_NOT_WRITTEN = "so nothing was written. Upgrade torch, onnxscript and onnxruntime, or serve this run with PyTorch."


@dataclass(frozen=True)
class ExportSummary:
    """What `export_classifier` wrote.

    Attributes:
        path: The ONNX file.
        input: "waveforms", or "features" where the front end is not torch code and so stays outside the file.
        input_shape: The input's shape, with names for the axes that may vary.
        omega_inputs: The name of each domain's ω input. It is empty if the dials were merged.
        outputs: The names of the outputs.
        size_bytes: The file's size.
        largest_difference: How far the file's outputs were from PyTorch's at most.
    """

    path: Path
    input: str
    input_shape: list[int | str]
    omega_inputs: dict[str, str]
    outputs: list[str]
    size_bytes: int
    largest_difference: float


@dataclass(frozen=True)
class _Trial:
    """A batch of noise, and the same as the ONNX file takes it."""

    waveforms: Tensor
    onnx_input: Tensor


def export_classifier(classifier: AudioClassifier, path: StrPath, *, merge: bool = False) -> ExportSummary:
    """Write a classifier with its front end and labels as one ONNX file, and check that file against PyTorch.

    Each domain's ω is an input of the file, whose metadata holds the present values. With `merge`, those values are
    fixed instead. It needs the extra `export`.
    """
    with needs_extra("export"):
        import onnxruntime

        from ..wrapper.padded_frame import drop_padded_frame

    target = check_output(path, is_ours=_is_onnx)
    frontend: Any = classifier.frontend
    input_name = "waveforms" if frontend.exportable else "features"
    trials = _trials(classifier)
    dynamic_axes = None
    if len({trial.onnx_input.shape[1] for trial in trials}) > 1:
        dynamic_axes = {input_name: {1: "samples" if frontend.exportable else "whole_frames"}}

    with atomic_path(target) as scratch:
        signature = export_onnx(
            classifier if frontend.exportable else classifier.backbone,
            trials[0].onnx_input,
            scratch,
            metadata=_metadata(classifier, input_name),
            input_names=[input_name],
            dynamic_axes=dynamic_axes,
            with_embedding=True,
            merge=merge,
        )
        if not frontend.exportable and frontend.model_type == "wav2vec2-bert":
            drop_padded_frame(scratch, bands=frontend.extractor.num_mel_bins, padding=frontend.extractor.padding_value)
        session = onnxruntime.InferenceSession(scratch.read_bytes(), providers=["CPUExecutionProvider"])
        difference = _largest_difference(classifier, session, signature, trials)
    return ExportSummary(
        path=target,
        input=input_name,
        input_shape=session.get_inputs()[0].shape,
        omega_inputs=signature.omega_inputs,
        outputs=signature.outputs,
        size_bytes=target.stat().st_size,
        largest_difference=difference,
    )


def _is_onnx(path: Path) -> bool:
    import onnx

    try:
        return onnx.load(path, format="protobuf", load_external_data=False).HasField("graph")
    except Exception:  # protobuf raises errors of several kinds on another file
        return False


def _trials(classifier: AudioClassifier) -> list[_Trial]:
    """Make batches that differ in size and length. The first is the example that the export traces."""
    longest = classifier.max_samples or _LONGEST_TRIAL_SECONDS * classifier.sample_rate
    usual = min(max(classifier.sample_rate, 2 * classifier.min_samples), longest)
    shorter = max(usual * 5 // 8 + 1, classifier.min_samples)
    one_frame_more = min(shorter + classifier.sample_rate // 100, usual)  # so that odd and even frames are both tried
    shapes = [(2, usual), (3, shorter), (1, one_frame_more), (1, classifier.min_samples), (1, longest)]

    frontend: Any = classifier.frontend
    generator = torch.Generator().manual_seed(0)
    trials = []
    for shape in shapes:
        waveforms = 0.1 * torch.randn(shape, generator=generator)
        onnx_input = waveforms
        if not frontend.exportable:
            onnx_input = frontend.extract(waveforms)[frontend.extractor.model_input_names[0]]
        trials.append(_Trial(waveforms, onnx_input))
    return trials


def _metadata(classifier: AudioClassifier, input_name: str) -> dict[str, Any]:
    metadata = {
        "input": input_name,
        "sample_rate": classifier.sample_rate,
        "labels": classifier.labels,
        "task": classifier.task,
        "min_samples": classifier.min_samples,
        "max_samples": classifier.max_samples,
        "window_samples": classifier.window_samples,
        **classifier.readout.stored(),
    }
    if input_name == "features":
        extractor: Any = classifier.frontend.extractor
        metadata["feature_extractor"] = extractor.to_json_string()
    return metadata


def _largest_difference(
    classifier: AudioClassifier, session: Any, signature: OnnxSignature, trials: Sequence[_Trial]
) -> float:
    """Compare the file with PyTorch on every trial, with all dials off and with each at a value of its own."""
    domains = list(signature.omega_inputs)
    all_off = dict.fromkeys(domains, 0.0)
    all_different = {domain: 1 / (1 + rank) for rank, domain in enumerate(domains)}
    settings = [all_off, all_different] if domains else [classifier.get_omega()]
    differences = [
        _difference(classifier, session, signature, trial, omega) for trial, omega in product(trials, settings)
    ]
    return max(differences)


@torch.no_grad()
def _difference(
    classifier: AudioClassifier, session: Any, signature: OnnxSignature, trial: _Trial, omega: dict[str, float]
) -> float:
    with evaluating(classifier), classifier.use_omega(omega):
        logits, embedding = embed(classifier, trial.waveforms)
    expected = {"logits": logits, "embedding": embedding}

    inputs = {name: torch.tensor(omega[domain]).numpy() for domain, name in signature.omega_inputs.items()}
    inputs[signature.inputs[0]] = trial.onnx_input.numpy()
    where = f"{trial.waveforms.shape[1]:,} samples at ω = {omega}"
    try:
        outputs = session.run(signature.outputs, inputs)
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"The exported model fails on {where} ({explanation(error)}), {_NOT_WRITTEN}") from error

    largest = 0.0
    for name, output in zip(signature.outputs, outputs, strict=True):
        difference = (torch.from_numpy(output) - expected[name]).abs().max().item()
        allowed = TOLERANCE * max(1.0, expected[name].abs().max().item())
        if not difference <= allowed:  # also true of NaN
            raise InputError(
                f"The exported {name} differ from PyTorch's by {difference:.2g} on {where}, {_NOT_WRITTEN}"
            )
        largest = max(largest, difference)
    return largest
