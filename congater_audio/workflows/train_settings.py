"""The one record of a training's settings, with all that can be refused before any work is done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import nn

from ..data.augment import FreqMixStyle, ImpulseResponses, Recolouring
from ..data.columns import Columns
from ..data.limits import check_clip_seconds
from ..defaults import SEED
from ..errors import InputError
from ..gates.checks import check_domains
from ..methods.base import Method
from ..methods.fitting import make_method
from ..runtime.hardware import Precision
from .fit import augmented_by_default

_AUGMENTATIONS = ("eq", "mixstyle", "none")
_SET_ELSEWHERE = {"augment": "augment=", "keep": "columns.keep", "on_frames": "layer="}
# The share of clips that get a microphone's response, as in the device augmentation of DCASE's systems.
_RESPONSE_PROBABILITY = 0.6


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """How a `Training` goes. Where a setting is None, the data or the objective decides.

    Attributes:
        domains: The columns whose information the gates remove.
        backbone: "passt", "passt-mini", a PaSST checkpoint, or the hub id or folder of a transformers audio model.
        revision: The backbone's branch, tag or commit on the hub.
        new_head: Replace a fine-tuned backbone's head, even if it knows the labels.
        columns: What the data's columns mean.
        multi_label: Whether a label cell is a list of tags.
        fit_options: The keywords of `fit` that choose the method and set it up, such as `objective` and `epochs`.
        task_epochs: The epochs of training on the task, for a backbone without weights.
        class_weights: Weigh rare classes up.
        seconds: Longer clips are cropped to this length.
        layer: Clean the frames that leave this block, counted from 1, instead of the embedding.
        last_blocks: How many blocks get gates. By default it is the top one, or all for the paper's objective.
        rank: The width of a bottleneck in each block gate.
        augment: Any of "eq" and "mixstyle", or "none".
        augment_domains: The domains whose gates see augmented clips, by default `device`.
        impulse_responses: A folder of microphone responses to augment with.
        one_recorder: The augmented domains have no column, since all clips come from one recorder.
        seed: Fixes a split that is made, and all other randomness.
        batch_size: The clips in a batch.
        workers: The processes that read audio.
        mixed_precision: "no", "bf16" or "fp16".
    """

    domains: Sequence[str]
    backbone: str
    revision: str | None = None
    new_head: bool = False
    columns: Columns = field(default_factory=Columns)
    multi_label: bool | None = None
    fit_options: Mapping[str, Any] = field(default_factory=dict)
    task_epochs: int | None = None
    class_weights: bool = False
    seconds: float | None = None
    layer: int | None = None
    last_blocks: int | None = None
    rank: int | None = None
    augment: Sequence[str] = ("eq",)
    augment_domains: Sequence[str] | None = None
    impulse_responses: str | None = None
    one_recorder: bool = False
    seed: int = SEED
    batch_size: int | None = None
    workers: int | None = None
    mixed_precision: Precision | None = None

    def __post_init__(self) -> None:
        for name, own_setting in _SET_ELSEWHERE.items():
            if name in self.fit_options:
                raise InputError(f"fit_options cannot hold {name!r}. A training takes that from {own_setting}.")
        if self.seconds is not None:
            check_clip_seconds(self.seconds)
        if self.layer is not None and "on_frames" not in self.method.setting_names():
            raise InputError("layer= needs the default objective or the linear one.")
        self.method.check(check_domains(self.domains))
        self._check_augmentation()
        if self.columns.label is None or self.columns.text is not None:
            self._refuse_what_needs_labels()

    @cached_property
    def method(self) -> Method:
        """The method that fits the gates, without the settings that only the data can give."""
        return make_method(**self.fit_options)

    @property
    def augmented_domains(self) -> tuple[str, ...]:
        """The domains whose gates see augmented clips. These can do with a single value."""
        if self.impulse_responses is None and set(self.augment) <= {"none"}:
            return ()
        if self.augment_domains is None:
            return augmented_by_default(self.method, self.domains)
        return tuple(self.augment_domains)

    def completed_method(self, sample_rate: int, keep: Sequence[str]) -> Method:
        """Return the method with its augmentation, its place, and the batches' keys of the kept columns."""
        settings: dict[str, Any] = {}
        if self.augmented_domains:
            settings["augment"] = dict.fromkeys(self.augmented_domains, self._augmentation(sample_rate))
        if self.layer is not None:
            settings["on_frames"] = True
        if keep:
            settings["keep"] = keep
        if settings.keys() <= self.method.setting_names():
            return replace(self.method, **settings)
        return make_method(**{**self.fit_options, **settings})  # which warns of those that have no use

    def _augmentation(self, sample_rate: int) -> nn.Module:
        steps = nn.Sequential()
        if self.impulse_responses is not None:
            steps.append(ImpulseResponses(self.impulse_responses, sample_rate, p=_RESPONSE_PROBABILITY))
        for name in self.augment:
            if name == "eq":
                steps.append(Recolouring(sample_rate))
            elif name == "mixstyle":
                steps.append(FreqMixStyle())
        return steps

    def _check_augmentation(self) -> None:
        unknown = set(self.augment) - set(_AUGMENTATIONS)
        if unknown:
            raise InputError(f"Unknown augmentation {min(unknown)!r}. Choose among: {', '.join(_AUGMENTATIONS)}.")
        for domain in self.augment_domains or ():
            if domain not in self.domains:
                raise InputError(f"{domain!r} in augment_domains= is none of the domains: {', '.join(self.domains)}.")
        if self.augmented_domains:
            return
        if self.one_recorder and set(self.augment) <= {"none"}:
            raise InputError('A dial from one recorder is learnt from augmented clips, so augment= cannot be "none".')
        if self.one_recorder or self.impulse_responses is not None or "mixstyle" in self.augment:
            raise InputError("No domain is set to be augmented. Name the microphone's domain with augment_domains=.")

    def _refuse_what_needs_labels(self) -> None:
        is_asked_for = {
            "class_weights=True": self.class_weights,
            "conditional=": self.fit_options.get("conditional"),
            "regression=True": self.columns.regression,
            "multi_label=True": self.multi_label,
            f"The {self.method.kind} objective": self.method.needs_labels,
        }
        for setting, asked in is_asked_for.items():
            if asked:
                raise InputError(f"{setting} needs task labels. Leave it out, or leave out label=None and text=.")
