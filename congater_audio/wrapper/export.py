"""A wrapped model as an ONNX file. The ω values are inputs, so one file serves the whole dial."""

import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, explained, needs_extra
from ..files import StrPath, atomic_path, expanded
from ..hooks.discovery import uncompiled
from .controls import controller_of
from .embedding import embed, logits_of

# One ONNX file is one protocol buffer, which ends at 2 GiB.
MAX_WEIGHT_BYTES = 2_000_000_000


@dataclass(frozen=True)
class OnnxSignature:
    """The names in an exported file. `omega_inputs` maps each domain to its input, a float32 scalar."""

    inputs: list[str]
    omega_inputs: dict[str, str]
    outputs: list[str]


def export_onnx(
    model: nn.Module,
    example_inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    path: StrPath,
    *,
    metadata: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    batch_axis: int = 0,
    with_embedding: bool = False,
    merge: bool = False,
) -> OnnxSignature:
    """Write a wrapped model, as it runs in eval mode, to one ONNX file.

    The file has an input `omega_<domain>` for each domain, and cannot check that it lies in [0, 1].
    Its first output is `logits`, or `embedding` for a model that has none.

    Args:
        example_inputs: The model's argument, a tuple of its arguments, or a dict of its keyword
            arguments. Tensors become inputs of the file, and anything else is fixed.
        metadata: Values to store beside `domains`, `omega_inputs` and the present `omega`. Text is
            stored as it is, and the rest as JSON.
        input_names: Names for the tensors. By default they are named as the model's arguments.
        dynamic_axes: Further axes that may vary, as in `{"input_values": {1: "samples"}}`.
        batch_axis: The axis of every input that counts the clips. It may always vary.
        with_embedding: Also give the output `embedding`, as `embed` does.
        merge: Fix ω at its present values. The file then has no inputs for ω, and leaves out the
            gates that are off.
    """
    with needs_extra("export"):
        import onnxscript  # noqa: F401

    dial = controller_of(model).dial
    _check_target(model, path)
    graph = _Graph(model, example_inputs, with_embedding, merge)
    names = list(graph.input_names if input_names is None else input_names)
    axes = _dynamic_axes(names, len(graph.examples), dynamic_axes or {}, batch_axis)
    if merge:
        omega_inputs = {}
        omega = {domain: float(value) for domain, value in dial.current().omega.items()}
    else:
        omega_inputs = {domain: f"omega_{domain}" for domain in dial.domains}
        omega = {domain: float(value) for domain, value in dial.shared.omega.items()}
    properties = _as_text({"domains": dial.domains, "omega_inputs": omega_inputs, "omega": omega, **(metadata or {})})

    examples = [_traceable(tensor, batch_axis) for tensor in graph.examples]
    with evaluating(graph), torch.no_grad(), _quiet_exporter():
        signature = OnnxSignature(names, omega_inputs, list(graph.outputs(examples)))
        program = _exported(graph, examples, axes, signature)
    program.model.metadata_props.update(properties)
    _tidy(program.model.graph)
    with atomic_path(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
    return signature


class _Graph(nn.Module):
    """The model as a function of its tensor arguments and of ω."""

    def __init__(self, model: nn.Module, example_inputs: Any, with_embedding: bool, merge: bool) -> None:
        super().__init__()
        self.model = uncompiled(model)
        self.with_embedding = with_embedding
        self.fixed_omega = controller_of(model).dial.fixed() if merge else None

        arguments = _by_slot(example_inputs)
        self.slots = [slot for slot, value in arguments.items() if isinstance(value, Tensor) and value.ndim]
        """The positions or keywords of the arguments that become inputs of the file."""
        if not self.slots:
            raise InputError("The example inputs hold no batch of tensors. Give a tensor, or a tuple or dict of them.")
        self.examples = tuple(arguments[slot] for slot in self.slots)
        self.fixed_arguments = arguments | dict.fromkeys(self.slots)
        self.input_names = [_argument_name(self.model, slot) for slot in self.slots]

    def forward(self, tensors: list[Tensor], omega: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        dial = controller_of(self.model).dial
        turned_on = self.fixed_omega
        if turned_on is None:
            turned_on = dict(zip(dial.domains, omega, strict=True))
        with dial.traced(turned_on):
            return tuple(self.outputs(tensors).values())

    def outputs(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Call the model, and return the file's outputs by name."""
        arguments = self.fixed_arguments | dict(zip(self.slots, tensors, strict=True))
        args = [value for slot, value in arguments.items() if isinstance(slot, int)]
        kwargs = {slot: value for slot, value in arguments.items() if isinstance(slot, str)}
        output, embedding = embed(self.model, *args, **kwargs)
        logits = logits_of(output)
        if logits is None or logits is embedding:
            return {"embedding": embedding}
        if self.with_embedding:
            return {"logits": logits, "embedding": embedding}
        return {"logits": logits}


def _by_slot(example_inputs: Any) -> dict[int | str, Any]:
    """Return the model's arguments by their position or keyword."""
    if isinstance(example_inputs, Mapping):
        return dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return dict(enumerate(example_inputs))
    return {0: example_inputs}


def _argument_name(model: nn.Module, slot: int | str) -> str:
    if isinstance(slot, str):
        return slot
    parameters = inspect.signature(model.forward).parameters.values()
    positional = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    if slot < len(positional):
        return positional[slot]
    return f"input_{slot}"


def _traceable(example: Tensor, batch_axis: int) -> Tensor:
    """Return a copy with at least two clips.

    The exporter takes an axis of size 1 for a constant, and one tensor given twice for one input.
    """
    if example.shape[batch_axis] == 1:
        return torch.cat([example, example], batch_axis)
    return example.clone()


def _exported(graph: _Graph, examples: list[Tensor], axes: list[dict[int, str]], signature: OnnxSignature) -> Any:
    arguments: tuple[Any, ...] = (examples,)
    dynamic_shapes: tuple[Any, ...] = (axes,)
    if signature.omega_inputs:
        any_omega = [torch.tensor(0.5, device=examples[0].device) for _ in signature.omega_inputs]
        arguments += (any_omega,)
        dynamic_shapes += ([{} for _ in any_omega],)
    _forget_rotary_tables(graph)
    try:
        return torch.onnx.export(
            graph,
            arguments,
            input_names=[*signature.inputs, *signature.omega_inputs.values()],
            output_names=signature.outputs,
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(
            f"This {type(graph.model).__name__} could not be exported ({cause}). Export the part of it that is "
            "torch code with no branches on its data, and name only axes that can really vary."
        ) from error
    finally:
        _forget_rotary_tables(graph)


def _forget_rotary_tables(model: nn.Module) -> None:
    """Conformers keep the table of their last call, which would fix the file to that length."""
    for module in model.modules():
        if "cached_rotary_positional_embedding" in vars(module):
            vars(module).update(cached_sequence_length=None, cached_rotary_positional_embedding=None)


def _check_target(model: nn.Module, path: StrPath) -> None:
    if expanded(path).is_dir():
        raise InputError(f"{path} is a folder. Name the file to write, such as model.onnx.")
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"This model's weights take {size / 1e9:.1f} GB, and one ONNX file holds {MAX_WEIGHT_BYTES / 1e9:.0f} GB. "
            "Cast it to half precision, or export a smaller backbone."
        )


def _dynamic_axes(
    names: list[str], input_count: int, further_axes: Mapping[str, Mapping[int, str]], batch_axis: int
) -> list[dict[int, str]]:
    """Return the axes that may vary in each input, having checked the inputs' names."""
    if len(names) != input_count or len(set(names)) != input_count:
        raise InputError(f"input_names is {names}. Give {input_count} different names, one for each example tensor.")
    unknown = sorted(further_axes.keys() - set(names))
    if unknown:
        raise InputError(f"dynamic_axes names {', '.join(unknown)}. The inputs are: {', '.join(names)}.")
    return [{batch_axis: "batch", **further_axes.get(name, {})} for name in names]


def _as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    with explained("The metadata is not JSON", "Keep to text, numbers, lists and dicts."):
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}


def _tidy(graph: Any) -> None:
    """Remove what tells of the exporting machine, and keep the public names unique."""
    inner_values = list(graph.initializers.values())
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with their paths
        inner_values += node.outputs
    # Inner values are named after their operator, so a table look-up clashes with
    # the output "embedding".
    public = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for value in inner_values:
        if value.name in public and public[value.name] is not value:
            value.name = f"{value.name}.inner"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards each of its modules back as it was."""
    in_training = [module for module in model.modules() if module.training]
    for module in in_training:
        module.training = False
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide the exporter's remarks on its own deprecations and on unused operators."""
    with ExitStack() as restore, warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", message=".*axis name.*")
        for name in ("torch.onnx", "onnxscript", "onnx_ir"):
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
