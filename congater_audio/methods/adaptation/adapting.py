"""`adapt` for loaders: it adds a dial for one new recorder."""

from collections.abc import Sequence
from dataclasses import replace

from accelerate import Accelerator
from torch import nn

from ...errors import InputError
from ...gates.checks import check_domains
from ...progress import note, showing
from ...runtime.batches import USUAL_TARGETS, Loader, first_batch, to_device
from ...runtime.calling import Forward
from ...runtime.clips import read_clips
from ...runtime.hardware import Hardware, measuring, random_state_kept
from ...runtime.runner import Runner
from ...tasks import TASKS, Task
from ...tasks.choice import AUTO, TaskOptions, make_task
from ...tasks.numbers import Regression
from ...tasks.tags import Tagging
from ...wrapper.controls import controller_of, get_omega, set_omega
from ...wrapper.recorders import recorder_gates
from ..base import replace_gates
from ..depths.gate import measure_for_adapt
from ..depths.statistics import Statistics
from .equalizer import TrainingSpectra
from .recorder import fit_recorder_gate

_MOST_CLIPS = 2048  # the solver takes the cube of their number, and a recorder is well known long before


@measuring
def adapt(
    model: nn.Module,
    loader: Loader,
    train_loader: Loader | None = None,
    *,
    name: str,
    frequency_axis: int | None = None,
    target: str | None = AUTO,
    task: str | None = None,
    multi_label: bool | None = None,
    forward: Forward | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = True,
) -> None:
    """Add the dial `name` to a wrapped model, or replace it.

    Where the gates were fitted with labels, the dial recognises its recorder's clips and is set to
    1. Otherwise it is an equaliser, which acts on every clip, and is therefore left at 0.

    Args:
        loader: Dict batches of the new recorder. -1 marks an unknown class or tag, and NaN an unknown number.
            Beyond 2,048 clips, evenly spaced batches are read, whether they have labels or not.
        train_loader: Batches of the training data, for gates that keep no statistics of it.
        frequency_axis: For an equaliser, the bands' axis in spectrograms: -2 or -1.
    """
    check_name(model, name)
    if frequency_axis not in (None, -1, -2):
        raise InputError(f"frequency_axis must be -2 or -1; got {frequency_axis!r}.")
    controller = controller_of(model)
    hardware = Hardware(accelerator, "no")
    options = TaskOptions(target, task, multi_label)

    with showing(progress and hardware.is_main):
        runner = _runner_for(model, loader, hardware, forward, target)
        if target not in (None, AUTO, *runner.example) and train_loader is None:
            raise InputError(f"The batches have no target {target!r}. Without labels, leave target= out.")
        spectra = None
        if train_loader is not None and not controller.statistics:
            train_runner = _runner_for(model, train_loader, hardware, forward, target)
            train_runner = train_runner.for_task(_task_of(train_runner, train_loader, options))
            spectra = _measure_training(train_runner, train_loader, frequency_axis)
            runner = runner.for_task(train_runner.task)

        if controller.statistics:
            sentences = _add_recorder_dial(runner, loader, name, options)
        elif spectra is not None:
            sentences = _add_equalizer_dial(runner, loader, name, spectra, frequency_axis)
        else:
            runner = runner.for_task(_task_without_labels(runner, options))
            sentences = _add_equalizer_dial(runner, loader, name, _stored_spectra(model), frequency_axis)
        note(" ".join(sentences))


def check_name(model: nn.Module, name: str) -> None:
    """Refuse a name that is no valid domain, or that belongs to a dial which `adapt` did not add."""
    check_domains([name])
    controller = controller_of(model)
    if name in controller.domains and name not in controller.dials("adapted"):
        raise InputError(f"The model already has a domain called {name!r}. Name the new dial after its recorder.")


