"""Learning rates over time, as shares of the peak rate."""

import math

# The paper's schedule, in epochs, with the share of the peak at which it ends.
_PAPER_RISE = 3
_PAPER_HOLD = 3
_PAPER_FALL = 10
_FINAL_SHARE = 0.01
# Adam's first steps are large, since its estimates of the gradients' size are still poor.
_WARM_UP_SHARE = 0.05


def paper_rate(epoch: int) -> float:
    """Return the paper's rate. It rises exponentially for 3 epochs, holds for 3, and falls linearly to 1% over 10."""
    if epoch < _PAPER_RISE:
        risen = max(epoch, 0.5) / _PAPER_RISE  # the first epoch would otherwise learn next to nothing
        return math.exp(-5 * (1 - risen) ** 2)
    last_epoch_at_peak = _PAPER_RISE + _PAPER_HOLD - 1
    epochs_falling = max(epoch - last_epoch_at_peak, 0)
    fallen = min(epochs_falling / _PAPER_FALL, 1)
    return 1 - (1 - _FINAL_SHARE) * fallen


def cosine_rate(step: int, steps: int) -> float:
    """Return a rate that rises linearly over the first 5% of the steps, and falls along a cosine to 1%."""
    warm_up = min(1, (step + 1) / (_WARM_UP_SHARE * steps))
    cosine = (1 + math.cos(math.pi * step / steps)) / 2
    return warm_up * (_FINAL_SHARE + (1 - _FINAL_SHARE) * cosine)
