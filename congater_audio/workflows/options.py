"""The options of a training."""

from dataclasses import dataclass, field

from ..methods.base import Method
from ..methods.fitting import make_method
from ..runtime.hardware import Precision
from .columns import Columns


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `congater-audio train`; None stands for a default that depends on the data."""

    domains: tuple[str, ...]
    backbone: str
    method: Method = field(default_factory=make_method)
    """Training fills in its `augment`, `keep` and `on_frames`."""
    revision: str | None = None
    columns: Columns = field(default_factory=Columns)
    multi_label: bool | None = None
    seed: int = 0
    task_epochs: int | None = None
    scratch_epochs: int | None = None
    """For a backbone without weights, if `task_epochs` is not given."""
    batch_size: int | None = None
    seconds: float | None = None
    rank: int | None = None
    layer: int | None = None
    last_blocks: int | None = None
    augment: tuple[str, ...] = ("eq",)
    augment_domains: tuple[str, ...] | None = None
    impulse_responses: str | None = None
    one_recorder: bool = False
    class_weights: bool = False
    mixed_precision: Precision | None = None
