"""`adapt`, and choosing among the dials that it has added."""

import warnings
from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import nn

from ...errors import InputError
from ...gates.checks import check_domains
from ...gates.equalizer import Equalizer
from ...gates.shrinkage import BandShrinkage
from ...runtime.batches import Loader, first_batch, to_device
from ...runtime.hardware import Hardware, measuring, random_state_kept
from ...runtime.runner import Forward, Runner
from ...wrapper.controls import controller_of, set_omega
from .response import Reference
from .spectra import Spectra, equalizer, hear


def adapt(
    model: nn.Module,
    loader: Loader,
    train_loader: Loader,
    *,
    name: str,
    frequency_axis: int | None = None,
    forward: Forward | None = None,
    accelerator: Accelerator | None = None,
) -> None:
    """Add the dial `name` to a wrapped model, at ω = 0. At 1 the model hears a new recorder as it heard its own.

    The gate equalises the model's input, which must be waveforms `[batch, samples]` or log spectrograms. Adapting
    under the same name again replaces it. A warning tells when the clips are too few or too much alike.

    Args:
        loader: Dict batches of the new recorder, without labels. A minute of varied sounds is enough.
        train_loader: Batches of the data that the model was trained on. About 2,000 clips of each loader are heard.
        frequency_axis: The bands' axis in spectrograms, -2 or -1; by default -1 for AST, CLAP and Wav2Vec2-BERT.
    """
    check_name(model, name)
    if frequency_axis not in (None, -1, -2):
        raise InputError(f"frequency_axis must be -2 or -1; got {frequency_axis!r}.")
    new, own = (spectra_of(model, one, frequency_axis, forward, accelerator) for one in (loader, train_loader))
    add_dial(model, name, new, Reference.of(own))


@measuring
def spectra_of(
    model: nn.Module,
    loader: Loader,
    frequency_axis: int | None = None,
    forward: Forward | None = None,
    accelerator: Accelerator | None = None,
) -> Spectra:
    hardware = Hardware(accelerator, "no")
    with random_state_kept():
        runner = Runner(model, hardware, to_device(first_batch(loader), hardware.device), (), forward)
    return hear(runner, loader, frequency_axis)


def adapted_dials(model: nn.Module) -> dict[str, Equalizer]:
    return {domain: gate for _, domain, gate in controller_of(model).placed() if isinstance(gate, Equalizer)}


def check_name(model: nn.Module, name: str) -> None:
    if check_domains([name])[0] in controller_of(model).domains and name not in adapted_dials(model):
        raise InputError(f"The model already has a domain called {name!r}. Name the new dial after its recorder.")


def add_dial(model: nn.Module, name: str, spectra: Spectra, reference: Reference) -> None:
    if spectra.means.shape[1] != len(reference.mean):
        raise InputError(
            f"The new clips have {spectra.means.shape[1]} bands and the training data {len(reference.mean)}. "
            "Preprocess both alike, and name the bands' axis with frequency_axis=."
        )
    if doubt := reference.doubt(spectra):
        warnings.warn(
            f"These {len(spectra.means)} clips may not do for {name!r}: {doubt}, so their sounds can pass for the "
            "recorder's colour and cost accuracy. Give about a minute of varied clips.",
            stacklevel=3,
        )
    controller = controller_of(model)
    controller.add_gate(name, equalizer(-reference.response(spectra), spectra.axis), "input")
    for place, domain, gate in controller.placed():  # a blind gate is to see only the colour that this one leaves
        if isinstance(gate, BandShrinkage):
            controller.remove_gates(domain, gate.kind)
            controller.add_gate(domain, gate, place)
    set_omega(model, {name: 0.0})


def matching_omega(
    dials: dict[str, Equalizer], spectra: Spectra, reference: Reference, omegas: Sequence[float]
) -> dict[str, float]:
    """The one dial and ω under which the clips' spectra are likeliest; all others at 0. This needs no labels."""
    choices = [(name, omega) for name in dials for omega in omegas]
    curves = torch.stack([omega * dials[name].curve.flatten().cpu().double() for name, omega in choices])
    name, omega = choices[int(reference.misfits(spectra, curves).argmin())]
    return dict.fromkeys(dials, 0.0) | {name: omega}
