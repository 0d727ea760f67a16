"""From the options of a training to its method, with what can be refused before any work is done."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..data.augment import FreqMixStyle, ImpulseResponses, Recolouring
from ..data.dataset import Vocabulary
from ..data.limits import check_clip_seconds
from ..data.manifest import Manifest
from ..errors import InputError
from ..gates.checks import check_domains
from ..methods.base import Method
from ..methods.fitting import make_method
from ..runtime.clips import check_targets_fit
from .options import TrainOptions

_AUGMENTATIONS: dict[str, Callable[[int], nn.Module]] = {"eq": Recolouring, "mixstyle": lambda rate: FreqMixStyle()}


def method_for(options: TrainOptions, sample_rate: int | None = None, keep: Sequence[str] = ()) -> Method:
    """With the settings that follow from other options. Until the sample rate is known, nothing is augmented."""
    steps = [_AUGMENTATIONS[name](sample_rate) for name in options.augment if name != "none" and sample_rate]
    if options.impulse_responses is not None and sample_rate:
        steps.insert(0, ImpulseResponses(options.impulse_responses, sample_rate, p=0.6))
    settings: dict[str, Any] = {"augment": dict.fromkeys(recoloured_domains(options), nn.Sequential(*steps))}
    settings |= {"on_frames": options.layer and True, "keep": keep}
    return make_method(objective=options.method.kind, **vars(options.method) | settings)


def check_options(options: TrainOptions) -> None:
    if options.seconds is not None:
        check_clip_seconds(options.seconds)
    if options.layer is not None and "on_frames" not in options.method.setting_names():
        raise InputError("--layer needs the default objective or the linear one.")
    method, augmented = method_for(options), augmented_domains(options)
    method.check(check_domains(options.domains))
    if unknown := set(options.augment) - {*_AUGMENTATIONS, "none"}:
        raise InputError(f"Unknown augmentation {min(unknown)!r}. Choose among: {', '.join(_AUGMENTATIONS)}, none.")
    if not augmented and (
        options.impulse_responses is not None or "mixstyle" in options.augment or options.one_recorder
    ):
        raise InputError("No domain is set to be augmented. Name the microphone's domain with --augment-domain.")
    if options.one_recorder and not recoloured_domains(options):
        raise InputError("A dial from one recorder is learnt from augmented clips. Leave out --augment none.")
    needing_labels = {
        "--class-weights": options.class_weights,
        "--conditional": vars(method).get("conditional"),
        "--regression": options.columns.regression,
        "--multi-label": options.multi_label,
        f"The {method.kind} objective": method.needs_labels,
    }
    for name, asked in needing_labels.items():
        if asked and options.columns.label is None:
            raise InputError(f"{name} needs task labels. Leave it out, or leave out --no-labels and --text.")


def check_size(manifest: Manifest) -> None:
    """`fit`'s limit, which would otherwise be met only after the backbone has been loaded."""
    if manifest.multi_label and "train" in manifest.splits:
        train = manifest.select("train")
        check_targets_fit(len(train), len(Vocabulary.of(train).labels))


def recoloured_domains(options: TrainOptions) -> tuple[str, ...]:
    """Those that can do with one value."""
    changes = options.impulse_responses is not None or set(options.augment) != {"none"}
    return augmented_domains(options) if changes else ()


def augmented_domains(options: TrainOptions) -> tuple[str, ...]:
    if options.augment_domains is not None:
        return options.augment_domains
    augments = "augment" in options.method.setting_names()
    return tuple(name for name in options.domains if augments and name.lower() == "device")
