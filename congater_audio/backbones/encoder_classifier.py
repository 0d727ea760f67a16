"""A small task head on the encoder of a transformers audio model."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class EncoderClassifier(nn.Module):
    """Pools an encoder's output and maps it to logits; with `num_classes` 0 it returns the pooled embedding.

    It takes no mask: the clips of one call have the same length and no padding.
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

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self._pool(features))

    def _pool(self, features: Tensor) -> Tensor:
        if self.model_type == "whisper":
            return _encode_any_length(self.encoder, features).mean(dim=1)
        if self.model_type == "clap_audio_model":
            return self.encoder(features[:, :1]).pooler_output  # a fused CLAP's extractor gives the clip four times
        if self.model_type == "audio-spectrogram-transformer":
            # AST's input is padded to a fixed length, so a mean over patches would be mostly padding.
            return self.encoder(features).pooler_output
        return self.encoder(features).last_hidden_state.mean(dim=1)


def _encode_any_length(whisper: Any, mel: Tensor) -> Tensor:
    """Whisper's encoder with its position encoding cut to the clip; its own forward accepts only 30 s."""
    frames = F.gelu(whisper.conv2(F.gelu(whisper.conv1(mel)))).transpose(1, 2)
    frames = frames + whisper.embed_positions.weight[: frames.shape[1]]
    frames = F.dropout(frames, whisper.dropout, whisper.training)
    for layer in whisper.layers:
        frames = layer(frames, None)
    return whisper.layer_norm(frames)


def _output_width(encoder: Any) -> int:
    config = encoder.config
    if config.model_type == "clap_audio_model":
        return encoder.audio_encoder.num_features
    return config.output_hidden_size if getattr(config, "add_adapter", False) else config.hidden_size
