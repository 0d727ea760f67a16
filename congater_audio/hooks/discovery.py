"""Finding a model's transformer blocks and its task head."""

import inspect
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from torch import nn

from ..errors import InputError

BlockChoice: TypeAlias = str | Iterable[nn.Module | int | str] | None
HeadChoice: TypeAlias = str | nn.Module | None

_LEFT_OUT = ("decoder", "text", "adapter")
# By name, since the last Linear may be unused, as PaSST's head_dist is.
_HEAD_NAMES = ("classifier", "head", "classification_head", "fc", "predictor", "lm_head", "audio_projection")


@dataclass(frozen=True)
class Site:
    """A block to gate: its path, its place among the discovered blocks if it is one, and its width."""

    path: str
    index: int | None
    width: int


def _is_attention(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or "attention" in type(module).__name__.lower()


def discover_blocks(model: nn.Module) -> list[str]:
    """Paths of every child of a ModuleList or Sequential that holds an attention module and no other block."""
    candidates = [
        f"{path}.{name}".lstrip(".")
        for path, container in model.named_modules()
        if isinstance(container, nn.ModuleList | nn.Sequential)
        and not any(word in path.lower().replace("context", "") for word in _LEFT_OUT)
        for name, child in container.named_children()
        if not isinstance(child, nn.ModuleList | nn.ModuleDict)
        and any(_is_attention(inner) for inner in child.modules() if inner is not child)
    ]
    return [path for path in candidates if not any(other.startswith(path + ".") for other in candidates)]


def find_sites(model: nn.Module, blocks: BlockChoice, dim: int | None) -> list[Site]:
    discovered = discover_blocks(model)
    paths = discovered if blocks is None else _chosen_paths(model, blocks, discovered)
    if not paths:
        raise InputError(
            f"Found no transformer blocks in {type(model).__name__}. Name them with blocks=, "
            'as a module path such as blocks="encoder.layers" or as a list of modules.'
        )
    if len({model.get_submodule(path) for path in paths}) < len(paths):
        raise InputError("blocks names the same block twice. Name each block once.")
    order = [path for path, _ in model.named_modules(remove_duplicate=False)]
    return [
        Site(path, discovered.index(path) if path in discovered else None, _width(model, path) if dim is None else dim)
        for path in sorted(paths, key=order.index)
    ]


def _chosen_paths(model: nn.Module, blocks: BlockChoice, discovered: list[str]) -> list[str]:
    if isinstance(blocks, str):
        module = submodule(model, blocks, "blocks")
        if isinstance(module, nn.ModuleList | nn.Sequential) and blocks not in discovered:
            return [f"{blocks}.{name}".lstrip(".") for name, _ in module.named_children()]
        return [path for path in discovered if path.startswith(blocks + ".")] or [blocks]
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


def submodule(model: nn.Module, path: str, option: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError as error:
        children = ", ".join(name for name, _ in model.named_children())
        raise InputError(
            f"{option}: {type(model).__name__} has no module {path!r}. Its top-level modules are: {children}."
        ) from error


def _path_of(model: nn.Module, module: str | nn.Module, option: str) -> str:
    if isinstance(module, str):
        submodule(model, module, option)
        return module
    for path, candidate in model.named_modules():
        if candidate is module:
            return path
    raise InputError(f"{option}: that {type(module).__name__} is not a part of the model. Pass one of its own modules.")


def _width(model: nn.Module, path: str) -> int:
    for module in model.get_submodule(path).modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            return module.normalized_shape[-1]
        if type(module).__name__.endswith(("LayerNorm", "RMSNorm", "RmsNorm")):
            for weight in module.parameters():
                return weight.shape[-1]
    raise InputError(f"The block {path!r} has no LayerNorm to tell its width. Pass the width as dim=.")


def find_head(model: nn.Module, head: HeadChoice) -> str | None:
    """The path of the task head: the one named, or the shallowest module outside the blocks with a usual name."""
    if head is not None:
        return _path_of(model, head, "head")
    inside = tuple(path + "." for path in discover_blocks(model))
    named = [
        path
        for path, _ in model.named_modules()
        if path.rpartition(".")[2] in _HEAD_NAMES and not path.startswith(inside) and not _within_part(path, inside)
    ]
    return min(named, key=lambda path: (path.count("."), _HEAD_NAMES.index(path.rpartition(".")[2])), default=None)


def _within_part(path: str, blocks: tuple[str, ...]) -> bool:
    """Whether `path` belongs to a side branch, such as a stem's own `fc`, and not to a module that runs the blocks."""
    parent = path.rpartition(".")[0]
    return bool(parent and blocks) and not any(block.startswith(parent + ".") for block in blocks)


def speech_encoder(model: nn.Module) -> nn.Module | None:
    """The encoder of a transformers model that also has a decoder, such as Whisper. `generate` calls it directly."""
    get_encoder = getattr(model, "get_encoder", None)
    has_decoder = get_encoder and "decoder_input_ids" in inspect.signature(type(model).forward).parameters
    return get_encoder() if get_encoder and has_decoder else None


def is_batch_first(block: nn.Module) -> bool:
    """torch's attention says so itself. fairseq's, as in BEATs, has the same name and is sequence-first."""
    attention = next((module for module in block.modules() if type(module).__name__ == "MultiheadAttention"), None)
    return attention is None or bool(getattr(attention, "batch_first", False))
