"""Pooling a model's depths while it runs.

Depth 0 is the first block's input, and depth i is the output of block i, behind its gates. A depth
is pooled to its mean and its standard deviation over a clip's real frames.

A `DepthReader` watches a model's blocks. While a `Recording` of that reader is open in a thread,
the blocks that run in the thread report to it. Otherwise watching costs next to nothing.
"""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .discovery import discover_blocks, is_batch_first
from .frames import Frames, argument_names, mask_for_frames, real_input
from .override import Override, first_tensor, main_output

# What timm, PaSST and AST call the learnt tokens that they put before the frames.
_LEADING_TOKENS = ("cls_token", "dist_token", "distillation_token", "reg_token")


class _OpenRecordings(threading.local):
    def __init__(self) -> None:
        self.recordings: tuple[Recording, ...] = ()


_open = _OpenRecordings()


class DepthReader:
    """Knows where a model's blocks are, and how their frames are laid out.

    `named_blocks` are those that the user named. They count where no transformer blocks are found.
    """

    def __init__(self, model: nn.Module, named_blocks: Collection[nn.Module] = ()) -> None:
        paths = discover_blocks(model)
        if not paths:
            paths = [path for path, module in model.named_modules() if module in named_blocks]
        self.model = model
        self.blocks = [model.get_submodule(path) for path in paths]
        self.batch_axes = [0 if is_batch_first(block) else 1 for block in self.blocks]
        self.argument_names = argument_names(model)
        self.encoder = _innermost_encoder(model, paths)
        self.leading_tokens = _count_leading_tokens(model)

    @property
    def count(self) -> int:
        """How many depths there are: one more than there are blocks, or none."""
        return len(self.blocks) + 1 if self.blocks else 0

    def check(self, depths: Sequence[int]) -> None:
        """Refuse depths that the model does not have."""
        if not all(isinstance(depth, int) and 0 <= depth < self.count for depth in depths):
            raise InputError(
                f"Cannot read the depths {list(depths)} of a model with {len(self.blocks)} blocks. "
                "Depth 0 is the first block's input, and depth i is the output of block i."
            )

    def watchers(self) -> list[Override]:
        """Return the overrides that report to this reader's recordings once they are installed."""
        watchers: list[Override] = [
            BlockWatcher(block, self, number) for number, block in enumerate(self.blocks, start=1)
        ]
        if self.encoder is not None:
            watchers.append(_CallWatcher(self.encoder, self))
        return watchers

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the blocks and the model's own call for a while."""
        watchers = [*self.watchers(), _CallWatcher(self.model, self)]
        for watcher in watchers:
            watcher.install()
        try:
            yield
        finally:
            for watcher in reversed(watchers):
                watcher.remove()

    def watch_with_hooks(self) -> None:
        """Watch the blocks for good.

        Unlike an override, torch's hooks also see the work of gates that are added later.
        """
        for number, block in enumerate(self.blocks, start=1):
            block.register_forward_pre_hook(partial(_before_block, self, number), with_kwargs=True)
            block.register_forward_hook(partial(_after_block, self, number))
        if self.encoder is not None:
            _CallWatcher(self.encoder, self).install()

    def recordings(self) -> list["Recording"]:
        """Return this reader's recordings that are open in this thread and want some depth."""
        return [opened for opened in _open.recordings if opened.reader is self and opened.depths]


