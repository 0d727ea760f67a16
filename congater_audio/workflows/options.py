"""The options of a training, which the command line reads its defaults from."""

from dataclasses import dataclass, field
from typing import Literal

from .. import defaults
from .columns import Columns


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `congater-audio train`; None stands for the method's default, or one that depends on the data."""

    domains: tuple[str, ...]
    backbone: str
    revision: str | None = None
    columns: Columns = field(default_factory=Columns)
    multi_label: bool | None = None
    seed: int = 0
    epochs: int | None = None
    task_epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seconds: float | None = None
    mode: Literal["frozen", "joint"] = defaults.MODE
    objective: str | None = None
    rank: int | None = None
    layer: int | None = None
    last_blocks: int | None = None
    open_channels: int | None = None
    augment: tuple[str, ...] = ("eq",)
    augment_domains: tuple[str, ...] | None = None
    impulse_responses: str | None = None
    one_recorder: bool = False
    conditional: tuple[str, ...] = ()
    class_weights: bool = False
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None
