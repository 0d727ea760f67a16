"""A run as one ONNX file, which is compared with PyTorch before it is put in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..classifier import AudioClassifier
from ..errors import InputError, explanation, needs_extra
from ..files import StrPath, atomic_path, expanded
from ..wrapper.embedding import embed
from ..wrapper.export import OnnxSignature, export_onnx

# A wrong graph is off by far more. Rounding alone stays near 1e-5, and grows with a model's depth and activations.
TOLERANCE = 1e-3
_LONGEST_TRIAL_SECONDS = 30
_NOT_WRITTEN = "so nothing was written. Upgrade torch, onnxscript and onnxruntime, or serve this run with PyTorch."


@dataclass(frozen=True)
class ExportSummary:
    """What `export_run` wrote.

    `input` is "waveforms", or "features" where the front end is not torch code and so stays outside the file.
    `input_shape` has names for the axes that may vary. `largest_difference` is that from PyTorch's outputs.
    """

    path: Path
    input: str
    input_shape: list[int | str]
    omega_inputs: dict[str, str]
    outputs: list[str]
    sample_rate: int
    size_bytes: int
    largest_difference: float
    fixed_omega: dict[str, float] | None = None


def export_run(
    run: StrPath, path: StrPath, *, merge: bool = False, omega: Mapping[str, float] | None = None
) -> ExportSummary:
    """Export the run in a folder or under a hub id to `path`, with each domain's ω as an input unless `merge` fixes it.

    `omega` replaces the run's stored values.
    """
    with needs_extra("export"):
        import onnxruntime

        from ..wrapper.padded_frame import drop_padded_frame

    target = expanded(path)
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name the file to write, such as {target / 'model.onnx'}.")
    if target.exists() and target.suffix.lower() != ".onnx" and not _is_onnx(target):
        raise InputError(f"{target} is no ONNX model, and the export would replace it. Name another file.")
    clf = AudioClassifier.from_pretrained(run)
    clf.set_omega(omega)
    if merge and not any(clf.get_omega().values()) and not omega:
        domain = next(iter(clf.get_omega()))
        raise InputError(f"This run is stored at ω = 0, so merging would leave no gate. Give --omega {domain}=1.")
    takes_waveforms = bool(clf.frontend.exportable)
    input_name = "waveforms" if takes_waveforms else "features"
    clips = _trial_clips(clf)
    frontend: Any = clf.frontend
    inputs = clips if takes_waveforms else [frontend.extract(x)[frontend.extractor.model_input_names[0]] for x in clips]
    varies = len({batch.shape[1] for batch in inputs}) > 1
    with atomic_path(target) as scratch:
        signature = export_onnx(
            clf if takes_waveforms else clf.backbone,
            inputs[0],
            scratch,
            metadata=_metadata(clf, input_name),
            input_names=[input_name],
            dynamic_axes={input_name: {1: "samples" if takes_waveforms else "whole_frames"}} if varies else None,
            with_embedding=True,
            merge=merge,
        )
        if not takes_waveforms and frontend.model_type == "wav2vec2-bert":
            drop_padded_frame(scratch, bands=frontend.extractor.num_mel_bins, padding=frontend.extractor.padding_value)
        session = onnxruntime.InferenceSession(scratch.read_bytes(), providers=["CPUExecutionProvider"])
        difference = _largest_difference(clf, session, signature, list(zip(clips, inputs, strict=True)))
    return ExportSummary(
        path=target,
        input=input_name,
        input_shape=session.get_inputs()[0].shape,
        omega_inputs=signature.omega_inputs,
        outputs=signature.outputs,
        sample_rate=clf.sample_rate,
        size_bytes=target.stat().st_size,
        largest_difference=difference,
        fixed_omega=clf.get_omega() if merge else None,
    )


def _is_onnx(path: Path) -> bool:
    import onnx

    try:
        return onnx.load(path, format="protobuf", load_external_data=False).HasField("graph")
    except Exception:  # protobuf's, for anything else
        return False


def _trial_clips(clf: AudioClassifier) -> list[Tensor]:
    """Batches of noise that differ in size and length. The first is the example that the export traces."""
    usual = min(max(clf.sample_rate, 2 * clf.min_samples), clf.max_samples or 2**31)
    generator = torch.Generator().manual_seed(0)
    longest = clf.max_samples or _LONGEST_TRIAL_SECONDS * clf.sample_rate
    shorter, one_frame = max(usual * 5 // 8 + 1, clf.min_samples), clf.sample_rate // 100  # odd and even frames
    shapes = [(2, usual), (3, shorter), (1, min(shorter + one_frame, usual)), (1, clf.min_samples), (1, longest)]
    return [0.1 * torch.randn(shape, generator=generator) for shape in shapes]


def _metadata(clf: AudioClassifier, input_name: str) -> dict[str, Any]:
    metadata = {
        "input": input_name,
        "sample_rate": clf.sample_rate,
        "labels": clf.labels,
        "task": clf.task,
        "min_samples": clf.min_samples,
        "max_samples": clf.max_samples,
        "window_samples": clf.window_samples,
        **clf.readout.stored(),
    }
    if input_name == "features":
        extractor: Any = clf.frontend.extractor
        metadata["feature_extractor"] = extractor.to_json_string()
    return metadata


@torch.no_grad()
def _largest_difference(
    clf: AudioClassifier, session: Any, signature: OnnxSignature, trials: list[tuple[Tensor, Tensor]]
) -> float:
    domains = list(signature.omega_inputs)
    settings = [dict.fromkeys(domains, 0.0), {domain: 1 / (1 + rank) for rank, domain in enumerate(domains)}]
    largest = 0.0
    for (waveforms, model_input), omega in product(trials, settings if domains else [clf.get_omega()]):
        with clf.use_omega(omega):
            expected = dict(zip(("logits", "embedding"), embed(clf, waveforms), strict=True))
        feed = {name: torch.tensor(omega[domain]).numpy() for domain, name in signature.omega_inputs.items()}
        trial = f"{waveforms.shape[1]:,} samples at ω = {omega}"
        try:
            outputs = session.run(signature.outputs, {signature.inputs[0]: model_input.numpy(), **feed})
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"The exported model fails on {trial} ({explanation(error)}), {_NOT_WRITTEN}") from error
        for name, output in zip(signature.outputs, outputs, strict=True):
            difference = (torch.from_numpy(output) - expected[name]).abs().max().item()
            if not difference <= TOLERANCE * max(1.0, expected[name].abs().max().item()):
                raise InputError(
                    f"The exported {name} differ from PyTorch's by {difference:.2g} on {trial}, {_NOT_WRITTEN}"
                )
            largest = max(largest, difference)
    return largest
