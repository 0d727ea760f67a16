"""A dial from one recorder: Wiener filters against the recorders that training never heard.

The first sits on the spectrogram, and takes from each clip the part of its mean spectrum that a microphone explains
better than a sound does. The second sits at the embedding, and learns from pairs of a clip and its recoloured self. At
ω = 1 it gives the least-squares estimate of the embedding that the training's recorder would have given.
"""

import torch
from torch import Tensor

from ...errors import TrainingError
from ...gates.shrinkage import BandShrinkage, ShrinkageGate
from ...hooks.places import Place
from ...runtime.clips import Clips
from ...runtime.hardware import random_state_kept
from ...runtime.progress import progress_bar
from ...runtime.runner import Runner, training_mode
from ...wrapper.controls import controller_of
from ..adaptation.response import response_prior
from ..adaptation.spectra import hear
from .directions import scatter
from .sample import NOT_FINITE, Augmentation

_NEARLY_ALL = 0.9
_CLIPS = 4096
_PRIOR_VARIANCE, _PRIOR_WIDTH = 0.06, 0.1


def has_one_recorder(clips: Clips, domain: str) -> bool:
    """A few clips of a second one would teach the gate their sounds as much as their recorder."""
    counts = clips.counts(domain)
    return len(counts) == 0 or bool(counts.max() >= _NEARLY_ALL * counts.sum())


def add_blind_gates(
    runner: Runner, clips: Clips, domain: str, augment: Augmentation, place: Place, shown: bool
) -> None:
    controller, key = controller_of(runner.model), str(runner.main_input)
    # Features of the user's own are known to be spectrograms only if their augmentation says where the bands are.
    axis = getattr(augment, "frequency_axis", None)
    if axis in (-1, -2) or (runner.example[key].ndim == 2 and hasattr(runner.model, "frontend")):
        spectra = hear(runner, clips.loader, axis, clips.transform)
        if spectra.axis is not None:
            controller.add_gate(domain, _band_gate(spectra.means, spectra.axis), "input")
    controller.add_gate(domain, _embedding_gate(*_pairs(runner, clips, domain, augment, shown)), place)


def _band_gate(means: Tensor, axis: int) -> BandShrinkage:
    sounds = _steadied(scatter(means - means.mean(0)))
    recorders = response_prior(sounds, _PRIOR_VARIANCE, _PRIOR_WIDTH)
    gate = BandShrinkage(len(sounds), axis)
    matrix = torch.linalg.solve(sounds + recorders, recorders)
    gate.load_state_dict({"mean": means.mean(0).view_as(gate.mean), "matrix": matrix})
    return gate


@torch.no_grad()
def _pairs(runner: Runner, clips: Clips, domain: str, augment: Augmentation, shown: bool) -> tuple[Tensor, ...]:
    """The clips' embeddings at ω = 0, and theirs and their twins' with the domain's other gates on."""
    hardware, key, rows = runner.hardware, str(runner.main_input), []
    has_gates = bool(controller_of(runner.model).gates(domain))
    with random_state_kept(), training_mode(runner.model, False), progress_bar(shown and hardware.is_main) as bar:
        done = bar.add_task("Recoloured clips", total=min(_CLIPS, clips.count))
        for batch in hardware.spread_batches(clips.loader, _CLIPS, clips.transform):
            wanted = runner(batch, {}).embedding
            clean = runner(batch, {domain: 1.0}).embedding if has_gates else wanted
            twins = runner({**batch, key: augment(batch[key])}, {domain: 1.0}).embedding
            rows.append(torch.stack([wanted, clean, twins]).cpu())
            bar.advance(done, len(wanted) * hardware.processes)
    embeddings = torch.cat([row for share in hardware.from_all(rows) for row in share], 1).double()
    if not embeddings.isfinite().all():
        raise TrainingError(NOT_FINITE)
    return embeddings.unbind()


def _embedding_gate(wanted: Tensor, clean: Tensor, twins: Tensor) -> ShrinkageGate:
    """The regression of what is to be subtracted on the embedding, with the twins' differences as its noise."""
    centred, excess, noise = clean - clean.mean(0), clean - wanted, scatter(twins - clean)
    matrix = torch.linalg.solve(_steadied(scatter(centred) + noise), noise + centred.T @ excess / len(clean))
    gate = ShrinkageGate(len(matrix))
    gate.load_state_dict({"mean": clean.mean(0), "matrix": matrix, "offset": excess.mean(0)})
    return gate


def _steadied(matrix: Tensor) -> Tensor:
    return matrix + (1e-4 * matrix.diag().mean() + 1e-30) * torch.eye(len(matrix))
