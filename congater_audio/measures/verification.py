"""Speaker verification: whether a scorer that was fitted on other people can tell whose voice a clip is."""

import torch
import torch.nn.functional as F
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from ..whitening import whitening
from .folds import Folds, is_known
from .retention import centred_within


def within_class_whitening(x: Tensor, codes: Tensor) -> Tensor:
    """Return the matrix that whitens the covariance within classes, shrunk as Ledoit and Wolf do.

    This is the first step both of LDA and of within-class covariance normalisation (WCCN).
    """
    residuals = centred_within(x.double(), codes)
    covariance, _ = ledoit_wolf(residuals.numpy(), assume_centered=True)
    return whitening(torch.from_numpy(covariance)).to(x.dtype)


def verification_trials(x: Tensor, speakers: Tensor, background: Tensor, folds: Folds) -> Tensor:
    """Try each scored clip against each enrolled speaker.

    A speaker is enrolled as the mean of their clips that a split learns from. The score is the cosine
    after WCCN, since a plain cosine mostly follows what was said.

    Args:
        x: Embeddings `[clips, width]`.
        speakers: Each clip's speaker.
        background: The rows of other people, on which WCCN is fitted.
        folds: The rows to enrol from, and the rows to try.

    Returns:
        A row for each trial: its score, 1 if the claim is true and else 0, and the clip's speaker.
    """
    background = background[is_known(speakers[background])]
    normalisation = within_class_whitening(x[background], speakers[background])
    points = F.normalize((x - x[background].mean(0)) @ normalisation)
    trials = []
    for enrolled, tried in folds.splits:
        claimed, voice_of_clip = speakers[enrolled].unique(return_inverse=True)
        sums = x.new_zeros(len(claimed), x.shape[1]).index_add_(0, voice_of_clip, points[enrolled])
        scores = points[tried] @ F.normalize(sums).T
        actual = speakers[tried, None].expand_as(scores)
        trials.append(torch.stack([scores, actual == claimed, actual], 2).flatten(0, 1))
    return torch.cat(trials)


def equal_error_rate(trials: Tensor, rows: Tensor) -> float:
    """Return the error rate at which true claims are rejected as often as false ones are accepted.

    It is computed on some `rows` of the trials. A half is chance, and nothing counts as worse.
    """
    by_rising_score = rows[trials[rows, 0].argsort()]
    is_true = trials[by_rising_score, 1]
    is_false = 1 - is_true
    # Each trial's score serves as a threshold.
    false_rejections = is_true.cumsum(0) / is_true.sum()
    false_acceptances = 1 - is_false.cumsum(0) / is_false.sum()
    crossing = (false_rejections - false_acceptances).abs().argmin()
    rate = (false_rejections[crossing] + false_acceptances[crossing]) / 2
    return rate.clamp(max=0.5).item()
