"""Running any model on a dict batch, under a given ω."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import find_head, speech_encoder
from ..hooks.frozen import frozen_outputs_kept
from ..hooks.places import BlockHook
from ..tasks import Task
from ..tasks.choice import AUTO, TaskOptions, make_task
from ..wrapper.controls import controller_of, domains_of, is_wrapped
from ..wrapper.embedding import embed, listening_at, logits_of
from .batches import GROUP, USUAL_TARGETS, Batch, Loader, Transform, find_target, first_batch, to_device
from .clips import Clips, read_clips
from .hardware import Hardware, random_state_kept

Forward: TypeAlias = Callable[[Any, Batch], tuple[Tensor | None, Tensor]]
"""`forward(model, batch)` returns `(logits, embedding)`; the logits are None for a model without a head."""


class Outputs(NamedTuple):
    logits: Tensor | None
    embedding: Tensor


class Runner:
    """Moves a model to the hardware, and calls it through the user's `forward` or by matching keys to arguments."""

    def __init__(
        self,
        model: nn.Module,
        hardware: Hardware,
        example: Batch,
        annotations: Collection[Any],
        forward: Forward | None,
    ) -> None:
        self.model, self.hardware, self.forward, self.example = model.to(hardware.device), hardware, forward, example
        self.dial = controller_of(model).dial if is_wrapped(model) else None
        self.has_head = has_head(model)
        self.block: BlockHook | None = None
        """If set, the embedding is the time average of what leaves this gated block."""
        self.deviations = False
        """Whether those frames' standard deviations follow their average."""
        taken = {*annotations, *domains_of(model), GROUP, *USUAL_TARGETS}
        keys = [key for key, value in example.items() if key not in taken and isinstance(value, Tensor)]
        parameters = _parameters(model)
        self.named = [name for name in parameters if name in keys]
        # The signal itself is the only float tensor among masks, lengths and labels.
        floats = [key for key in keys if example[key].is_floating_point() and example[key].ndim > 1]
        self.main_input = next((key for key in (*self.named, *floats) if key in floats), None)
        self.positional = [] if any(key in floats for key in self.named) else floats
        self.needs_prompt = "decoder_input_ids" in parameters and "decoder_input_ids" not in self.named
        if forward is None:
            self._check(keys, parameters)
        with torch.no_grad(), training_mode(model, False):
            self.example_outputs = self(example)
        self.width = self.example_outputs.embedding.shape[1]

    def _check(self, keys: list[str], parameters: list[str]) -> None:
        name = type(self.model).__name__
        if type(self.model).forward is nn.Module.forward:
            raise InputError(f"{name} has no forward. Pass forward=lambda model, batch: (logits, embedding).")
        if len(self.positional) > 1 or not (self.positional or self.named):
            raise InputError(
                f"Cannot match the batch's inputs ({', '.join(keys) or 'none'}) to {name}'s arguments "
                f"({', '.join(parameters)}). Rename the keys, or pass forward=lambda model, batch: (logits, embedding)."
            )
        for key in keys:
            if key not in self.named and ("mask" in key or "length" in key):
                warnings.warn(
                    f"{name} takes no argument {key!r}, so padding is not masked. Rename the key or pass forward=.",
                    stacklevel=4,
                )

    def __call__(self, batch: Batch, omega: Mapping[str, float | Tensor] | None = None) -> Outputs:
        """Domains that `omega` does not name are off; without it the dial stays as it is."""
        turned: Any = nullcontext()
        if self.dial is not None and omega is not None:
            turned = self.dial.use({**dict.fromkeys(self.dial.domains, 0.0), **omega})
        listening: Any = nullcontext([]) if self.block is None else listening_at(self.block, deviations=self.deviations)
        with turned, listening as frames, self.hardware.autocast():
            logits, embedding = self._call(batch)
        if frames and self.block is not None:  # a user's forward pooled something else
            states = frames[-1].movedim(self.block.batch_axis, 0).flatten(1, -2)
            embedding = torch.cat([states.mean(1), *([states.std(1, correction=0)] if self.deviations else [])], 1)
        return Outputs(None if logits is None else logits.float(), embedding.float())

    def keeping_frozen_outputs(self) -> AbstractContextManager[None]:
        """For several passes over the same clips, in which no block of the wrapped model learns."""

        def trial() -> Tensor:
            with training_mode(self.model, False):
                return torch.cat([part.flatten() for part in self(self.example, {}) if part is not None])

        controller = controller_of(self.model)
        return frozen_outputs_kept(controller.model, controller.blocks, trial)

    def _call(self, batch: Batch) -> tuple[Tensor | None, Tensor]:
        if self.forward is None:
            arguments = (batch[key] for key in self.positional)
            named = {key: batch[key] for key in self.named}
            if self.needs_prompt:  # one token is the least that a decoder takes, and its answer is not used
                named["decoder_input_ids"] = (
                    batch[str(self.main_input)].new_zeros(len(batch[str(self.main_input)]), 1).long()
                )
            output, embedding = embed(self.model, *arguments, **named)
            return logits_of(output) if self.has_head else None, embedding
        result = self.forward(self.model, batch)
        if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[1], "ndim", None) == 2):
            raise InputError("forward= must return (logits, embedding), with an embedding shaped [batch, dim].")
        return result


def prepare(
    model: nn.Module,
    loader: Loader,
    domains: Sequence[str],
    options: TaskOptions,
    hardware: Hardware,
    forward: Forward | None = None,
    transform: Transform | None = None,
) -> tuple[Runner, Task, Clips]:
    """Check every target and domain code, and try the model on one batch."""
    with random_state_kept():
        moved = to_device(first_batch(loader), hardware.device)
        key = find_target(moved, options.target, needed=has_head(model))
        if options.target == AUTO and forward is None and key and speech_encoder(_core(model)) and moved[key].ndim > 1:
            key = None  # tokens for the decoder, which has no gates
        clips = read_clips(loader, key, domains, transform)
        batch = moved if transform is None else transform(moved)
        runner = Runner(model, hardware, batch, [key, *domains], forward)
    logits, embedding = runner.example_outputs
    for name in (key, *domains):
        if name is not None and name in batch and len(batch[name]) != len(embedding):
            raise InputError(
                f"The model gives {len(embedding)} embeddings for {len(batch[name])} clips. "
                "Pass a forward= that returns (logits, embedding) with one row a clip."
            )
    alphabet = getattr(model, "alphabet", None)
    return runner, make_task(key, clips.targets, logits, options, alphabet), clips


def has_head(model: nn.Module) -> bool:
    """A model without gates was never told its head, so it counts as having one unless that is an identity."""
    path = controller_of(model).head_path if is_wrapped(model) else find_head(model, None)
    if path is None:
        return not is_wrapped(model) and speech_encoder(model) is None
    return not isinstance(_core(model).get_submodule(path), nn.Identity)


def _core(model: nn.Module) -> nn.Module:
    return controller_of(model).model if is_wrapped(model) else model


def _parameters(model: nn.Module) -> list[str]:
    """The named arguments of `forward`, looking through wrappers that only pass theirs on."""
    for module in (model, *([controller_of(model).model] if is_wrapped(model) else [])):
        parameters = inspect.signature(type(module).forward).parameters.values()
        if names := [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]:
            return names
    return []


@contextmanager
def training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the model in train or eval mode, and afterwards each of its modules back as it was."""
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training
