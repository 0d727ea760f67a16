"""The adversary of the robust objective: two probes that keep learning from the latest embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...labels import UNKNOWN, balancing_weights, mean_over_known
from ...training.updates import Updater, adamw
from ...whitening import whitening

_MEMORY = 1024
_HIDDEN = 256
_RATE = 1e-3
_UPDATES, _UPDATE_BATCH = 4, 128
_STEPS_BETWEEN_REFITS = 8
_CLIPS_IN_THE_MEAN = 24
_SHRINKAGE, _SHRINKAGE_FOR_FEW_DIRECTIONS = 0.3, 0.01


class Adversary(nn.Module):
    """Reads one domain from the embeddings of one setting of ω.

    A two-layer network takes several steps for each of the gates', and a ridge regression is solved outright, so
    neither falls behind. Both see the embeddings whitened, as a strong probe in effect does, and weigh the domain's
    values equally.

    A `prior` is what a clip's label alone says about its domain. It is added to both probes' answers, so they gain
    only from what the label does not explain, and only that is removed.
    """

    embeddings: Tensor
    codes: Tensor
    priors: Tensor
    value_weights: Tensor
    mean: Tensor
    whiten: Tensor
    ridge: Tensor

    def __init__(self, width: int, counts: Tensor, updater: Updater) -> None:
        super().__init__()
        values = len(counts)
        self.updater, self.clips_seen, self.steps = updater, 0, 0
        self.shrinkage = _SHRINKAGE
        self.network = nn.Sequential(nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, values))
        self.register_buffer("embeddings", torch.zeros(_MEMORY, width))
        self.register_buffer("codes", torch.full((_MEMORY,), UNKNOWN))
        self.register_buffer("priors", torch.full((_MEMORY, values), 1 / values))
        self.register_buffer("value_weights", balancing_weights(counts))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whiten", torch.zeros(width, width))
        self.register_buffer("ridge", torch.zeros(width, values))
        self.to(updater.device)
        self.optimizer = adamw(self.network.parameters(), _RATE, 0.01)

    def expect_few_directions(self) -> None:
        """Whiten almost fully, which the memory is too short for when the embeddings use their whole width."""
        self.shrinkage = _SHRINKAGE_FOR_FEW_DIRECTIONS

    def get_extra_state(self) -> list[int]:
        return [self.clips_seen, self.steps]

    def set_extra_state(self, state: list[int]) -> None:
        self.clips_seen, self.steps = state

    def _weights(self, codes: Tensor) -> Tensor:
        return self.value_weights[codes.clamp(min=0)] * (codes != UNKNOWN)

    def _surprise(self, codes: Tensor, priors: Tensor) -> Tensor:
        return (codes[:, None] == torch.arange(priors.shape[1], device=codes.device)).float() - priors

    def _mean_after(self, embeddings: Tensor) -> Tensor:
        """The batch's own mean, topped up from earlier batches if it is small."""
        share = len(embeddings) / min(self.clips_seen + len(embeddings), _CLIPS_IN_THE_MEAN)
        return self.mean.lerp(embeddings.mean(0), min(share, 1))

    def penalty(self, embeddings: Tensor, codes: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """The gates' loss, which is lowest when neither probe can tell anything, and the network's guesses."""
        whitened = _scale_free(embeddings, self._mean_after(embeddings.detach())) @ self.whiten
        fixed = {name: weight.detach() for name, weight in self.network.named_parameters()}
        evidence = torch.func.functional_call(self.network, fixed, whitened)
        confidence = -(priors * (evidence + priors.log()).log_softmax(1)).sum(1)
        linear = (whitened @ self.ridge).square().sum(1)
        guesses = (evidence.detach() + priors.log()).argmax(1)
        return mean_over_known(confidence + linear, self._weights(codes)), guesses

    def learn(self, embeddings: Tensor, codes: Tensor, priors: Tensor) -> None:
        """Remember a batch, from every process, and let both probes catch up."""
        newest = [self.updater.hardware.joined(part.detach())[-_MEMORY:] for part in (embeddings, codes, priors)]
        # Remembered without the mean of its time, whose drift would drown the differences between domains.
        self.mean = self._mean_after(newest[0])
        newest[0] = newest[0] - self.mean
        slots = (self.clips_seen + torch.arange(len(newest[0]), device=codes.device)) % _MEMORY
        for memory, part in zip((self.embeddings, self.codes, self.priors), newest, strict=True):
            memory[slots] = part
        self.clips_seen += len(slots)
        filled = min(self.clips_seen, _MEMORY)
        if self.steps % _STEPS_BETWEEN_REFITS == 0:
            self._refit(filled)
        self.steps += 1
        for rows in torch.randint(filled, (_UPDATES, _UPDATE_BATCH), device=codes.device):
            logits = self.network(self.embeddings[rows] @ self.whiten) + self.priors[rows].log()
            losses = F.cross_entropy(logits, self.codes[rows], ignore_index=UNKNOWN, reduction="none")
            self.updater.update(mean_over_known(losses, self._weights(self.codes[rows])), self.optimizer)

    def _refit(self, filled: int) -> None:
        centred = self.embeddings[:filled]
        deviation = centred.square().mean(0).sqrt()
        deviation = (deviation + 1e-3 * deviation.mean() + 1e-6)[:, None]
        standardised = centred / deviation.T
        correlation = standardised.T @ standardised / filled
        self.whiten = whitening(correlation.nan_to_num(), ridge=self.shrinkage).to(deviation) / deviation
        weights = self._weights(self.codes[:filled])
        surprise = self._surprise(self.codes[:filled], self.priors[:filled]) * weights[:, None]
        self.ridge = self.whiten.T @ (centred.T @ surprise) / weights.sum().clamp(min=_UPDATE_BATCH)


def _scale_free(embeddings: Tensor, mean: Tensor) -> Tensor:
    """`embeddings − mean`, with a gradient in which shifting or shrinking them all gains nothing."""
    variances, batch_mean = torch.var_mean(embeddings, 0, correction=0)
    variance = variances.mean() + 1e-12
    return (embeddings - mean - (batch_mean - batch_mean.detach())) * (variance.detach() / variance).sqrt()
