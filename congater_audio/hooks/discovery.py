"""Finding a model's transformer blocks and its task head."""

import inspect
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import nn

from ..errors import InputError

BlockChoice: TypeAlias = str | Iterable[nn.Module | int | str] | None
HeadChoice: TypeAlias = str | nn.Module | None

# Blocks under a path with one of these words are no part of the audio encoder.
_OTHER_PARTS = ("decoder", "text", "adapter")
# The head is found by name, since the last Linear may be unused, as PaSST's head_dist is.
_HEAD_NAMES = ("classifier", "head", "classification_head", "fc", "predictor", "lm_head", "audio_projection")


@dataclass(frozen=True)
class Site:
    """A block to gate."""

    path: str
    index: int | None
    """Its position among the discovered blocks, if it is one of them."""
    width: int


def discover_blocks(model: nn.Module) -> list[str]:
    """Return the paths of the audio encoder's transformer blocks.

    A block is a child of a ModuleList or Sequential that holds an attention module and no other block.
    """
    candidates = []
    for path, container in model.named_modules():
        if not isinstance(container, nn.ModuleList | nn.Sequential) or _is_another_part(path):
            continue
        for name, child in container.named_children():
            if not isinstance(child, nn.ModuleList | nn.ModuleDict) and _holds_attention(child):
                candidates.append(f"{path}.{name}".lstrip("."))
    return [path for path in candidates if not _holds_any(path, candidates)]


def _is_another_part(path: str) -> bool:
    path = path.lower().replace("context", "")  # it contains "text"
    return any(word in path for word in _OTHER_PARTS)


def _holds_attention(module: nn.Module) -> bool:
    return any(_is_attention(inner) for inner in module.modules() if inner is not module)


def _is_attention(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or "attention" in type(module).__name__.lower()


def _holds_any(path: str, others: Iterable[str]) -> bool:
    return any(other.startswith(path + ".") for other in others)


def find_sites(model: nn.Module, blocks: BlockChoice, dim: int | None) -> list[Site]:
    """Return the blocks that `wrap_transformer`'s arguments name, in the model's own order."""
    discovered = discover_blocks(model)
    paths = discovered if blocks is None else _chosen_paths(model, blocks, discovered)
    if not paths:
        raise InputError(
            f"Found no transformer blocks in {type(model).__name__}. Name them with blocks=, "
            'as a module path such as blocks="encoder.layers" or as a list of modules.'
        )
    if len({model.get_submodule(path) for path in paths}) < len(paths):
        raise InputError("blocks names the same block twice. Name each block once.")
    all_paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    sites = []
    for path in sorted(paths, key=all_paths.index):
        index = discovered.index(path) if path in discovered else None
        width = block_width(model, path) if dim is None else dim
        sites.append(Site(path, index, width))
    return sites


def _chosen_paths(model: nn.Module, blocks: BlockChoice, discovered: list[str]) -> list[str]:
    if isinstance(blocks, str):
        return _blocks_under(model, blocks, discovered)
    if not isinstance(blocks, Iterable):
        raise InputError(f"blocks must be a module path, or a list of modules or indices; got {blocks!r}.")
    paths = []
    for block in blocks:
        if isinstance(block, str | nn.Module):
            paths.append(_path_of(model, block, "blocks"))
        elif isinstance(block, numbers.Integral) and -len(discovered) <= int(block) < len(discovered):
            paths.append(discovered[int(block)])
        else:
            raise InputError(f"blocks has {block!r}, but {len(discovered)} blocks were found, counted from 0.")
    return paths


def _blocks_under(model: nn.Module, path: str, discovered: list[str]) -> list[str]:
    """A path may name a list of blocks, a module that holds blocks, or one block."""
    module = submodule(model, path, "blocks")
    if isinstance(module, nn.ModuleList | nn.Sequential) and path not in discovered:
        return [f"{path}.{name}".lstrip(".") for name, _ in module.named_children()]
    inside = [block for block in discovered if block.startswith(path + ".")]
    return inside or [path]


def submodule(model: nn.Module, path: str, argument: str) -> nn.Module:
    """Return the module at `path`. A refusal names the `argument` that gave the path."""
    try:
        return model.get_submodule(path)
    except AttributeError as error:
        children = ", ".join(name for name, _ in model.named_children())
        raise InputError(
            f"{argument}: {type(model).__name__} has no module {path!r}. Its top-level modules are: {children}."
        ) from error


def _path_of(model: nn.Module, module: str | nn.Module, argument: str) -> str:
    if isinstance(module, str):
        submodule(model, module, argument)
        return module
    for path, candidate in model.named_modules():
        if candidate is module:
            return path
    raise InputError(
        f"{argument}: that {type(module).__name__} is not a part of the model. Pass one of its own modules."
    )


def block_width(model: nn.Module, path: str) -> int:
    """Return the width of the block at `path`, which its first normalisation layer tells."""
    for module in model.get_submodule(path).modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            return module.normalized_shape[-1]
        if type(module).__name__.endswith(("LayerNorm", "RMSNorm", "RmsNorm")):
            for weight in module.parameters():
                return weight.shape[-1]
    raise InputError(f"The block {path!r} has no LayerNorm to tell its width. Pass the width as dim=.")


def find_head(model: nn.Module, head: HeadChoice) -> str | None:
    """Return the path of the task head, if there is one.

    Unless `head` names it, it is the shallowest module outside the blocks that has a usual name.
    """
    if head is not None:
        return _path_of(model, head, "head")
    blocks = discover_blocks(model)
    candidates = [path for path, _ in model.named_modules() if _could_be_head(path, blocks)]
    return min(candidates, key=_head_preference, default=None)


def _could_be_head(path: str, blocks: list[str]) -> bool:
    parent, _, name = path.rpartition(".")
    if name not in _HEAD_NAMES or any(path.startswith(block + ".") for block in blocks):
        return False
    # A head belongs to a module that runs the blocks, unlike the `fc` of a stem or a side branch.
    return not parent or not blocks or _holds_any(parent, blocks)


def _head_preference(path: str) -> tuple[int, int]:
    name = path.rpartition(".")[2]
    return path.count("."), _HEAD_NAMES.index(name)


def speech_encoder(model: nn.Module) -> nn.Module | None:
    """Return the encoder of a transformers model that also has a decoder, such as Whisper."""
    get_encoder = getattr(model, "get_encoder", None)
    if get_encoder is None or "decoder_input_ids" not in inspect.signature(type(model).forward).parameters:
        return None
    return get_encoder()


def is_batch_first(block: nn.Module) -> bool:
    """Say whether the block takes `[batch, frames, dim]`, as opposed to `[frames, batch, dim]`.

    torch's MultiheadAttention says so itself. fairseq's, as in BEATs, has the same name and is
    always sequence-first.
    """
    for module in block.modules():
        if type(module).__name__ == "MultiheadAttention":
            return bool(getattr(module, "batch_first", False))
    return True


def uncompiled(model: nn.Module) -> Any:
    """Return the model without torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)
