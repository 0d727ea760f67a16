"""Discovery, its overrides, the options, and what wrapping refuses."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.testing import assert_close

from congater_audio import InputError, unwrap, wrap_transformer
from congater_audio.hooks.discovery import discover_blocks
from congater_audio.wrapper.controller import Purpose
from congater_audio.wrapper.controls import compensated_domains, controller_of
from congater_audio.wrapper.wrapping import add_gate
from tests.gating.every_place import Shift
from tests.gating.zoo import (
    DOMAINS,
    SETTINGS,
    WIDTH,
    bare,
    build,
    config_of,
    gated,
    literal_gate,
    noise,
    run,
    snapshot,
    with_gates,
)


def gated_paths(model):
    return [site.path for site in controller_of(model).sites]


def test_importing_the_wrapper_loads_nothing_heavier_than_torch_and_hooks_no_module(tmp_path):
    code = """
import sys, torch, safetensors.torch
before = set(sys.modules)
from congater_audio import load_gates, wrap_transformer
new = set(sys.modules) - before
print(sorted({name.partition(".")[0] for name in new} - sys.stdlib_module_names), "torch._dynamo" in new)
hooks = torch.nn.modules.module._global_module_registration_hooks
print(len(hooks))
torch.load(sys.argv[1], weights_only=False)
print(len(hooks))
"""
    torch.save(gated("torch"), tmp_path / "model.pt")
    command = [sys.executable, "-c", code, tmp_path / "model.pt"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["['congater_audio', 'lazy_loader'] False", "0", "1"], result.stderr


def test_decoders_text_towers_and_adapters_are_left_out():
    assert discover_blocks(transformers.WhisperModel(config_of("whisper"))) == ["encoder.layers.0", "encoder.layers.1"]
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 8}
    clap = transformers.ClapModel(transformers.ClapConfig(text_config=text, audio_config=SETTINGS["clap_audio_model"]))
    assert [path.partition(".")[0] for path in discover_blocks(clap)] == ["audio_model"] * 2
    assert discover_blocks(build("w2v-bert-encoder", add_adapter=True)) == ["encoder.layers.0", "encoder.layers.1"]


def test_each_of_claps_stages_has_its_own_width():
    assert [site.width for site in controller_of(gated("clap")).sites] == [8, 16]


@pytest.mark.parametrize(
    ("blocks", "paths"),
    [("blocks", "01"), ("blocks.1", "1"), ([-1], "1"), ([1, 0], "01"), (range(1), "0"), (["blocks.1"], "1")],
)
def test_blocks_are_chosen_by_path_or_index(blocks, paths):
    assert gated_paths(gated("vit", blocks=blocks)) == [f"blocks.{index}" for index in paths]


def test_blocks_and_head_are_chosen_as_modules():
    model = bare("vit")
    with_gates(model, blocks=model.blocks[1:], head=model.fc_norm)
    assert (gated_paths(model), controller_of(model).head_path) == (["blocks.1"], "fc_norm")


@pytest.mark.parametrize("reads", ["output", "input"])
def test_a_block_without_attention_or_norm_is_gated_by_name_and_width(reads):
    model, x = nn.Sequential(nn.Linear(4, 4)), noise(2, 3, 4)
    y = model(x)
    with_gates(model, blocks=["0"], dim=4, reads=reads).set_omega(device=0.5)
    assert_close(model(x), y * literal_gate(y if reads == "output" else x, *model.gate_parameters("device"), 0.5))


def test_rank_sets_the_number_of_weights():
    assert sum(map(torch.numel, gated("vit", rank=2).gate_parameters("device"))) == 2 * (2 * 2 * WIDTH + WIDTH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"domains": "device"}, r"domains=\['device'\]"),
        ({"domains": ["a", "b", "a"]}, "duplicates: a"),
        ({"domains": []}, "one or more names"),
        ({"domains": ["a", 3]}, "one or more names"),
        ({"domains": None}, "list of names"),
        ({"blocks": "layers"}, "no module 'layers'.*blocks"),
        ({"blocks": [2]}, "2 blocks were found"),
        ({"blocks": 1}, "list of modules or indices"),
        ({"blocks": [1, -1]}, "twice"),
        ({"blocks": [nn.Identity()]}, "not a part of the model"),
        ({"blocks": ["pos_drop"]}, "dim="),
        ({"head": "classifier"}, "no module 'classifier'"),
        ({"rank": 0}, "rank must be"),
        ({"rank": WIDTH + 1}, "rank must be"),
        ({"dim": 0}, "dim must be"),
        ({"init_bias": math.nan}, "finite"),
        ({"init_bias": 1e39}, "finite"),
        ({"reads": "both"}, "reads must be"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, message):
    model = bare("vit")
    with pytest.raises(InputError, match=message):
        wrap_transformer(model, **{"domains": DOMAINS} | options)
    assert snapshot(model) == snapshot(bare("vit"))


def test_a_model_without_blocks_is_refused():
    with pytest.raises(InputError, match=r"no transformer blocks in Sequential.*blocks="):
        wrap_transformer(nn.Sequential(nn.Linear(2, 2)), DOMAINS)


def test_a_second_wrap_is_refused_from_any_level():
    model = gated("wav2vec2")
    before = snapshot(model)
    for target in (model, model.wav2vec2, nn.Sequential(model)):
        with pytest.raises(InputError, match=r"already wrapped.*unwrap"):
            wrap_transformer(target, ["speaker"])
    assert snapshot(model) == before


def test_a_bare_model_cannot_be_unwrapped_and_an_unwrapped_one_wraps_again():
    model = unwrap(gated("vit"))
    with pytest.raises(InputError, match="has no gates"):
        unwrap(model)
    assert wrap_transformer(model, ["speaker"]).get_omega() == {"speaker": 0}


def test_data_parallel_is_refused_by_name():
    with pytest.raises(InputError, match="DataParallel"):
        wrap_transformer(nn.DataParallel(bare("vit")), DOMAINS)
    with pytest.raises(InputError, match="DataParallel"):  # what DataParallel does before each pass on several GPUs
        [module._replicate_for_data_parallel() for module in gated("vit").modules()]


class Counting(ModelHook):
    calls = 0

    def post_forward(self, module, output):
        self.calls += 1
        return output


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerates_forward_is_chained_and_outlives_unwrap(hook_first):
    model, plain, hook = bare("vit") if hook_first else gated("vit"), gated("vit"), Counting()
    add_hook_to_module(model.blocks[0], hook)
    if hook_first:
        with_gates(model)
    for each in (model, plain):
        each.set_omega(device=1)
    assert torch.equal(run(model, "vit"), run(plain, "vit"))
    assert torch.equal(run(unwrap(model), "vit"), run(bare("vit"), "vit"))
    assert hook.calls == 2


def test_a_weighted_layer_sum_warns():
    with pytest.warns(UserWarning, match="use_weighted_layer_sum"):
        wrap_transformer(build("wav2vec2", use_weighted_layer_sum=True), DOMAINS)


def test_a_dial_states_its_role_and_its_place():
    model = gated("vit")
    controller = controller_of(model)
    add_gate(model, "phone", Shift(), -1)
    assert controller.dials("erasing") == ["device", "place", "phone"] and not controller.cleans_frames
    before = controller.snapshot()
    controller.purposes["phone"] = Purpose("adapted")
    controller.statistics["means"] = torch.ones(2)
    add_gate(model, "device", Shift(), "frames")
    assert controller.dials("adapted") == compensated_domains(model) == ["phone"] and controller.cleans_frames
    controller.restore(before)
    assert controller.snapshot() == before and not controller.cleans_frames
    with pytest.raises(InputError, match="role is one of"):
        Purpose("hiding")
