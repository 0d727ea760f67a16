"""Speaker verification: whether a scorer that was fitted on other people tells whose voice a clip is."""

import torch
import torch.nn.functional as F
from sklearn.covariance import ledoit_wolf
from torch import Tensor

from ..whitening import whitening
from .folds import Folds, known
from .retention import centred_within


def within_class_whitening(x: Tensor, codes: Tensor) -> Tensor:
    """Of the covariance within classes, shrunk as Ledoit and Wolf do: the first step of WCCN and of LDA."""
    within = ledoit_wolf(centred_within(x.double(), codes).numpy(), assume_centered=True)[0]
    return whitening(torch.from_numpy(within)).to(x.dtype)


def trials(x: Tensor, codes: Tensor, others: Tensor, folds: Folds) -> Tensor:
    """Each scored clip against each enrolled speaker, as rows of the score, whether it is theirs, and the clip's code.

    A speaker is enrolled as the mean of the clips that the fold learns from. The score is the cosine after WCCN, which
    is fitted on the rows `others`: a plain cosine follows what was said.
    """
    others, found = others[known(codes[others])], []
    points = F.normalize((x - x[others].mean(0)) @ within_class_whitening(x[others], codes[others]))
    for enrolled, scored in folds.parts:
        speakers, position = codes[enrolled].unique(return_inverse=True)
        voices = F.normalize(x.new_zeros(len(speakers), x.shape[1]).index_add_(0, position, points[enrolled]))
        own = codes[scored, None].expand(-1, len(speakers))
        found.append(torch.stack([points[scored] @ voices.T, own == speakers, own], 2).flatten(0, 1))
    return torch.cat(found)


def equal_error_rate(trials: Tensor, rows: Tensor) -> float:
    """Where as many true claims are rejected as false ones accepted. A half is chance, and nothing counts as worse."""
    same = trials[rows[trials[rows, 0].argsort()], 1]
    missed, rejected = (which.cumsum(0) / which.sum() for which in (same, 1 - same))
    return ((missed + 1 - rejected) / 2)[(missed + rejected - 1).abs().argmin()].clamp(max=0.5).item()
