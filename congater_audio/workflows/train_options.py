"""The options of a training, and what can be refused from them before any work is done."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from ..data.augment import FreqMixStyle, ImpulseResponses, RandomEqualizer
from ..data.dataset import Vocabulary
from ..data.limits import check_clip_seconds
from ..data.manifest import Manifest
from ..errors import InputError
from ..training.census import check_targets_fit
from ..training.fitting import check_method, check_narrowing, check_numbers, check_robust_size
from .corpus import Columns

_AUGMENTATIONS: dict[str, Callable[[int], nn.Module]] = {"eq": RandomEqualizer, "mixstyle": lambda rate: FreqMixStyle()}


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `congater-audio train`; None stands for a default that depends on the data."""

    domains: tuple[str, ...]
    backbone: str
    columns: Columns = field(default_factory=Columns)
    multi_label: bool | None = None
    seed: int = 0
    epochs: int | None = None
    task_epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seconds: float | None = None
    mode: Literal["frozen", "joint"] = "frozen"
    objective: Literal["robust", "paper"] | None = None
    rank: int | None = None
    last_blocks: int | None = None
    open_channels: int | None = None
    augment: tuple[str, ...] = ("eq",)
    augment_domains: tuple[str, ...] | None = None
    impulse_responses: str | None = None
    conditional: tuple[str, ...] = ()
    class_weights: bool = False
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None

    @property
    def follows_paper(self) -> bool:
        return self.objective == "paper" or self.mode == "joint"

    def gated_blocks(self, depth: int) -> range:
        # The top gates do the robust objective's removing, and nothing below them needs a backward pass.
        usual = depth if self.follows_paper else max(2, depth // 3)
        return range(depth)[-(self.last_blocks or usual) :]

    @property
    def augmented_domains(self) -> tuple[str, ...]:
        if self.augment_domains is not None:
            return self.augment_domains
        return () if self.follows_paper else tuple(name for name in self.domains if name.lower() == "device")


def check_options(options: TrainOptions) -> None:
    if options.seconds is not None:
        check_clip_seconds(options.seconds)
    check_numbers(options.epochs, lr=options.lr or 0.0)
    augmented = options.augmented_domains
    check_method(
        options.mode, options.objective, conditional=options.conditional, augment=augmented, trained=options.domains
    )
    check_narrowing(options.open_channels, follows_paper=options.follows_paper)
    if unknown := set(options.augment) - {*_AUGMENTATIONS, "none"}:
        raise InputError(f"Unknown augmentation {min(unknown)!r}. Choose among: {', '.join(_AUGMENTATIONS)}, none.")
    if not augmented and (options.impulse_responses is not None or "mixstyle" in options.augment):
        raise InputError("No domain is set to be augmented. Name the microphone's domain with --augment-domain.")
    needing_labels = {
        "--class-weights": options.class_weights,
        "--conditional": options.conditional,
        "--multi-label": options.multi_label,
        "The paper's objective": options.follows_paper,
    }
    for name, asked in needing_labels.items():
        if asked and options.columns.label is None:
            raise InputError(f"{name} needs task labels. Leave it out, or leave out --no-labels.")


def check_size(options: TrainOptions, manifest: Manifest) -> None:
    """`fit`'s limits, which would otherwise be met only after the task has been taught."""
    train = manifest.table[manifest.table["split"] == "train"]
    classes = len(Vocabulary.of(manifest.select("train")).labels) if not train.empty else 0
    if manifest.multi_label:
        check_targets_fit(len(train), classes)
    if not options.follows_paper:
        values = [train[domain].nunique() for domain in options.conditional]
        check_robust_size(len(train), classes, values, tags=manifest.multi_label)


def augmentations(options: TrainOptions, sample_rate: int) -> dict[str, nn.Module]:
    steps = [_AUGMENTATIONS[name](sample_rate) for name in options.augment if name != "none"]
    if options.impulse_responses is not None:
        steps.insert(0, ImpulseResponses(options.impulse_responses, sample_rate, p=0.6))
    return {domain: nn.Sequential(*steps) for domain in options.augmented_domains if steps}
