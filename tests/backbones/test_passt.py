import contextlib
import io

import pytest
import torch
from hear21passt.models.preprocess import AugmentMelSTFT
from timm.models.vision_transformer import Block
from torch import nn
from torch.testing import assert_close

from congater_audio.backbones.mel import PaSSTMel
from congater_audio.backbones.passt import LeadingTokensBlock, PaSST
from congater_audio.backbones.passt_weights import load_passt
from congater_audio.errors import InputError
from tests.backbones.reference_passt import reference_logits, reference_passt
from tests.backbones.tiny_models import noise


def small_passt(**options):
    torch.manual_seed(0)
    return PaSST(3, width=8, depth=2, heads=2, **options)


def tokens_entering_blocks(model, mel):
    seen = []
    with model.blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(mel)
    return seen[0][:, 2:]


@pytest.mark.parametrize("frames", [16, 100, 1000])
def test_matches_hear21passt(frames):
    reference, model = reference_passt(), load_passt(None, size="mini")
    model.load_state_dict(reference.state_dict())
    mel = 5 * noise(2, 1, 128, frames)
    assert_close(model(mel), reference_logits(reference, mel), atol=1e-4, rtol=0)


def test_full_size_has_the_authors_tensors():
    with torch.device("meta"):
        ours = PaSST().state_dict()
    theirs = reference_passt(width=768, depth=1, heads=12).state_dict()
    expected = {name.replace("blocks.0.", f"blocks.{n}."): t.shape for n in range(12) for name, t in theirs.items()}
    assert {name: tensor.shape for name, tensor in ours.items()} == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fmax", [15_000, 15_500])
def test_front_end_matches_hear21passt(fmax):
    with contextlib.redirect_stdout(io.StringIO()):
        reference = AugmentMelSTFT(fmax=fmax).eval()
    tone = 0.5 * torch.sin(torch.arange(32_000) * 0.2)
    waveforms = torch.stack([noise(32_000), tone + 0.01 * noise(32_000), torch.zeros(32_000)])
    mel = PaSSTMel(fmax)(waveforms)
    assert mel.shape == (3, 1, 128, 100)
    assert_close(mel[:, 0], reference(waveforms), atol=1e-3, rtol=0)


def test_front_end_stays_in_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        mel = PaSSTMel()(noise(1, 8000))
    assert_close(mel, PaSSTMel()(noise(1, 8000)), atol=0, rtol=0)


def test_last_block_gives_the_plain_blocks_outputs_and_gradients():
    plain, short = Block(12, 3, qkv_bias=True).double(), LeadingTokensBlock(12, 3, qkv_bias=True).double()
    short.load_state_dict(plain.state_dict())
    x, weights = noise(2, 7, 12).double().requires_grad_(), noise(2, 2, 12, seed=1).double()
    expected, actual = plain(x)[:, :2], short(x[:, :2], x)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual, [x, *short.parameters()], weights),
        torch.autograd.grad(expected, [x, *plain.parameters()], weights),
    )


def test_patchout_keeps_whole_rows_and_columns_in_order_and_only_in_training():
    model, mel = small_passt(patchout_freq=6, patchout_time=2, random_time_offset=False), noise(1, 1, 128, 100)
    everything = tokens_entering_blocks(model.eval(), mel)[0]
    assert len(everything) == 12 * 9
    draws = set()
    for _ in range(3):
        kept = tokens_entering_blocks(model.train(), mel)[0]
        places = (kept[:, None] == everything).all(dim=2).nonzero()[:, 1].tolist()
        rows, columns = sorted({place // 9 for place in places}), sorted({place % 9 for place in places})
        assert (len(rows), len(columns)) == (6, 7)
        assert places == [row * 9 + column for row in rows for column in columns]
        draws.add(tuple(places))
    assert len(draws) == 3


def test_time_offset_covers_every_place_in_training_and_is_zero_otherwise():
    model, mel = small_passt(), torch.zeros(1, 1, 128, 976)  # 97 of the 99 columns
    nn.init.zeros_(model.patch_embed.proj.bias)
    nn.init.zeros_(model.freq_new_pos_embed)
    model.time_new_pos_embed.data[:] = torch.arange(99.0)

    def offset():
        first_row = tokens_entering_blocks(model, mel)[0, :97, 0]
        assert torch.equal(first_row, first_row[0] + torch.arange(97))
        return first_row[0].item()

    assert {offset() for _ in range(20)} == {0, 1, 2}
    model.eval()
    assert {offset() for _ in range(5)} == {0}


def test_training_pass_reads_no_tensor_on_the_host():
    # Meta tensors hold no values, so any read would raise.
    model = small_passt(patchout_freq=6, patchout_time=2).to("meta")
    assert model(torch.empty(2, 1, 128, 100, device="meta")).shape == (2, 3)


def test_front_ends_limits_are_exactly_the_models():
    model, frontend = small_passt().eval(), PaSSTMel()
    assert frontend.max_samples >= 10 * frontend.sample_rate
    for samples in (frontend.min_samples, frontend.max_samples):
        assert model(frontend(torch.zeros(1, samples))).isfinite().all()
    with pytest.raises(InputError, match="too short for PaSST"):
        model(frontend(torch.zeros(1, frontend.min_samples - 1)))
    with pytest.raises(InputError, match="too long for PaSST"):
        model(frontend(torch.zeros(1, frontend.max_samples + 1)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: small_passt()(torch.zeros(2, 32_000)), "PaSSTMel"),
        (lambda: small_passt(patchout_time=9)(torch.zeros(1, 1, 128, 100)), "Lower patchout_time"),
        (lambda: small_passt(patchout_freq=12), "from 0 to 11"),
        (lambda: PaSST(width=10, heads=3), "divides"),
        (lambda: PaSSTMel(20_000), "16000"),
        (lambda: PaSSTMel()(torch.zeros(1, 100)), "too short"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
