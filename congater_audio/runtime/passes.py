from dataclasses import dataclass

from .collected import Omega as Omega


@dataclass
class Passes:
    logits: list
    embeddings: list
    annotations: dict
    deviations: list
    groups: object


def run_passes(runner, task, loader, settings, keys, *, logits=True, embeddings=True, bar=None):
    taps = ["frames", "deviations"] if runner.block else ["embedding"]
    got = runner.collect(loader, settings, taps, [task.key, *keys], logits=logits)
    return Passes(got.logits, got.taps[taps[0]], got.columns, got.taps.get("deviations", []), got.groups)
