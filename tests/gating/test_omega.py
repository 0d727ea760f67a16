"""The ω methods."""

import copy
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio import InputError, gate_parameters, get_omega, set_omega, use_omega, wrap_transformer
from tests.gating.zoo import DOMAINS, bare, gate_gradients, gated, loss_of, run


def test_domains_not_named_keep_their_value():
    model = gated("vit")
    model.set_omega(device=0.9)
    model.set_omega({"place": np.float32(0.5)})
    model.get_omega()["device"] = 0.1
    assert model.get_omega() == {"device": 0.9, "place": 0.5}


def test_a_domain_may_have_an_arguments_name():
    model = wrap_transformer(bare("vit").train(), ["model", "omega", "self"])
    set_omega(model, model=0.1, omega=0.2, self=0.3)
    assert get_omega(model) == {"model": 0.1, "omega": 0.2, "self": 0.3}


@pytest.mark.parametrize("method", [set_omega, use_omega])
@pytest.mark.parametrize(
    ("omega", "message"),
    [
        ({"speaker": 0.5}, "Unknown domain 'speaker'.*device, place"),
        ({"place": 1.01}, r"'place' must lie in \[0, 1\]"),
        ({"place": -1}, r"\[0, 1\]"),
        ({"place": math.nan}, "NaN"),
        ({"place": "0.5"}, "must be a number"),
        ({"place": torch.tensor([0.5, math.nan])}, "NaN|one number"),
        ({"place": torch.zeros(3, 1)}, "one value a sample"),
    ],
)
def test_a_refused_call_changes_nothing(method, omega, message):
    model = gated("vit")
    with pytest.raises(InputError, match=message):
        method(model, {"device": 0.5} | omega)
    assert model.get_omega() == {"device": 0, "place": 0}


def test_a_number_without_a_domain_is_refused():
    with pytest.raises(InputError, match=r"as in device=0\.9"):
        gated("vit").set_omega(0.9)


def test_use_omega_nests_follows_shared_values_and_ends_on_an_error():
    model = gated("vit")
    with pytest.raises(KeyError), model.use_omega(device=0.3):
        model.set_omega(device=1, place=0.2)
        assert model.get_omega() == {"device": 0.3, "place": 0.2}
        with model.use_omega(place=0.8):
            assert model.get_omega() == {"device": 0.3, "place": 0.8}
            assert copy.deepcopy(model).get_omega() == {"device": 1, "place": 0.2}
        raise KeyError
    assert model.get_omega() == {"device": 1, "place": 0.2}


def test_per_sample_omega_of_another_length_is_refused():
    model = gated("vit")
    with pytest.raises(InputError, match="batch has 3 samples"), model.use_omega(device=torch.ones(2)):
        run(model, "vit")


def test_omega_can_be_learned():
    model, omega = gated("vit").double(), torch.tensor([0.2, 0.5, 0.8], dtype=torch.float64, requires_grad=True)

    def logits(omega):
        with model.use_omega(device=omega):
            return run(model, "vit", torch.float64)

    assert torch.autograd.gradcheck(logits, omega)


def test_changing_omega_spares_a_pending_backward_pass():
    model = gated("vit")
    with torch.inference_mode():
        model.set_omega(device=0.5, place=0.5)
    expected, loss = gate_gradients(model, loss_of(run(model, "vit"))), loss_of(run(model, "vit"))
    model.set_omega(device=1, place=0)
    assert_close(gate_gradients(model, loss), expected)


def test_omega_never_touches_requires_grad():
    model = gated("vit")
    model.gate_parameters("device")[0].requires_grad_(False)
    before = [parameter.requires_grad for parameter in model.parameters()]
    model.set_omega(device=1, place=0)
    assert [parameter.requires_grad for parameter in model.parameters()] == before


def test_untrained_gates_warn_once_and_only_in_eval_mode():
    model = wrap_transformer(bare("vit"), DOMAINS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gated("vit").set_omega(device=1)
        model.train().set_omega(place=1)
        model.eval().set_omega(device=0)
        assert not caught
        model.set_omega(device=0.5)
        model.set_omega(device=1)
    assert len(caught) == 1 and "'device' were never trained" in str(caught[0].message)


def test_gate_parameters_are_exactly_the_added_ones():
    model = gated("vit")
    device, place = (set(model.gate_parameters(domain)) for domain in DOMAINS)
    own = dict(bare("vit").named_parameters())
    assert device.isdisjoint(place)
    assert device | place == set(gate_parameters(model)) == {p for key, p in model.named_parameters() if key not in own}
    with pytest.raises(InputError, match="Unknown domain"):
        model.gate_parameters("speaker")


def test_the_functions_reach_one_model_inside_a_container():
    model = gated("vit")
    set_omega(nn.Sequential(model), device=0.4)
    assert model.get_omega()["device"] == 0.4
    with pytest.raises(InputError, match="several wrapped models"):
        get_omega(nn.Sequential(model, gated("vit")))
