"""Front ends for transformers audio models. Each gives what the model's feature extractor gives.

Stored runs name these classes and their constructors' arguments, so neither may be renamed.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, needs_extra
from .families import FAMILIES, family_of
from .frontend import Frontend, MelPower, check_not_too_long

with needs_extra("train"):
    import transformers
    from transformers.audio_utils import mel_filter_bank

# The extractors of AST and Wav2Vec2-BERT use Kaldi's framing: 25 ms every 10 ms, here in samples.
KALDI_FRAME = 400
KALDI_HOP = 160


class RawWaveform(Frontend):
    """The waveform itself, as the wav2vec 2.0 family takes it. With `normalize` it has zero mean and unit variance."""

    def __init__(self, sample_rate: int = 16_000, *, normalize: bool = True, min_samples: int = 400) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.normalize = normalize
        self.min_samples = min_samples

    def compute_features(self, waveforms: Tensor) -> Tensor:
        """Return `[batch, samples]`, with each clip normalised on its own."""
        if not self.normalize:
            return waveforms
        centred = waveforms - waveforms.mean(dim=1, keepdim=True)
        variance = centred.square().mean(dim=1, keepdim=True)
        return centred / (variance + 1e-7).sqrt()  # the extractor's own epsilon


class WhisperMel(Frontend):
    """Whisper's log-mel spectrogram. It has the clip's own length, or with `pad_to_max` that of `max_samples`."""

    max_samples: int

    def __init__(
        self,
        sample_rate: int = 16_000,
        *,
        bands: int = 80,
        fft_size: int = 400,
        hop: int = 160,
        max_samples: int = 480_000,
        pad_to_max: bool = False,
    ) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.bands = bands
        self.fft_size = fft_size
        self.hop = hop
        self.max_samples = max_samples
        self.pad_to_max = pad_to_max
        # Four hops leave two frames behind the encoder's strided convolution.
        self.min_samples = 1 if pad_to_max else max(fft_size, 4 * hop)
        filters = mel_filter_bank(
            num_frequency_bins=fft_size // 2 + 1,
            num_mel_filters=bands,
            min_frequency=0.0,
            max_frequency=8000.0,
            sampling_rate=sample_rate,
            norm="slaney",
            mel_scale="slaney",
        )
        self.mel_power = MelPower(torch.hann_window(fft_size), torch.from_numpy(filters).T.contiguous(), hop)

    def compute_features(self, waveforms: Tensor) -> Tensor:
        """Return `[batch, bands, frames]`. The floor, 80 dB below a clip's peak, and the scale are Whisper's."""
        check_not_too_long(waveforms.shape[1], self.max_samples, self.sample_rate)
        if self.pad_to_max:
            waveforms = F.pad(waveforms, (0, self.max_samples - waveforms.shape[1]))
        power = self.mel_power(waveforms)[..., :-1]
        log_mel = power.clamp(min=1e-10).log10()
        floor = log_mel.amax(dim=(1, 2), keepdim=True) - 8
        return (torch.maximum(log_mel, floor) + 4) / 4


class ExtractorFrontend(Frontend):
    """Calls the feature extractor of AST, Wav2Vec2-BERT or CLAP, which works in NumPy on the CPU."""

    exportable = False

    def __init__(self, model_type: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        extractor_class = family_of(model_type).extractor_class
        accepted = inspect.signature(extractor_class.__init__).parameters
        self.model_type = model_type
        self.settings = {name: value for name, value in settings.items() if name in accepted}
        self.extractor = extractor_class(**self.settings)
        self.sample_rate = self.extractor.sampling_rate
        if model_type == "audio-spectrogram-transformer":
            self.min_samples = KALDI_FRAME
            self.max_samples = KALDI_FRAME + self.extractor.max_length * KALDI_HOP - 1
        elif model_type == "wav2vec2-bert":
            self.min_samples = KALDI_FRAME + (2 * self.extractor.stride - 1) * KALDI_HOP
        elif model_type == "clap_audio_model":
            self.max_samples = self.extractor.nb_max_samples
        else:
            raise InputError(f"{model_type} models have a front end in torch. Use RawWaveform or WhisperMel.")

    def extract(self, waveforms: Tensor) -> Any:
        """Return the extractor's own output, with its mask if it makes one."""
        # The extractors would silently cut a long clip, CLAP's at random.
        check_not_too_long(waveforms.shape[1], self.max_samples, self.sample_rate)
        clips = list(waveforms.detach().cpu().numpy())
        return self.extractor(clips, sampling_rate=self.sample_rate, return_tensors="pt")

    @torch.compiler.disable
    def compute_features(self, waveforms: Tensor) -> Tensor:
        """Return the model's main input, on the waveforms' device."""
        batch = self.extract(waveforms)
        features = batch[self.extractor.model_input_names[0]]
        if self.model_type == "wav2vec2-bert":
            # An odd number of frames is padded and masked. Dropping that frame does the same with no mask.
            is_real = batch["attention_mask"][0].bool()
            features = features[:, is_real]
        return features.float().to(waveforms.device)


def frontend_for(config: Any, extractor: Any, *, pad_whisper: bool) -> Frontend:
    """Return the front end that stands in for a transformers feature extractor.

    Args:
        config: The transformers configuration of the model behind it, or None for a model of another library.
        extractor: The feature extractor.
        pad_whisper: Whether Whisper's clips are padded to the full window, which transformers' own models need.
    """
    family = FAMILIES.get(getattr(config, "model_type", ""))
    if family is not None and not isinstance(extractor, family.extractor_class):
        raise InputError(
            f"A {config.model_type} model needs a {family.extractor}, and this is a {type(extractor).__name__}. "
            "Give the feature extractor that the model was trained with."
        )
    if isinstance(extractor, transformers.WhisperFeatureExtractor):
        return _whisper_frontend(config, extractor, pad_whisper)
    if isinstance(extractor, transformers.Wav2Vec2FeatureExtractor):
        min_samples = _receptive_field(config)
        return RawWaveform(extractor.sampling_rate, normalize=extractor.do_normalize, min_samples=min_samples)
    for model_type, candidate in FAMILIES.items():
        if isinstance(extractor, candidate.extractor_class):
            return ExtractorFrontend(model_type, extractor.to_dict())
    known = sorted({candidate.extractor for candidate in FAMILIES.values()})
    raise InputError(
        f"A {type(extractor).__name__} cannot serve as a front end. Give one of {', '.join(known)}, "
        "or a module with a sample_rate that maps waveforms to the model's input."
    )


def _whisper_frontend(config: Any, extractor: Any, pad_to_max: bool) -> WhisperMel:
    max_samples = extractor.n_samples
    if hasattr(config, "max_source_positions"):  # the encoder halves the frames
        max_samples = 2 * config.max_source_positions * extractor.hop_length
    return WhisperMel(
        extractor.sampling_rate,
        bands=extractor.feature_size,
        fft_size=extractor.n_fft,
        hop=extractor.hop_length,
        max_samples=max_samples,
        pad_to_max=pad_to_max,
    )


def _receptive_field(config: Any) -> int:
    """Count the samples that the convolutions need for one frame. Without their sizes, assume wav2vec 2.0's."""
    if not hasattr(config, "conv_kernel"):
        config = transformers.Wav2Vec2Config()
    samples = 1
    for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
        samples = (samples - 1) * stride + kernel
    return samples