class Recording:
    """Pools `depths` of the calls that this thread makes inside a `with` block."""

    def __init__(self, reader: DepthReader, depths: Sequence[int]) -> None:
        self.reader = reader
        self.depths = tuple(depths)
        # Gradient checkpointing drops or repeats what happens inside a block. So where gradients
        # may be wanted, states are held and pooled afterwards.
        self._pools_at_once = not torch.is_grad_enabled()
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._begin_call()

    def _begin_call(self) -> None:
        self._pooled: dict[int, Tensor] = {}
        self._held: dict[int, tuple[Tensor, int]] = {}
        self._latest: tuple[Tensor, int] | None = None
        self._widest = 0
        self._mask: Tensor | None = None
        self._mask_owner: nn.Module | None = None

    def __enter__(self) -> "Recording":
        _open.recordings = (*_open.recordings, self)
        return self

    def __exit__(self, *_: Any) -> None:
        _open.recordings = _open.recordings[:-1]

    def note_call(self, module: nn.Module, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Look for padding in a call on the way to the blocks. The innermost call knows best."""
        arguments = dict(zip(names, args, strict=False)) | kwargs
        mask = real_input(module, arguments)
        if mask is not None:
            self.note_mask(mask, module)

    def note_mask(self, mask: Tensor | None, owner: nn.Module | None = None) -> None:
        """Take a mask over the frames, or over the input of the module `owner`."""
        self._mask = mask
        self._mask_owner = owner

    def note_states(self, depth: int, states: Tensor, batch_axis: int) -> None:
        """Take the states of a depth.

        They also stand for any lower depth that is missing because LayerDrop skipped its block.
        """
        self._latest = (states, batch_axis)
        self._widest = max(self._widest, states.size(-1))
        for wanted in self.depths:
            if wanted > depth or wanted in self._pooled or wanted in self._held:
                continue
            if self._pools_at_once:
                self._pooled[wanted] = self._pool(states, batch_axis)
            else:
                self._held[wanted] = (states, batch_axis)

    def _pool(self, states: Tensor, batch_axis: int) -> Tensor:
        return self._frames(states, batch_axis).mean_and_deviation()

    def _frames(self, states: Tensor, batch_axis: int) -> Frames:
        if states.is_nested:
            return Frames.of_nested(states)
        if batch_axis == 1:
            states = states.transpose(0, 1)
        if states.ndim != 3:  # a grid becomes frames, and a vector becomes one frame
            states = states.unsqueeze(1).flatten(1, -2)
        leading_tokens = self.reader.leading_tokens
        if states.shape[1] <= leading_tokens:  # PaSST's last block computes no others
            return Frames(states)
        if leading_tokens:
            states = states[:, leading_tokens:]
        if self._mask is not None:
            frames = states.shape[1]
            self.note_mask(mask_for_frames(self._mask, frames, self._mask_owner, in_blocks=True))
        return Frames(states, self._mask)

    @property
    def has_states(self) -> bool:
        """Whether a block has run."""
        return self._latest is not None or bool(self._parts)

    def by_depth(self) -> dict[int, Tensor]:
        """Return `[batch, 2 * width]` for each depth: its means, then its deviations.

        Where blocks differ in width, zeros fill each half up to the widest.
        """
        if self._latest is None:
            raise InputError("None of the model's blocks ran, so its depths cannot be read.")
        by_depth = {}
        for depth in self.depths:
            pooled = self._pooled.get(depth)
            if pooled is None:
                pooled = self._pool(*self._held.get(depth, self._latest))
            if pooled.shape[2] < self._widest:
                pooled = F.pad(pooled, (0, self._widest - pooled.shape[2]))
            by_depth[depth] = pooled.flatten(1)
        return by_depth

    def stacked(self) -> Tensor:
        """Return `[batch, depths, 2 * width]`, in the batch's order even if it ran in parts."""
        if self._latest is not None or not self._parts:
            return torch.stack(list(self.by_depth().values()), dim=1)
        rows = torch.cat([rows for rows, _ in self._parts])
        pooled = torch.cat([pooled for _, pooled in self._parts])
        return pooled[rows.argsort()]

    def end_part(self, rows: Sequence[int] | Tensor) -> None:
        """Put aside what was pooled so far, as these rows of a larger batch."""
        if self._latest is not None:
            self._parts.append((torch.as_tensor(rows).cpu(), self.stacked()))
            self._begin_call()


def open_recording(reader: DepthReader) -> Recording | None:
    """Return the reader's innermost recording in this thread, if one is open."""
    for recording in reversed(_open.recordings):
        if recording.reader is reader:
            return recording
    return None


def offer_real_frames(mask: Tensor | None) -> None:
    """Say which of the frames that are about to enter the blocks are real, `[batch, frames]`."""
    for recording in _open.recordings:
        recording.note_mask(mask)


def end_part(rows: Sequence[int] | Tensor) -> None:
    """Say that the call that has just ended was for these rows of a larger batch."""
    for recording in _open.recordings:
        recording.end_part(rows)


def _before_block(
    reader: DepthReader, number: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    for recording in reader.recordings():
        recording.note_states(number - 1, first_tensor(args, kwargs), reader.batch_axes[number - 1])


def _after_block(reader: DepthReader, number: int, _: nn.Module, __: Any, output: Any) -> None:
    for recording in reader.recordings():
        recording.note_states(number, main_output(output), reader.batch_axes[number - 1])


class BlockWatcher(Override):
    """Reports the input and the output of the block with this `number`, counted from 1."""

    def __init__(self, block: nn.Module, reader: DepthReader, number: int) -> None:
        super().__init__(block)
        self.reader = reader
        self.number = number

    def run(self, *args: Any, **kwargs: Any) -> Any:
        _before_block(self.reader, self.number, self.module, args, kwargs)
        output = self.original(*args, **kwargs)
        _after_block(self.reader, self.number, self.module, args, output)
        return output


class _CallWatcher(Override):
    """Reports the arguments of a module that runs the blocks, since they tell the padding."""

    def __init__(self, module: nn.Module, reader: DepthReader) -> None:
        super().__init__(module)
        self.reader = reader
        self.names = argument_names(module)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        for recording in self.reader.recordings():
            recording.note_call(self.module, self.names, args, kwargs)
        return self.original(*args, **kwargs)


def _innermost_encoder(model: nn.Module, block_paths: list[str]) -> nn.Module | None:
    """Return the encoder of transformers or torch around the blocks, if it is inside `model`."""
    path = block_paths[0] if block_paths else ""
    while "." in path:
        path = path.rpartition(".")[0]
        module = model.get_submodule(path)
        if hasattr(module, "main_input_name") or isinstance(module, nn.TransformerEncoder):
            return module
    return None


def _count_leading_tokens(model: nn.Module) -> int:
    return sum(
        weight.shape[:-1].numel()
        for path, weight in model.named_parameters()
        if path.rpartition(".")[2] in _LEADING_TOKENS
    )
