"""A wrapped model's state dict says all that decides its output, and the controller's places and order."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio import fit, load_gates, wrap_transformer
from congater_audio.gates import GATES, Gate
from congater_audio.wrapper.controller import Purpose
from congater_audio.wrapper.controls import controller_of
from congater_audio.wrapper.wrapping import add_gate
from tests.gating.every_place import Shift, with_every_place
from tests.gating.zoo import DOMAINS, bare, build, gated, noise, run
from tests.released.recording import FIXTURES, bare_passt, model_outputs, stored_outputs


@GATES.register("double")
class Double(Gate):
    def options(self):
        return {}

    def forward(self, x, omega):
        return x * (1 + omega)


def fresh(**options):
    return wrap_transformer(bare("vit"), DOMAINS, **options)


def assert_same(twin, model):
    for one in (twin, model):
        one.set_omega(dict.fromkeys(model.get_omega(), 0.7))
    assert torch.equal(run(twin, "vit"), run(model, "vit"))


def is_layout(name):
    return name.endswith("_extra_state")


def with_projection(model, width=16):
    gate = GATES["projection"](width)
    gate.closes_at[:4] = 0.5
    controller_of(model).add_gate("device", gate, "embedding")
    return model


def without_layout(model):
    return {name: tensor for name, tensor in model.state_dict().items() if not is_layout(name)}


@pytest.mark.parametrize("settings", [{"epochs": 1}, {"objective": "linear"}], ids=str)
def test_a_fitted_model_loads_strictly_into_a_fresh_one_and_back(settings):
    model, twin, numbers = fresh(), fresh(), torch.arange(48)
    before = copy.deepcopy(model.state_dict())
    batch = {"x": noise(48, 1, 16, 16), "label": numbers % 3, "device": numbers % 2, "place": numbers // 24}
    fit(model, [batch], seed=0, progress=False, **settings)
    model.cpu().set_omega(device=1)
    stored = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    twin.load_state_dict(dict(sorted(stored.items())))
    assert twin.get_omega() == {"device": 0, "place": 0}
    assert_same(twin, model)
    assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
    model.load_state_dict(before)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_options_order_and_gates_without_weights_travel_also_inside_a_container(dtype):
    model, twin = gated("vit", normalize=True, reads="input", rank=2), fresh()
    for domain, gate in [("place", Shift()), ("loudness", Double())]:
        controller_of(model).add_gate(domain, gate, "embedding")
    state = nn.Sequential(model).state_dict()
    state = {name: tensor.to(dtype) if is_layout(name) else tensor for name, tensor in sorted(state.items())}
    nn.Sequential(twin).load_state_dict(state)
    assert_same(twin, model)


def test_loading_keeps_parameter_objects_and_the_domains_that_are_not_stored():
    model = wrap_transformer(bare("vit"), ["speaker", *DOMAINS])
    before = model.gate_parameters()
    missing = model.load_state_dict(with_every_place(bare("vit")).state_dict(), strict=False).missing_keys
    assert missing and all("speaker" in name for name in missing)
    assert list(map(id, model.gate_parameters())) == list(map(id, before)) and before[-1].any()


def test_purposes_and_statistics_travel():
    model, twin = gated("vit"), fresh()
    controller_of(model).purposes["place"] = Purpose("compensating", "frames")
    controller_of(model).statistics = {"class.means": torch.arange(6.0).view(2, 3).T}
    twin.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert controller_of(twin).purposes == controller_of(model).purposes
    assert_close(controller_of(twin).statistics, controller_of(model).statistics, atol=0, rtol=0)


@pytest.mark.parametrize("only_gates", [False, True])
def test_a_state_dict_of_another_width_changes_nothing(only_gates):
    narrow = with_projection(wrap_transformer(build("ast", hidden_size=8), DOMAINS), width=8)
    state = {name: tensor for name, tensor in narrow.state_dict().items() if ".gates." in name or not only_gates}
    model = gated("ast")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(state, strict=False)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_loading_only_the_known_keys_installs_no_blank_gate():
    model = fresh()
    before = copy.deepcopy(model.state_dict())
    known = {name: tensor for name, tensor in with_projection(gated("vit")).state_dict().items() if name in before}
    with pytest.raises(RuntimeError, match="projection gate for 'device'"):
        model.load_state_dict(known, strict=False)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_the_mean_of_three_checkpoints_loads():
    model, twin = with_projection(gated("vit")), fresh()
    checkpoints = [copy.deepcopy(model.state_dict()) for _ in range(3)]
    twin.load_state_dict({name: sum(state[name] for state in checkpoints) / 3 for name in checkpoints[0]})
    for each in (model, twin):
        each.set_omega(device=1)
    assert_close(run(twin, "vit"), run(model, "vit"))


def test_a_state_dict_of_other_blocks_is_reported():
    with pytest.raises(RuntimeError, match="Unexpected key"):
        fresh().load_state_dict(gated("vit", blocks=[0]).state_dict())


def test_state_dicts_without_a_layout_load_as_version_0_2_fitted_them():
    model = wrap_transformer(bare_passt(), DOMAINS)
    model.load_state_dict(torch.load(FIXTURES / "format-2" / "state.pt", weights_only=True))
    assert model_outputs(model) == stored_outputs(FIXTURES / "format-2" / "state.pt")

    closed_form, twin = gated("vit"), fresh()
    controller_of(closed_form).remove_gates("device", "scaling")
    controller_of(closed_form).add_gate("device", GATES["projection"](16), "embedding")
    twin.load_state_dict(without_layout(closed_form))
    assert_same(twin, closed_form)


def test_frames_are_the_place_behind_the_last_gated_block_and_the_order_is_stored(tmp_path):
    model = gated("vit", blocks=[0])
    controller = controller_of(model)
    controller.add_gate("device", Shift(), "embedding")
    assert not controller.cleans_frames
    for domain, gate in [("place", Shift()), ("device", Shift()), ("device", Double())]:
        add_gate(model, domain, gate, "frames")
    assert controller.cleans_frames and "blocks.0.congater.gates.for_place:shift.by" in model.state_dict()
    controller.sort_gates({"double": -1, "shift": 1})
    order = ["device:double", "device", "place", "place:shift", "device:shift"]
    model.save_gates(tmp_path)
    for one in (model, load_gates(bare("vit"), tmp_path)):
        assert list(one.blocks[0].congater.gates) == [f"for_{key}" for key in order]
        assert_same(one, model)
