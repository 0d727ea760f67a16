"""Learning rates over time, as a share of the peak rate."""

import math

_PAPER_RISE, _PAPER_HOLD, _PAPER_FALL = 3, 3, 10
_FLOOR = 0.01
_WARM_UP_SHARE = 0.05


def paper_rate(epoch: int) -> float:
    """Rises exponentially for 3 epochs, holds for 3, falls linearly to 1% over 10 and stays there."""
    if epoch < _PAPER_RISE:
        return math.exp(-5 * (1 - max(epoch, 0.5) / _PAPER_RISE) ** 2)
    last_at_peak = _PAPER_RISE + _PAPER_HOLD - 1
    fallen = min(max(epoch - last_at_peak, 0) / _PAPER_FALL, 1)
    return 1 - (1 - _FLOOR) * fallen


def cosine_rate(step: int, steps: int) -> float:
    """Rises linearly over the first 5% of the steps, and falls along a cosine to 1%."""
    rise = min(1, (step + 1) / (_WARM_UP_SHARE * steps))
    return rise * (_FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * step / steps)) / 2)
