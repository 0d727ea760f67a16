"""A small task head on the encoder of a transformers audio model."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .padding import attention_bias, is_real


class EncoderClassifier(nn.Module):
    """Pools an encoder's output and maps it to logits; with `num_classes` 0 it returns the pooled embedding.

    Only Whisper takes padded clips: zeros, behind each one's `real_frames`. The others' clips have one length.
    """

    def __init__(self, encoder: Any, num_classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.num_classes = num_classes
        self.model_type: str = encoder.config.model_type
        if self.model_type == "clap_audio_model":
            # The front end refuses clips longer than CLAP's window, so none needs its fusion of several windows,
            # whose branch on the data cannot be exported.
            encoder.audio_encoder.enable_fusion = encoder.audio_encoder.patch_embed.enable_fusion = False
        width = _output_width(encoder)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes)) if num_classes else nn.Identity()

    @property
    def max_padded_frames(self) -> int:
        return 2 * self.encoder.config.max_source_positions if self.model_type == "whisper" else 0

    def forward(self, features: Tensor, *, real_frames: Tensor | None = None) -> Tensor:
        return self.head(self._pool(features, real_frames))

    def _pool(self, features: Tensor, real_frames: Tensor | None) -> Tensor:
        if self.model_type == "whisper":
            return _whisper_mean(self.encoder, features, real_frames)
        if real_frames is not None:
            raise InputError(f"A {self.model_type} model cannot mask padding. Give it clips of one length.")
        if self.model_type == "clap_audio_model":
            return self.encoder(features[:, :1]).pooler_output  # a fused CLAP's extractor gives the clip four times
        if self.model_type == "audio-spectrogram-transformer":
            # AST's input is padded to a fixed length, so a mean over patches would be mostly padding.
            return self.encoder(features).pooler_output
        return self.encoder(features).last_hidden_state.mean(dim=1)


def _whisper_mean(whisper: Any, mel: Tensor, real_frames: Tensor | None) -> Tensor:
    """Whisper's encoder with its position encoding cut to the clip; its own forward accepts only 30 s."""
    frames = F.gelu(whisper.conv1(mel))
    if real_frames is not None:  # as the next convolution pads a clip that is alone
        frames = frames * is_real(real_frames, frames.shape[2])[:, None]
    frames = F.gelu(whisper.conv2(frames)).transpose(1, 2)
    frames = frames + whisper.embed_positions.weight[: frames.shape[1]]
    frames = F.dropout(frames, whisper.dropout, whisper.training)
    real = None if real_frames is None else is_real((real_frames + 1) // 2, frames.shape[1])
    bias = None if real is None else attention_bias(real, frames)
    for layer in whisper.layers:
        frames = layer(frames, bias)
    frames = whisper.layer_norm(frames)
    return frames.mean(1) if real is None else (frames * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def _output_width(encoder: Any) -> int:
    config = encoder.config
    if config.model_type == "clap_audio_model":
        return encoder.audio_encoder.num_features
    return config.output_hidden_size if getattr(config, "add_adapter", False) else config.hidden_size
