"""Keeping the running statistics of a model's frozen parts as they are."""

from collections.abc import Iterator

from torch import nn

from .weights import is_gate_key


def frozen_norms(model: nn.Module, head: nn.Module, learning: set[nn.Parameter]) -> Iterator[nn.Module]:
    """Modules with running statistics whose weights do not learn. One without weights goes by the part around it."""
    gates = {weight for name, weight in model.named_parameters() if is_gate_key(name)}
    for path, module in model.named_modules():
        if has_statistics(module):
            apart = gates if module in head.modules() else gates | set(head.parameters())
            while not (weights := set(model.get_submodule(path).parameters()) - apart) and path:
                path = path.rpartition(".")[0]
            if weights.isdisjoint(learning):
                yield module


def has_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False)
