"""What a model hears of each clip: the mean of its log spectrum, beside the model's guess of its label."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...gates.equalizer import BandShift, Equalizer, Filter, band_means
from ...runtime.batches import Loader, Transform
from ...runtime.hardware import random_state_kept
from ...runtime.runner import Runner, training_mode
from ...wrapper.controls import controller_of
from ...wrapper.embedding import logits_of

MOST_CLIPS = 2048
_BANDS_LAST = ("audio-spectrogram-transformer", "clap", "clap_audio_model", "wav2vec2-bert")
_FFT_SIZE, _WAVEFORM_BANDS = 512, 64


class Spectra(NamedTuple):
    means: Tensor
    """`[clips, bands]`"""
    guesses: Tensor
    """`[clips, labels]`, with no columns for a model that gives no row of logits a clip."""
    axis: int | None
    """Of the bands in the model's input; None for waveforms."""


@torch.no_grad()
def hear(
    runner: Runner, loader: Loader, frequency_axis: int | None = None, transform: Transform | None = None
) -> Spectra:
    """With every ω at 0, at the input of the wrapped model itself, which is where the gate will sit."""
    core, hardware = controller_of(runner.model).model, runner.hardware
    if frequency_axis is None:
        kinds = {getattr(getattr(module, "config", None), "model_type", None) for module in core.modules()}
        frequency_axis = -2 if kinds.isdisjoint(_BANDS_LAST) else -1
    heard: list[Spectra] = []

    def listen(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        x = next(one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and one.is_floating_point())
        logits = logits_of(output) if runner.has_head else None
        guesses = logits.float().softmax(1) if logits is not None and logits.ndim == 2 else x[:, :0].flatten(1)
        axis = None if x.ndim == 2 else frequency_axis
        heard.append(Spectra(_band_means(x.float().cpu(), axis), guesses.double().cpu(), axis))

    with (
        random_state_kept(),
        training_mode(runner.model, False),
        torch.compiler.set_stance("force_eager"),  # a compiled model would skip the hook
        core.register_forward_hook(listen, with_kwargs=True),
    ):
        for batch in hardware.spread_batches(loader, MOST_CLIPS, transform):
            runner(batch, {})
    if not (heard := [part for share in hardware.from_all(heard) for part in share]):
        raise InputError("Adapting puts a gate on the model's input, so forward= has to call the model itself.")
    if len({part.means.shape[1] for part in heard}) > 1:
        raise InputError(f"Axis {frequency_axis} of the input varies in size. Name the bands' with frequency_axis=.")
    means, guesses = torch.cat([part.means for part in heard]), torch.cat([part.guesses for part in heard])
    if not (audible := means.isfinite().all(1) & guesses.isfinite().all(1)).any():
        raise InputError("These clips are silent or not finite, so they say nothing about their recorder.")
    return Spectra(means[audible], guesses[audible], heard[0].axis)


def equalizer(curve: Tensor, axis: int | None) -> Equalizer:
    """The gate that adds `curve` to the band means."""
    gate: Equalizer
    if axis is None:
        gate = Filter(len(curve), _FFT_SIZE - 1)
        gains = (curve.float() @ F.normalize(_triangles(), p=1, dim=0) / 2).exp()
        gate.taps = (torch.fft.irfft(gains).roll(_FFT_SIZE // 2) * torch.hann_window(_FFT_SIZE))[1:]
    else:
        gate = BandShift(len(curve), axis)
    gate.curve.copy_(curve.view_as(gate.curve))
    return gate


def _band_means(x: Tensor, axis: int | None) -> Tensor:
    """NaN for a silent clip."""
    if axis is None:
        window = torch.hann_window(_FFT_SIZE)
        power = torch.stft(x, _FFT_SIZE, window=window, pad_mode="constant", return_complex=True).abs().square()
        x, axis = (_triangles() @ power + 1e-7 * power.mean((1, 2), keepdim=True)).log(), -2
    means = band_means(x.double(), axis)
    return means.masked_fill((means == 0).all(1, keepdim=True), torch.nan)


def _triangles() -> Tensor:
    """`[bands, bins]`, spaced as mel bands are at 16 kHz."""
    warped = (torch.linspace(0, 8000, _FFT_SIZE // 2 + 1) / 700).log1p() / math.log1p(8000 / 700)
    return (1 - (warped * (_WAVEFORM_BANDS - 1) - torch.arange(_WAVEFORM_BANDS)[:, None]).abs()).clamp(min=0)
