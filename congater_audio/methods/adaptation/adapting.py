"""`adapt`, and choosing among the dials that it has added."""

from collections.abc import Sequence
from itertools import chain

import torch
from accelerate import Accelerator
from torch import nn

from ...errors import InputError
from ...gates.checks import check_domains
from ...gates.equalizer import Equalizer
from ...progress import note, showing
from ...runtime.batches import USUAL_TARGETS, Loader, first_batch, to_device
from ...runtime.calling import Forward
from ...runtime.clips import Clips, read_clips
from ...runtime.hardware import Hardware, measuring, random_state_kept
from ...runtime.runner import Runner
from ...solvers.equalizing import Spectra, SpectrumModel
from ...tasks import TASKS, Task
from ...tasks.choice import AUTO, TaskOptions, make_task
from ...training.loop import LoopOptions
from ...wrapper.controls import controller_of, set_omega
from .method import MOST_CLIPS, AdaptMethod, collect
from .reference import Reference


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
    """Add the dial `name` to a wrapped model, at ω = 0. At 1 it makes up for a new recorder.

    One gate equalises the model's input, which must be waveforms `[batch, samples]` or log spectrograms. With labels,
    a second moves each class back to where training had it. Adapting under the same name again replaces the dial. A
    warning tells when the clips are too few or too much alike, and a last sentence what ω = 1 gained or lost.

    Args:
        loader: Dict batches of the new recorder. A minute of varied sounds is enough. Labels are used if both loaders
            have them, with -1 or NaN for a clip without one. `target`, `task` and `multi_label` are those of `fit`.
        train_loader: Batches of the data that the model was trained on. About 2,000 clips of each loader are read.
        frequency_axis: The bands' axis in spectrograms, -2 or -1; by default -1 for AST, CLAP and Wav2Vec2-BERT.
    """
    check_name(model, name)
    if frequency_axis not in (None, -1, -2):
        raise InputError(f"frequency_axis must be -2 or -1; got {frequency_axis!r}.")
    hardware, notes = Hardware(accelerator, "no"), list[str]()
    with showing(progress and hardware.is_main):
        runner = runner_for(model, loader, hardware, forward, target)
        loaders = [loader] if train_loader is None else [train_loader, loader]
        runner = runner.for_task(_task_of(runner, loaders, TaskOptions(target, task, multi_label), notes))
        if train_loader is not None:
            own = runner_for(model, train_loader, hardware, forward, target).for_task(runner.task)
            reference = Reference.of(own, collect(own, train_loader, {}, frequency_axis))
            if hasattr(model, "training_spectra"):
                vars(model)["training_spectra"] = reference.stored()
        elif (stored := getattr(model, "training_spectra", None)) is not None:
            reference = Reference.from_stored(stored)
        else:
            raise InputError("These gates keep no statistics of their training data. Name that data with train=.")
        for sentence in notes + add_dial(runner, loader, name, reference, frequency_axis):
            note(sentence)


def runner_for(
    model: nn.Module, loader: Loader, hardware: Hardware, forward: Forward | None = None, target: str | None = None
) -> Runner:
    with random_state_kept():
        return Runner(model, hardware, to_device(first_batch(loader), hardware.device), [target], forward)


def _task_of(runner: Runner, loaders: Sequence[Loader], options: TaskOptions, notes: list[str]) -> Task:
    """From the loaders' targets. Without usable ones, the task has no key, and only says how to read the logits."""
    logits, readout = runner.example_outputs.logits, getattr(runner.model, "readout", None)
    with random_state_kept():
        examples = [first_batch(loader) for loader in loaders]
        keys = USUAL_TARGETS if options.target == AUTO else [options.target]
        key = next((key for key in keys if key and any(key in batch for batch in examples)), None)
        if key is None and options.target not in (None, AUTO):
            raise InputError(f"Neither loader's batches have the target {options.target!r}.")
        having = [loader for loader, batch in zip(loaders, examples, strict=True) if key in batch]
        if having and logits is not None and logits.ndim == 2:
            try:
                batches = chain.from_iterable(runner.hardware.spread(loader, MOST_CLIPS) for loader in having)
                return make_task(key, read_clips(batches, key, ()).targets, logits, options, readout)
            except InputError as error:
                if options != TaskOptions():
                    raise
                notes.append(f"The labels were not used. {error}")
    kind = options.kind or ("multi_label" if options.multi_label else "single_label")
    return readout if isinstance(readout, Task) else TASKS[kind]()


def add_dial(runner: Runner, loader: Loader, name: str, reference: Reference, axis: int | None = None) -> list[str]:
    """Returns the sentences on what was measured."""
    options, clips = LoopOptions(0, {}, None, False), Clips(loader, 0, None, {name: torch.empty(0)})
    AdaptMethod(reference=reference, frequency_axis=axis).fit(runner, runner.task, clips, options)
    set_omega(runner.model, {name: 0.0})
    return options.notes


def adapted_dials(model: nn.Module) -> dict[str, Equalizer]:
    return {domain: gate for _, domain, gate in controller_of(model).placed() if isinstance(gate, Equalizer)}


def check_name(model: nn.Module, name: str) -> None:
    if check_domains([name])[0] in controller_of(model).domains and name not in adapted_dials(model):
        raise InputError(f"The model already has a domain called {name!r}. Name the new dial after its recorder.")


def matching_omega(
    dials: dict[str, Equalizer], spectra: Spectra, reference: SpectrumModel, omegas: Sequence[float]
) -> dict[str, float]:
    """The one dial and ω under which the clips' spectra are likeliest; all others at 0. This needs no labels."""
    choices = [(name, omega) for name in dials for omega in omegas]
    curves = torch.stack([omega * dials[name].curve.flatten().cpu().double() for name, omega in choices])
    name, omega = choices[int(reference.misfits(spectra, curves).argmin())]
    return dict.fromkeys(dials, 0.0) | {name: omega}
