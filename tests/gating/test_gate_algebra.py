"""The activation and the layer on their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from congater_audio import ConGaterLayer, InputError, TSigmoid
from tests.gating.zoo import literal_gate, noise, randomise

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)
omegas = st.floats(0, 1)
values = st.lists(st.floats(-200, 200), min_size=1, max_size=8).map(lambda v: torch.tensor(v, dtype=torch.float64))


def trained_layer(domains=("a", "b"), seed=1, **options):
    layer = ConGaterLayer(6, domains, **options)
    randomise(layer.parameters(), seed)
    return layer


@seeded
@given(values, omegas)
def test_the_activation_is_the_published_formula(v, omega):
    assert_close(TSigmoid()(v, omega), 1 - math.log2(1 + omega) / (1 + v.exp()))


@seeded
@given(values)
def test_the_ends_are_exactly_one_and_the_sigmoid(v):
    assert torch.equal(TSigmoid()(v, 0), torch.ones_like(v))
    assert torch.equal(TSigmoid()(v, 1), v.sigmoid())


@seeded
@given(values, omegas, omegas)
def test_a_higher_omega_never_opens_a_gate(v, first, second):
    low, high = (TSigmoid()(v, omega) for omega in sorted((first, second)))
    assert ((high >= 0) & (high <= low + 1e-15) & (low <= 1 + 1e-15)).all()


@seeded
@given(omegas, omegas, st.integers(0, 1000), st.sampled_from([None, 1, 3]), st.booleans())
def test_the_layer_multiplies_by_every_domains_gate(a, b, seed, rank, normalize):
    layer, x = trained_layer(seed=seed, rank=rank, normalize=normalize), noise(2, 3, 6, seed=seed)
    source, expected = F.layer_norm(x, (6,)) if normalize else x, x
    for domain, omega in (("a", a), ("b", b)):
        gate = layer.gate(domain)
        expected = expected * literal_gate(source, gate.weight @ gate.down if rank else gate.weight, gate.bias, omega)
    assert_close(layer(x, {"a": a, "b": b}), expected)
    assert torch.equal(layer(x, {"a": a, "b": b}), layer(x, {"b": b, "a": a}))


@seeded
@given(st.lists(omegas, min_size=1, max_size=4), st.sampled_from([(), (4,), (2, 3)]))
def test_per_sample_omega_is_each_sample_on_its_own(omega, tokens):
    layer, x = trained_layer(), noise(len(omega), *tokens, 6)
    alone = torch.stack([layer(row, {"a": value}) for row, value in zip(x, omega, strict=True)])
    assert_close(layer(x, {"a": torch.tensor(omega)}), alone)


@seeded
@given(omegas, omegas, st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
def test_the_in_place_path_is_bit_identical_and_spares_its_input(a, b, dtype):
    layer, x = trained_layer().to(dtype), noise(2, 3, 6).to(dtype)
    expected = layer(x, {"a": a, "b": b})
    with torch.no_grad():
        assert torch.equal(layer(x, {"a": a, "b": b}), expected)
    assert torch.equal(x, noise(2, 3, 6).to(dtype))


def test_gates_that_are_off_return_the_input_itself():
    x = noise(2, 6)
    assert trained_layer()(x, {"a": 0}) is x
    assert trained_layer()(x) is x


def test_a_new_gate_has_zero_weights_and_bias_five():
    x = noise(2, 6)
    for rank in (None, 2):
        assert_close(ConGaterLayer(6, ["a"], rank=rank)(x, {"a": 1}), x / (1 + math.exp(-5)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_gradients_are_finite_where_the_exponential_overflows(dtype):
    v = torch.tensor([-1e4, -89, 0, 12, 89, 1e4], dtype=dtype, requires_grad=True)
    TSigmoid()(v, 1).sum().backward()
    assert v.grad.isfinite().all() and v.grad[2] == 0.25


def test_a_new_gate_acts_and_learns_in_bfloat16():
    layer = ConGaterLayer(6, ["a"]).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert (layer(torch.ones(1, 6), {"a": 0.2}) < 1).all()
    layer(torch.ones(1, 6, dtype=torch.bfloat16), {"a": 0.2}).sum().backward()
    torch.optim.Adam(layer.parameters(), lr=1e-4).step()
    assert (layer.gate("a").bias < 5).all()


def test_any_text_names_a_domain():
    names = ["type", "training", "half", "a.b", "a%2Eb", "größe", "mic model"]
    layer, x = trained_layer(names), noise(2, 6)
    assert len({layer(x, {name: 1}).sum().item() for name in names}) == len(names)


@pytest.mark.parametrize(
    ("omega", "message"),
    [
        ({"c": 0.5}, "known domains are: a, b"),
        ({"a": 1.1}, r"\[0, 1\]"),
        ({"a": math.nan}, "NaN"),
        ({"a": torch.zeros(3)}, "batch has 2 samples"),
    ],
)
def test_the_layer_refuses_a_bad_omega(omega, message):
    with pytest.raises(InputError, match=message):
        trained_layer()(noise(2, 6), omega)


def test_the_activation_refuses_a_bad_omega():
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        TSigmoid()(noise(2), -0.1)
