"""Front ends for transformers audio models, each giving what the model's feature extractor gives."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError, needs_extra
from .families import family_of
from .frontend import Frontend, MelPower, check_not_too_long

with needs_extra("train"):
    from transformers.audio_utils import mel_filter_bank

# AST's and Wav2Vec2-BERT's extractors fix Kaldi's framing, in samples.
KALDI_FRAME, KALDI_HOP = 400, 160


class RawWaveform(Frontend):
    """For the wav2vec 2.0 family: the waveform itself, at zero mean and unit variance if `normalize`."""

    def __init__(self, sample_rate: int = 16_000, *, normalize: bool = True, min_samples: int = 400) -> None:
        super().__init__()
        self.sample_rate, self.normalize, self.min_samples = sample_rate, normalize, min_samples

    def compute_features(self, waveforms: Tensor) -> Tensor:
        if not self.normalize:
            return waveforms
        centred = waveforms - waveforms.mean(dim=1, keepdim=True)
        return centred / (centred.square().mean(dim=1, keepdim=True) + 1e-7).sqrt()


class WhisperMel(Frontend):
    """Whisper's log-mel spectrogram `[batch, bands, frames]`, of the clip's own length unless `pad_to_max`."""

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
        self.sample_rate, self.max_samples, self.pad_to_max = sample_rate, max_samples, pad_to_max
        self.bands, self.fft_size, self.hop = bands, fft_size, hop
        self.min_samples = 1 if pad_to_max else max(fft_size, 4 * hop)
        filters = mel_filter_bank(fft_size // 2 + 1, bands, 0.0, 8000.0, sample_rate, norm="slaney", mel_scale="slaney")
        self.mel_power = MelPower(torch.hann_window(fft_size), torch.from_numpy(filters).T.contiguous(), hop)

    def compute_features(self, waveforms: Tensor) -> Tensor:
        check_not_too_long(waveforms.shape[1], self.max_samples, self.sample_rate)
        if self.pad_to_max:
            waveforms = F.pad(waveforms, (0, self.max_samples - waveforms.shape[1]))
        log_mel = self.mel_power(waveforms)[..., :-1].clamp(min=1e-10).log10()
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
        """What the extractor itself returns."""
        # The extractors would silently cut a long clip, CLAP's at random.
        check_not_too_long(waveforms.shape[1], self.max_samples, self.sample_rate)
        clips = list(waveforms.detach().cpu().numpy())
        return self.extractor(clips, sampling_rate=self.sample_rate, return_tensors="pt")

    @torch.compiler.disable
    def compute_features(self, waveforms: Tensor) -> Tensor:
        batch = self.extract(waveforms)
        features = batch[self.extractor.model_input_names[0]]
        if self.model_type == "wav2vec2-bert":
            # An odd number of frames is padded and masked. Dropping that frame does the same with no mask.
            features = features[:, batch["attention_mask"][0].bool()]
        return features.float().to(waveforms.device)


def frontend_for(config: Any, extractor: Any, *, pad_whisper: bool) -> Frontend:
    """The front end that stands in for `extractor`, before a model with this transformers `config`."""
    if config.model_type == "whisper":
        return WhisperMel(
            extractor.sampling_rate,
            bands=extractor.feature_size,
            fft_size=extractor.n_fft,
            hop=extractor.hop_length,
            max_samples=2 * config.max_source_positions * extractor.hop_length,
            pad_to_max=pad_whisper,
        )
    if family_of(config.model_type).extractor == "Wav2Vec2FeatureExtractor":
        receptive_field = 1
        for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
            receptive_field = (receptive_field - 1) * stride + kernel
        return RawWaveform(extractor.sampling_rate, normalize=extractor.do_normalize, min_samples=receptive_field)
    return ExtractorFrontend(config.model_type, extractor.to_dict())
