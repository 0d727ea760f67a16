"""A wrapped model's state dict says all that decides its output, and the controller's places and order."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio import fit, load_gates, wrap_transformer
from congater_audio.gates import GATES, Gate
from congater_audio.wrapper.controls import controller_of
from congater_audio.wrapper.wrapping import add_gate
from tests.gating.every_place import Shift, with_every_place
from tests.gating.zoo import DOMAINS, bare, gated, noise, run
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


def without_layout(model):
    return {name: tensor for name, tensor in model.state_dict().items() if not name.endswith("_extra_state")}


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
    state = {name: tensor if tensor.is_floating_point() else tensor.to(dtype) for name, tensor in sorted(state.items())}
    nn.Sequential(twin).load_state_dict(state)
    assert_same(twin, model)


def test_loading_keeps_parameter_objects_and_the_domains_that_are_not_stored():
    model = wrap_transformer(bare("vit"), ["speaker", *DOMAINS])
    before = model.gate_parameters()
    missing = model.load_state_dict(with_every_place(bare("vit")).state_dict(), strict=False).missing_keys
    assert missing and all("speaker" in name for name in missing)
    assert list(map(id, model.gate_parameters())) == list(map(id, before)) and before[-1].any()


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
