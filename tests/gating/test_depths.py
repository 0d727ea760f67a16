"""The tap "depths": each depth's mean and deviation over a clip's real frames."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio import InputError, unwrap
from congater_audio.runtime.collected import Setting
from congater_audio.runtime.hardware import Hardware
from congater_audio.runtime.runner import Runner
from tests.backbones import tiny_models
from tests.backbones.tiny_models import AST, CLAP, tiny_classifier
from tests.gating.zoo import BATCH, WIDTH, ZOO, attributes_of, bare, gated, inputs_of, main_tensor, noise


def runner_for(model, batch, forward=None):
    return Runner(model, Hardware(), batch, (), forward)


def depths_of(model, batch):
    return runner_for(model, batch).collect([batch], taps=["depths"]).depths[0]


@torch.no_grad()
def block_states(model, paths, inputs):
    """The first block's input and each block's output."""
    states = []
    blocks = [model.get_submodule(path) for path in paths]
    handles = [blocks[0].register_forward_pre_hook(lambda _, args: states.append(args[0]))]
    for block in blocks:
        handles.append(block.register_forward_hook(lambda _, args, output: states.append(main_tensor(output))))
    model(**inputs)
    for handle in handles:
        handle.remove()
    return states


def pooled(frames):
    return torch.cat([frames.mean(0), frames.std(0, correction=0)])


@pytest.mark.parametrize(
    ("name", "leading_tokens", "lengths"),
    [
        ("wav2vec2", 0, [9, 7, 4]),
        ("wavlm-encoder", 0, [9, 7, 4]),
        ("w2v-bert", 0, [8, 6, 4]),
        ("whisper", 0, [10] * 3),
        ("ast", 2, [6] * 3),
        ("passt", 2, [6] * 3),
        ("vit", 1, [4] * 3),
    ],
)
def test_depths_are_those_of_the_real_frames_behind_the_gates(name, leading_tokens, lengths):
    model, inputs = gated(name), inputs_of(name)
    runner = runner_for(model, inputs)
    before = attributes_of(model)
    collected = runner.collect([inputs], [{}, {"device": 0.7}], ["embedding", "depths"])
    assert attributes_of(model) == before
    for depths, omega in zip(collected.depths, (0, 0.7), strict=True):
        assert depths.shape == (BATCH, 3, 2 * WIDTH)
        with model.use_omega(device=omega):
            states = block_states(model, ZOO[name].blocks, inputs)
        for clip, length in enumerate(lengths):
            expected = [pooled(frames[clip, leading_tokens:][:length]) for frames in states]
            assert_close(depths[clip], torch.stack(expected))


@pytest.mark.parametrize("name", ["torch", "torch-sequence-first"])
def test_torchs_encoder_gives_each_clip_what_it_gives_alone(name):
    model, inputs, batch_axis = bare(name), inputs_of(name), ZOO[name].batch_axis
    together = depths_of(model, inputs)
    for clip, length in enumerate([8, 6, 4]):
        tokens = inputs["src"].movedim(batch_axis, 0)[clip, None, :length]
        assert_close(together[clip, None], depths_of(model, {"src": tokens.movedim(0, batch_axis)}))


def test_the_padding_of_whispers_extractor_is_left_out(tmp_path):
    model = tiny_models.save_classifier(tmp_path, "whisper")
    clips = [noise(samples).numpy() for samples in (8_000, 32_000)]
    inputs = dict(tiny_models.tiny_extractor("whisper")(clips, sampling_rate=16_000, return_tensors="pt"))
    states = block_states(model, ZOO["whisper"].blocks, inputs)
    # Half a second is 50 frames. The window reaches it for two more, and the encoder halves them.
    expected = [[pooled(frames[clip, :length]) for frames in states] for clip, length in enumerate([26, 100])]
    assert_close(depths_of(model, inputs), torch.stack([torch.stack(clip) for clip in expected]))


def test_the_padding_of_asts_extractor_is_left_out(tmp_path):
    model = tiny_models.save_classifier(tmp_path, AST)
    inputs = dict(tiny_models.tiny_extractor(AST)(noise(8_000).numpy(), sampling_rate=16_000, return_tensors="pt"))
    states = block_states(model, ZOO["ast"].blocks, inputs)
    # The clip's 48 frames fill four of the nine columns of patches, in both rows.
    expected = [pooled(tokens[0, 2:].view(2, 9, -1)[:, :4].flatten(0, 1)) for tokens in states]
    assert_close(depths_of(model, inputs)[0], torch.stack(expected))


@pytest.mark.parametrize("kind", ["whisper", "passt-mini", "wavlm"])
@pytest.mark.parametrize("wrapped", [True, False])
def test_a_classifier_gives_each_clip_of_a_padded_batch_what_it_gives_alone(tmp_path, kind, wrapped):
    classifier = tiny_classifier(tmp_path, kind)
    if not wrapped:
        unwrap(classifier)
    waveforms, lengths = tiny_models.noise(4, 9_000), torch.tensor([9_000, 4_000, 8_000, 4_000])
    together = depths_of(classifier, {"waveforms": waveforms, "lengths": lengths})
    alone = [depths_of(classifier, {"waveforms": waveforms[row, None, :n]}) for row, n in enumerate(lengths)]
    assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


def test_narrower_depths_are_filled_with_zeros():
    model, inputs = gated("clap", blocks=[-1]), inputs_of("clap")
    first, second = runner_for(model, inputs).collect([inputs], [{}, {"device": 1}], ["depths"]).depths
    lowest = block_states(model, ZOO["clap"].blocks, inputs)[0]
    means, deviations = first[0, 0].view(2, WIDTH)
    assert_close(torch.cat([means[:8], deviations[:8]]), pooled(lowest[0]))
    assert not means[8:].any() and not deviations[8:].any()
    assert torch.equal(first[:, :2], second[:, :2]) and not torch.equal(first[:, 2], second[:, 2])


def test_a_model_whose_blocks_do_not_run_on_clips_has_no_depths():
    def on_halves(model, batch):
        return None, model(batch["src"].view(2 * BATCH, 4, WIDTH)).view(BATCH, -1)

    batch = {"src": noise(BATCH, 8, WIDTH)}
    for runner in (runner_for(nn.Flatten(), batch), runner_for(bare("torch"), batch, on_halves)):
        assert runner.collect([batch], taps=["depths"]).depths[0].shape == (BATCH, 0, 0)


def test_a_stream_gives_batch_by_batch_what_collect_gives():
    batches = [{"x": noise(2, 1, 16, 16, seed=seed), "label": torch.tensor([seed, 1])} for seed in range(3)]
    runner = runner_for(gated("vit"), batches[0])
    arguments = (batches, [{}, Setting({"place": 1}, torch.neg)], ["embedding", "depths"], ["label"])
    whole, parts = runner.collect(*arguments), []
    for part in runner.stream(*arguments):
        assert torch.is_grad_enabled() and part.count == 2
        parts.append(part)
    assert_close(torch.cat([torch.stack(part.depths) for part in parts], 1), torch.stack(whole.depths))
    assert_close(torch.cat([part.logits[1] for part in parts]), whole.logits[1])
    assert torch.cat([part.columns["label"] for part in parts]).tolist() == [0, 1, 1, 1, 2, 1]


@pytest.mark.parametrize("kind", ["fine-tuned whisper", f"fine-tuned {AST}", "whisper", CLAP, "passt-mini"])
def test_waveforms_for_a_model_that_wants_features_are_named_as_such(tmp_path, kind):
    with pytest.raises(InputError, match=r"shape of waveforms.*takes features"):
        runner_for(tiny_classifier(tmp_path, kind).backbone, {"waveforms": noise(2, 4_000)})
