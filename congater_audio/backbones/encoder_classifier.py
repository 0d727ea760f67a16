"""A small task head on the encoder of a transformers audio model."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.depths import offer_real_frames
from ..hooks.frames import AST, Frames, is_real
from .padding import attention_bias

CLAP = "clap_audio_model"
_WHISPER_STRIDE = 2  # its second convolution halves the number of frames


class EncoderClassifier(nn.Module):
    """Pools an encoder's output and maps it to logits.

    With `num_classes` 0, it returns the pooled output itself. Only Whisper takes padded clips, which
    have zeros behind their `real_frames`. For the other encoders, a batch's clips have one length.
    """

    def __init__(self, encoder: Any, num_classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.num_classes = num_classes
        self.model_type: str = encoder.config.model_type
        if self.model_type == CLAP:
            # CLAP's fusion of several windows branches on the data, so it cannot be exported. No
            # clip needs it, since the front end refuses clips that are longer than one window.
            encoder.audio_encoder.enable_fusion = False
            encoder.audio_encoder.patch_embed.enable_fusion = False
        self.head: nn.Module = nn.Identity()
        if num_classes:
            width = _output_width(encoder)
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes))

    @property
    def wants_features(self) -> bool:
        """Whether it takes spectrograms, as opposed to waveforms."""
        return self.model_type in ("whisper", "wav2vec2-bert", AST, CLAP)

    @property
    def max_padded_frames(self) -> int:
        """The length to which clips may be padded, or 0 if the encoder cannot mask padding."""
        if self.model_type != "whisper":
            return 0
        return _WHISPER_STRIDE * self.encoder.config.max_source_positions

    def forward(self, features: Tensor, *, real_frames: Tensor | None = None) -> Tensor:
        return self.head(self._pooled_output(features, real_frames))

    def _pooled_output(self, features: Tensor, real_frames: Tensor | None) -> Tensor:
        if self.model_type == "whisper":
            return _whisper_frames(self.encoder, features, real_frames).mean()
        if real_frames is not None:
            raise InputError(f"A {self.model_type} model cannot mask padding. Give it clips of one length.")
        if self.model_type == CLAP:  # the extractor of a CLAP with fusion gives the clip four times
            return self.encoder(features[:, :1]).pooler_output
        if self.model_type == AST:  # its input has a fixed length, so most patches may be padding
            return self.encoder(features).pooler_output
        return self.encoder(features).last_hidden_state.mean(dim=1)


def _whisper_frames(whisper: Any, mel: Tensor, real_frames: Tensor | None) -> Frames:
    """Run Whisper's encoder on clips of any length. Its own forward takes only 30 s."""
    states = F.gelu(whisper.conv1(mel))
    if real_frames is not None:  # the next convolution pads a clip that is alone with zeros too
        states = states * is_real(real_frames, states.shape[2])[:, None]
    states = F.gelu(whisper.conv2(states)).transpose(1, 2)
    states = states + whisper.embed_positions.weight[: states.shape[1]]
    states = F.dropout(states, whisper.dropout, whisper.training)

    real = None
    bias = None
    if real_frames is not None:
        real = is_real((real_frames + 1) // _WHISPER_STRIDE, states.shape[1])
        bias = attention_bias(real, states)
    offer_real_frames(real)
    for layer in whisper.layers:
        states = layer(states, bias)
    return Frames(whisper.layer_norm(states), real)


def _output_width(encoder: Any) -> int:
    config = encoder.config
    if config.model_type == CLAP:
        return encoder.audio_encoder.num_features
    if getattr(config, "add_adapter", False):
        return config.output_hidden_size
    return config.hidden_size