def _add_recorder_dial(runner: Runner, loader: Loader, name: str, options: TaskOptions) -> list[str]:
    controller = controller_of(runner.model)
    statistics = Statistics.from_stored(controller.statistics)
    # A few clips could pass for another task than the training's, as tags with one tag each do.
    known_options = replace(options, kind=None, multi_label=statistics.task_kind == Tagging.kind)
    if statistics.task_kind == Regression.kind:
        known_options = replace(options, kind=Regression.kind, multi_label=None)
    runner = runner.for_task(_task_of(runner, loader, known_options))
    settings = [dict.fromkeys(statistics.dials_on, 1.0)]
    if runner.task.key:  # the gain is measured against the model as it now runs
        dials = get_omega(runner.model).items()
        settings.append({domain: omega for domain, omega in dials if domain != name and isinstance(omega, float)})
    sample = runner.collect(
        loader, settings, ["embedding", "depths"], [runner.task.key], most=_MOST_CLIPS, title="Depths"
    )
    statistics.check_fits(sample)

    gate, outcome = fit_recorder_gate(runner, sample, statistics)
    replace_gates(controller, name, [("embedding", gate)], "adapted")
    _put_recorders_on_same_depths(runner.model)
    set_omega(runner.model, {name: 1.0})
    caveats = [f"It was fitted with {domain} at 1, and works best there." for domain in statistics.dials_on]
    return [
        f"The dial {name} acts on the clips that it recognises as its own, and lets others pass.",
        outcome,
        *caveats,
    ]


def _put_recorders_on_same_depths(model: nn.Module) -> None:
    """Only gates that read the same depths share out the clips, and a refit may have chosen other depths."""
    gates = recorder_gates(model)
    all_depths = sorted({depth for gate in gates.values() for depth in gate.depths})
    for name, gate in gates.items():
        if list(gate.depths) != all_depths:
            controller_of(model).add_gate(name, gate.on_depths(all_depths), "embedding")


def _add_equalizer_dial(
    runner: Runner, loader: Loader, name: str, spectra: TrainingSpectra, frequency_axis: int | None
) -> list[str]:
    controller = controller_of(runner.model)
    omega = dict.fromkeys(controller.dials("compensating"), 1.0)
    gate = spectra.fit_equalizer(runner, loader, omega, frequency_axis)
    replace_gates(controller, name, [("input", gate)], "adapted")
    set_omega(runner.model, {name: 0.0})
    return [
        f"The dial {name} is an equaliser, which reads no labels and acts on every clip.",
        "So it is at 0: turn it to 1 for that recorder's clips only.",
        "A dial that recognises them needs a head that predicts labels, and its labelled training data as train=.",
    ]


def _measure_training(runner: Runner, loader: Loader, frequency_axis: int | None) -> TrainingSpectra | None:
    """Give the gates their statistics. If that is not possible, return the training's spectra instead."""
    if runner.task.is_predicted and runner.task.key:
        with random_state_kept():
            clips = read_clips(loader, runner.task.key, ())
        if measure_for_adapt(runner, clips):
            return None
    spectra = TrainingSpectra.of(runner, loader, frequency_axis)
    if hasattr(runner.model, "training_spectra"):
        vars(runner.model)["training_spectra"] = spectra.stored()
    return spectra


def _stored_spectra(model: nn.Module) -> TrainingSpectra:
    stored = getattr(model, "training_spectra", None)
    if stored is None:
        raise InputError(
            "These gates keep no statistics of their training data: they were fitted without labels or by an "
            "early version, or published without with_statistics=True. Name that data with train=."
        )
    return TrainingSpectra.from_stored(stored)


def _runner_for(
    model: nn.Module, loader: Loader, hardware: Hardware, forward: Forward | None, target: str | None
) -> Runner:
    with random_state_kept():
        example = to_device(first_batch(loader), hardware.device)
    return Runner(model, hardware, example, [target], forward)


def _task_of(runner: Runner, loader: Loader, options: TaskOptions) -> Task:
    """Work out the task from the loader's targets. Without any, it has no key, and only reads logits."""
    candidates: Sequence[str | None] = USUAL_TARGETS if options.target == AUTO else [options.target]
    keys = [key for key in candidates if key is not None and key in runner.example]
    logits = runner.example_outputs.logits
    if not keys or logits is None or logits.ndim != 2:
        return _task_without_labels(runner, options)
    with random_state_kept():
        targets = read_clips(runner.hardware.spread(loader, _MOST_CLIPS), keys[0], ()).targets
    return make_task(keys[0], targets, logits, options, getattr(runner.model, "readout", None))


def _task_without_labels(runner: Runner, options: TaskOptions) -> Task:
    readout = getattr(runner.model, "readout", None)
    if isinstance(readout, Task):
        return readout
    kind = options.kind or ("multi_label" if options.multi_label else "single_label")
    return TASKS[kind]()
