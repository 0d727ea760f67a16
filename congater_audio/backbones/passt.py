"""PaSST, the patchout spectrogram transformer (Koutini et al., 2022).

Its tensors have the names that they have in the authors' checkpoints.
"""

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
from ..hooks.depths import offer_real_frames
from ..hooks.frames import real_patches
from .frontend import constructor_arguments
from .padding import attention_bias

# The published weights fix these sizes.
MEL_BANDS = 128
PATCH = 16
STRIDE = 10  # less than a patch, so patches overlap
FREQ_PATCHES = 12
TIME_PATCHES = 99
POOLED_TOKENS = 2  # the class token and the distillation token, which come first

MIN_FRAMES = PATCH
MAX_FRAMES = PATCH + TIME_PATCHES * STRIDE - 1


class LeadingTokensBlock(Block):
    """A block that computes only the leading tokens: `block(x[:, :n], x)` equals `Block(x)[:, :n]`.

    Nothing reads the last block's patch tokens, so three quarters of its arithmetic can go.
    """

    attn: Attention

    def forward(self, leading: Tensor, tokens: Tensor, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        # `qkv` is called whole, so that a LoRA or quantised replacement of it still takes effect.
        qkv = self.attn.qkv(self.norm1(tokens))
        qkv = qkv.unflatten(-1, (3, self.attn.num_heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind()
        queries = queries[:, :, : leading.shape[1]]
        attended = F.scaled_dot_product_attention(queries, keys, values, bias)
        attended = rearrange(attended, "batch head token dim -> batch token (head dim)")
        leading = leading + self.attn.proj(attended)
        return leading + self.mlp(self.norm2(leading))


class PaSST(nn.Module):
    """Maps log-mel spectrograms `[batch, 1, 128, frames]` to logits.

    Clips may be padded behind their `real_frames`, unless patchout is dropping columns.

    Args:
        num_classes: The number of logits. With 0 there is no head, and the model gives embeddings.
        width: The width of the tokens.
        depth: The number of blocks.
        heads: The number of attention heads.
        patchout_freq: In training mode, this many rows of patches are dropped at random.
        patchout_time: In training mode, this many columns of patches are dropped at random.
        random_time_offset: In training mode, a short clip's time encoding starts at a random place.
        whole_last_block: The last block also computes its patch tokens, which the head never reads.
    """

    options = constructor_arguments
    wants_features = True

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
        whole_last_block: bool = False,
    ) -> None:
        super().__init__()
        _check_sizes(num_classes, width, depth, heads)
        _check_patchout(patchout_freq, patchout_time)
        self.num_classes = num_classes
        self.width = width
        self.depth = depth
        self.heads = heads
        self.patchout_freq = patchout_freq
        self.patchout_time = patchout_time
        self.random_time_offset = random_time_offset
        self.whole_last_block = whole_last_block

        def learnt_vectors(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape) * width**-0.5)

        self.cls_token = learnt_vectors(1, 1, width)
        self.dist_token = learnt_vectors(1, 1, width)
        self.new_pos_embed = learnt_vectors(1, POOLED_TOKENS, width)
        self.freq_new_pos_embed = learnt_vectors(1, width, FREQ_PATCHES, 1)
        self.time_new_pos_embed = learnt_vectors(1, width, 1, TIME_PATCHES)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(1, width, PATCH, STRIDE)))

        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        block_classes = [Block] * depth
        if not whole_last_block:
            block_classes[-1] = LeadingTokensBlock
        self.blocks = nn.ModuleList(make(width, heads, qkv_bias=True, norm_layer=norm) for make in block_classes)
        self.norm: nn.Module = norm(width)

        self.head: nn.Module = nn.Identity()
        if num_classes:
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes))
            # It is never used, but the authors' checkpoints hold it and should load strictly both ways.
            self.head_dist = nn.Linear(width, num_classes).requires_grad_(False)

    @property
    def max_padded_frames(self) -> int:
        """The length to which clips may be padded, or 0 while patchout drops columns."""
        if self.training and self.patchout_time:
            return 0
        return MAX_FRAMES

    def keep_trunk(self, depth: int) -> None:
        """Drop the head and all but the first `depth` blocks, in place."""
        if self.num_classes:
            del self.head_dist
        self.head = nn.Identity()
        self.num_classes = 0
        if depth < self.depth:
            del self.blocks[depth:]
            self.depth = depth
            self.whole_last_block = True

    def forward(self, mel: Tensor, *, real_frames: Tensor | None = None) -> Tensor:
        _check_spectrogram(mel)
        tokens = self._tokenise(mel)
        real = None
        bias = None
        if real_frames is not None:
            real = self._real_patches(real_frames, mel.shape[3], tokens.shape[1] - POOLED_TOKENS)
            bias = attention_bias(F.pad(real, (POOLED_TOKENS, 0), value=True), tokens)
        offer_real_frames(real)

        for number, block in enumerate(self.blocks, start=1):
            if number == len(self.blocks) and not self.whole_last_block:
                tokens = block(tokens[:, :POOLED_TOKENS], tokens, bias)
            elif bias is None:
                tokens = block(tokens)
            else:
                tokens = block(tokens, attn_mask=bias)
        embedding = self.norm(tokens[:, :POOLED_TOKENS]).mean(dim=1)
        return self.head(embedding)

    def _real_patches(self, real_frames: Tensor, frames: int, patches: int) -> Tensor:
        """Return which patch tokens hold no padding, `[batch, patches]`."""
        if not self.max_padded_frames:
            raise InputError("Padding cannot be masked while patchout_time drops columns. Give clips of one length.")
        columns = real_patches(real_frames, frames, PATCH, STRIDE)
        rows = patches // columns.shape[1]
        return columns.repeat(1, rows)

    def _tokenise(self, mel: Tensor) -> Tensor:
        grid = self.patch_embed(mel)
        grid = grid + self._time_encoding(grid.shape[-1]) + self.freq_new_pos_embed
        if self.training:
            grid = _drop_at_random(grid, self.patchout_time, dim=3)
            grid = _drop_at_random(grid, self.patchout_freq, dim=2)
        leading = torch.cat([self.cls_token, self.dist_token], dim=1) + self.new_pos_embed
        patches = rearrange(grid, "batch width row column -> batch (row column) width")
        return torch.cat([leading.expand(mel.shape[0], -1, -1), patches], dim=1)

    def _time_encoding(self, columns: int) -> Tensor:
        if not (self.training and self.random_time_offset):
            return self.time_new_pos_embed[..., :columns]
        # The offset stays a tensor, since reading it as an int would make the host wait for the GPU.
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
    shuffled = torch.rand(grid.shape[dim], device=grid.device).argsort()
    kept = shuffled[count:].sort().values
    return grid.index_select(dim, kept)


def _check_sizes(num_classes: int, width: int, depth: int, heads: int) -> None:
    if num_classes < 0:
        raise InputError(f"num_classes is {num_classes}. Give the number of classes, or 0 for no head.")
    if min(width, depth, heads) < 1 or width % heads:
        raise InputError(
            f"PaSST cannot have width {width}, depth {depth} and {heads} heads. "
            "Give positive numbers, with a width that the number of heads divides."
        )


def _check_patchout(rows: int, columns: int) -> None:
    if not (0 <= rows < FREQ_PATCHES and 0 <= columns < TIME_PATCHES):
        raise InputError(
            f"A patchout of {rows} rows and {columns} columns is out of range. "
            f"Give patchout_freq from 0 to {FREQ_PATCHES - 1} and patchout_time from 0 to {TIME_PATCHES - 1}."
        )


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
