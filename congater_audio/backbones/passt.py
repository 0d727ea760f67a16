"""PaSST, the patchout spectrogram transformer (Koutini et al., 2022), under its authors' tensor names."""

from collections import OrderedDict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from ..errors import InputError
from .frontend import constructor_arguments
from .padding import attention_bias, is_real

MEL_BANDS = 128
PATCH, STRIDE = 16, 10
FREQ_PATCHES, TIME_PATCHES = 12, 99
MIN_FRAMES = PATCH
MAX_FRAMES = PATCH + TIME_PATCHES * STRIDE - 1
POOLED_TOKENS = 2


class LeadingTokensBlock(Block):
    """A block that gives the outputs of the leading tokens only: `block(x[:, :n], x)` is `Block(x)[:, :n]`.

    Nothing reads the last block's patch tokens, so three quarters of its arithmetic can go.
    """

    attn: Attention

    def forward(self, leading: Tensor, tokens: Tensor, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        # `qkv` is called whole, not sliced, so that a LoRA or quantised replacement of it still takes effect.
        qkv = self.attn.qkv(self.norm1(tokens))
        queries, keys, values = qkv.unflatten(-1, (3, self.attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(queries[:, :, : leading.shape[1]], keys, values, bias)
        leading = leading + self.attn.proj(rearrange(attended, "batch head token dim -> batch token (head dim)"))
        return leading + self.mlp(self.norm2(leading))


class PaSST(nn.Module):
    """Maps log-mel spectrograms `[batch, 1, 128, frames]` to logits, or to embeddings when `num_classes` is 0.

    In training mode only, `patchout_freq` rows and `patchout_time` columns of patches are dropped at random, and
    `random_time_offset` reads a short clip's time encoding from a random place. Clips may be padded behind
    their `real_frames`, unless columns are dropped.
    """

    options = constructor_arguments

    def __init__(
        self,
        num_classes: int = 527,
        *,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        patchout_freq: int = 0,
        patchout_time: int = 0,
        random_time_offset: bool = True,
    ) -> None:
        super().__init__()
        if num_classes < 0:
            raise InputError(f"num_classes is {num_classes}. Give the number of classes, or 0 for no head.")
        if min(width, depth, heads) < 1 or width % heads:
            raise InputError(
                f"PaSST cannot have width {width}, depth {depth} and {heads} heads. "
                "Give positive numbers, with a width that the number of heads divides."
            )
        if not (0 <= patchout_freq < FREQ_PATCHES and 0 <= patchout_time < TIME_PATCHES):
            raise InputError(
                f"A patchout of {patchout_freq} rows and {patchout_time} columns is out of range. "
                f"Give patchout_freq from 0 to {FREQ_PATCHES - 1} and patchout_time from 0 to {TIME_PATCHES - 1}."
            )
        self.num_classes, self.width, self.depth, self.heads = num_classes, width, depth, heads
        self.patchout_freq, self.patchout_time = patchout_freq, patchout_time
        self.random_time_offset = random_time_offset

        def encoding(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape) * width**-0.5)

        self.cls_token = encoding(1, 1, width)
        self.dist_token = encoding(1, 1, width)
        self.new_pos_embed = encoding(1, POOLED_TOKENS, width)
        self.freq_new_pos_embed = encoding(1, width, FREQ_PATCHES, 1)
        self.time_new_pos_embed = encoding(1, width, 1, TIME_PATCHES)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(1, width, PATCH, STRIDE)))  # patches overlap
        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        kinds = [Block] * (depth - 1) + [LeadingTokensBlock]
        self.blocks = nn.ModuleList(kind(width, heads, qkv_bias=True, norm_layer=norm) for kind in kinds)
        self.norm: nn.Module = norm(width)
        self.head: nn.Module = nn.Identity()
        if num_classes:
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes))
            # Never used, but the authors' checkpoints hold it, and state dicts should load strictly both ways.
            self.head_dist = nn.Linear(width, num_classes).requires_grad_(False)

    @property
    def max_padded_frames(self) -> int:
        return 0 if self.training and self.patchout_time else MAX_FRAMES

    def forward(self, mel: Tensor, *, real_frames: Tensor | None = None) -> Tensor:
        _check_spectrogram(mel)
        tokens = self._tokenise(mel)
        bias = None if real_frames is None else self._padding_bias(real_frames, mel.shape[3], tokens)
        *blocks, last_block = self.blocks
        for block in blocks:
            tokens = block(tokens) if bias is None else block(tokens, attn_mask=bias)
        pooled = last_block(tokens[:, :POOLED_TOKENS], tokens, bias)
        return self.head(self.norm(pooled).mean(dim=1))

    def _padding_bias(self, real_frames: Tensor, frames: int, tokens: Tensor) -> Tensor:
        if not self.max_padded_frames:
            raise InputError("Padding cannot be masked while patchout_time drops columns. Give clips of one length.")
        columns = is_real((real_frames - PATCH) // STRIDE + 1, (frames - PATCH) // STRIDE + 1)
        patches = columns.repeat(1, (tokens.shape[1] - POOLED_TOKENS) // columns.shape[1])
        return attention_bias(F.pad(patches, (POOLED_TOKENS, 0), value=True), tokens)

    def _tokenise(self, mel: Tensor) -> Tensor:
        grid = self.patch_embed(mel)
        grid = grid + self._time_encoding(grid.shape[-1]) + self.freq_new_pos_embed
        if self.training:
            grid = _drop_at_random(grid, self.patchout_time, dim=3)
            grid = _drop_at_random(grid, self.patchout_freq, dim=2)
        pooled = torch.cat([self.cls_token, self.dist_token], dim=1) + self.new_pos_embed
        patches = rearrange(grid, "batch width row column -> batch (row column) width")
        return torch.cat([pooled.expand(mel.shape[0], -1, -1), patches], dim=1)

    def _time_encoding(self, columns: int) -> Tensor:
        if not (self.training and self.random_time_offset):
            return self.time_new_pos_embed[..., :columns]
        # The offset stays a tensor: reading it as an int would make the host wait for the device.
        device = self.time_new_pos_embed.device
        offset = torch.randint(TIME_PATCHES - columns + 1, (1,), device=device)
        return self.time_new_pos_embed.index_select(3, offset + torch.arange(columns, device=device))


def _drop_at_random(grid: Tensor, count: int, *, dim: int) -> Tensor:
    if count == 0:
        return grid
    if count >= grid.shape[dim]:
        raise InputError(
            f"A patchout of {count} leaves nothing of these clips' {grid.shape[dim]} columns of patches. "
            "Lower patchout_time, or train on longer clips."
        )
    kept = torch.rand(grid.shape[dim], device=grid.device).argsort()[count:]
    return grid.index_select(dim, kept.sort().values)


def _check_spectrogram(mel: Tensor) -> None:
    if mel.ndim != 4 or mel.shape[1] != 1 or mel.shape[2] != MEL_BANDS:
        raise InputError(
            f"PaSST takes spectrograms shaped [batch, 1, {MEL_BANDS}, frames], not {list(mel.shape)}. "
            "Make them from waveforms with PaSSTMel."
        )
    frames = mel.shape[3]
    if frames < MIN_FRAMES:
        raise InputError(
            f"{frames} frames are too short for PaSST, which needs {MIN_FRAMES} (0.16 s). Pad the clip with silence."
        )
    if frames > MAX_FRAMES:
        raise InputError(
            f"{frames} frames are too long for PaSST, which takes {MAX_FRAMES} (10 s). "
            "Cut the clip into windows, as AudioClassifier.predict does."
        )
