"""A wrapped model as an ONNX file whose ω values are inputs, so that one file serves every setting of the dial."""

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
    """Write a wrapped model, as it runs in eval mode, to one ONNX file with an input `omega_<domain>` for each domain.

    Its first output is `logits`, or `embedding` for a model that has none. The file cannot check that ω is in [0, 1].

    Args:
        example_inputs: The model's argument, a tuple of its arguments or a dict of its keyword arguments. Tensors
            become inputs of the file; anything else is fixed.
        metadata: Stored beside `domains`, `omega_inputs` and the current `omega`: text as it is, the rest as JSON.
        input_names: Names for the tensors, instead of those of the model's parameters.
        dynamic_axes: Axes other than the batch that may vary, as in `{"input_values": {1: "samples"}}`.
        batch_axis: The axis of every input that counts the batch, which may always vary.
        with_embedding: Also give the output `embedding`, as `embed` does.
        merge: Fix ω at its present values. The file then has no ω inputs, and no gates that are off.
    """
    with needs_extra("export"):
        import onnxscript  # noqa: F401

    dial = controller_of(model).dial
    _check_target(model, path)
    graph = _Graph(model, example_inputs, with_embedding, merge)
    names = list(graph.names if input_names is None else input_names)
    omega_inputs = {domain: f"omega_{domain}" for domain in (() if merge else dial.domains)}
    axes = _dynamic_axes(names, graph.examples, dynamic_axes or {}, batch_axis)
    omega_now = {name: float(value) for name, value in dial.current().omega.items()} if merge else dial.shared.omega
    stored = {"domains": dial.domains, "omega_inputs": omega_inputs, "omega": omega_now, **(metadata or {})}
    with explained("The metadata is not JSON", "Keep to text, numbers, lists and dicts."):
        properties = {key: value if isinstance(value, str) else json.dumps(value) for key, value in stored.items()}
    # The exporter takes an axis of size 1 for a constant. Copies also keep it from merging equal inputs.
    examples = [torch.cat([x, x], batch_axis) if x.shape[batch_axis] == 1 else x.clone() for x in graph.examples]
    omega = [torch.tensor(0.5, device=examples[0].device) for _ in omega_inputs]
    with evaluating(graph), torch.no_grad(), _quiet_exporter():
        outputs = list(graph.run(examples))
        _forget_rotary_tables(model)
        try:
            program = torch.onnx.export(
                graph,
                (examples, omega) if omega else (examples,),
                input_names=[*names, *omega_inputs.values()],
                output_names=outputs,
                dynamic_shapes=(axes, [{} for _ in omega]) if omega else (axes,),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise InputError(
                f"This {type(model).__name__} could not be exported ({cause}). Export the part of it that is torch "
                "code with no branches on its data, and name only axes that can really vary."
            ) from error
        finally:
            _forget_rotary_tables(model)
    assert program is not None
    program.model.metadata_props.update(properties)
    _tidy(program.model.graph)
    with atomic_path(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
    return OnnxSignature(names, omega_inputs, outputs)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode inside the block, and afterwards every module's own mode again."""
    in_training = [module for module in model.modules() if module.training]
    for module in in_training:
        module.training = False
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


class _Graph(nn.Module):
    """The model as a function of its tensor arguments and of ω."""

    def __init__(self, model: nn.Module, example_inputs: Any, with_embedding: bool, merge: bool) -> None:
        super().__init__()
        self.model, self.with_embedding = getattr(model, "_orig_mod", model), with_embedding
        self.fixed_omega = controller_of(model).dial.fixed() if merge else None
        given = example_inputs if isinstance(example_inputs, Mapping | tuple | list) else [example_inputs]
        arguments: dict[int | str, Any] = dict(given if isinstance(given, Mapping) else enumerate(given))
        self.slots = [slot for slot, value in arguments.items() if isinstance(value, Tensor) and value.ndim]
        if not self.slots:
            raise InputError("The example inputs hold no batch of tensors. Give a tensor, or a tuple or dict of them.")
        self.examples = tuple(arguments[slot] for slot in self.slots)
        self.fixed = {slot: None if slot in self.slots else value for slot, value in arguments.items()}
        parameters = inspect.signature(self.model.forward).parameters.values()
        positional = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        by_position = dict(enumerate(positional))
        self.names = [slot if isinstance(slot, str) else by_position.get(slot, f"input_{slot}") for slot in self.slots]

    def forward(self, tensors: list[Tensor], omega: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        dial = controller_of(self.model).dial
        on = dict(zip(dial.domains, omega, strict=True)) if self.fixed_omega is None else self.fixed_omega
        with dial.traced(on):
            return tuple(self.run(tensors).values())

    def run(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        arguments = self.fixed | dict(zip(self.slots, tensors, strict=True))
        args = [value for slot, value in arguments.items() if isinstance(slot, int)]
        kwargs = {slot: value for slot, value in arguments.items() if isinstance(slot, str)}
        output, embedding = embed(self.model, *args, **kwargs)
        logits = logits_of(output)
        if logits is None or logits is embedding:
            return {"embedding": embedding}
        return {"logits": logits, "embedding": embedding} if self.with_embedding else {"logits": logits}


def _forget_rotary_tables(model: nn.Module) -> None:
    """transformers' Conformers keep the table of their last call, which would enter the file at that one length."""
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
    names: list[str], examples: Sequence[Tensor], further: Mapping[str, Mapping[int, str]], batch_axis: int
) -> list[dict[int, str]]:
    if len(set(names)) != len(examples) or len(names) != len(examples):
        raise InputError(f"input_names is {names}. Give {len(examples)} different names, one for each example tensor.")
    if unknown := sorted(further.keys() - set(names)):
        raise InputError(f"dynamic_axes names {', '.join(unknown)}. The inputs are: {', '.join(names)}.")
    return [{batch_axis: "batch", **further.get(name, {})} for name in names]


def _tidy(graph: Any) -> None:
    inner = list(graph.initializers.values())
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
        inner += node.outputs
    # Inner values are named after their operator, so a table look-up's clashes with the output "embedding".
    public = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for value in inner:
        if public.get(value.name, value) is not value:
            value.name = f"{value.name}.inner"


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter remarks on its own deprecations and on operators that the model does not use."""
    with ExitStack() as restore, warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", message=".*axis name.*")
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
