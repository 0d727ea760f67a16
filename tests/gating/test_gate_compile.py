"""torch.compile, and one model shared by threads and asyncio tasks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

from congater_audio import ConGaterLayer, embed, unwrap
from tests.gating.zoo import (
    FAMILIES,
    gate_gradients,
    inputs_of,
    loss_of,
    noise,
    one_block,
    randomise,
    run,
    with_gates,
)

eager_and_compiled = pytest.mark.parametrize("compiled", [False, True])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole_graph(model, backend="eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


# HuBERT and Data2Vec run their blocks with copies of wav2vec2's code.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("hubert", "data2vec")])
def test_one_whole_graph_serves_every_omega_above_zero(name):
    model, counter = one_block(name), CompileCounter()
    run(model, name)  # some of transformers' models set themselves up in their first call, which does not compile
    compiled = whole_graph(model, counter)
    for omega in (0.3, 0.8, 1):
        compiled.set_omega(device=omega)
        assert_close(run(compiled, name), run(model, name))
    for omega in (0.1, 0.6):
        with compiled.use_omega(device=omega):
            assert_close(run(compiled, name), run(model, name))
    assert counter.frame_count == 1


def test_per_sample_omega_does_not_recompile():
    model, counter = one_block("vit"), CompileCounter()
    compiled = whole_graph(model, counter)
    for omega in ([0.0, 0.5, 1.0], [0.2, 0.0, 0.9]):
        with model.use_omega(device=torch.tensor(omega)):
            assert_close(run(compiled, "vit"), run(model, "vit"))
    assert counter.frame_count == 1


def test_gates_run_though_the_bare_model_was_compiled_first():
    model = unwrap(one_block("vit"))
    compiled = whole_graph(model)
    plain = run(compiled, "vit")
    with_gates(compiled)
    assert torch.equal(run(compiled, "vit"), plain)
    compiled.set_omega(device=1)
    assert_close(run(compiled, "vit"), run(model, "vit"))
    assert not torch.allclose(run(compiled, "vit"), plain)
    assert torch.equal(run(unwrap(compiled), "vit"), plain)


def test_two_compiled_models_keep_their_own_omega():
    first, second = one_block("vit"), one_block("vit")
    first.set_omega(device=0.2)
    second.set_omega(device=0.9)
    for model in (first, second):
        assert_close(run(whole_graph(model), "vit"), run(model, "vit"))


def test_compiled_gradients_survive_a_change_of_omega_before_backward():
    model = one_block("vit")
    model.set_omega(device=0.7, place=0.2)
    expected = gate_gradients(model, loss_of(run(model, "vit")))
    loss = loss_of(run(whole_graph(model, "aot_eager"), "vit"))
    model.set_omega(device=0.1)
    assert_close(gate_gradients(model, loss), expected)


# Probing the processor's vector instructions and precompiling headers would each take longer than this one kernel.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor_reads_omega_at_run_time():
    model = with_gates(torch.nn.Sequential(torch.nn.LayerNorm(8)), blocks=["0"])
    compiled, x = whole_graph(model, "inductor"), noise(3, 4, 8)
    with torch.no_grad():
        for omega in (0.3, 1):
            with model.use_omega(device=omega):
                assert_close(compiled(x), model(x))


def test_a_layer_on_its_own_compiles_whole():
    layer, x, omega = ConGaterLayer(8, ["device"]), noise(3, 4, 8), {"device": torch.tensor([0.0, 0.5, 1.0])}
    randomise(layer.parameters())
    assert_close(whole_graph(layer)(x, omega), layer(x, omega))


@pytest.mark.parametrize("name", ["vit", "ast", "torch-sequence-first"])
def test_embed_reaches_into_a_compiled_model(name):
    model = one_block(name)
    compiled = whole_graph(model)
    model.set_omega(device=0.5)
    compiled(**inputs_of(name))
    for omega in (0.2, 0.9):
        model.set_omega(device=omega)
        assert_close(embed(compiled, **inputs_of(name))[1], embed(model, **inputs_of(name))[1])


@pytest.mark.parametrize("name", ["vit", "torch-sequence-first"])
def test_embed_reaches_into_a_compiled_model_without_gates(name):
    model = unwrap(one_block(name))
    compiled, inputs = whole_graph(model), inputs_of(name)
    compiled(**inputs)
    assert_close(embed(compiled, **inputs)[1], embed(model, **inputs)[1])


def served(compiled, omegas, fullgraph=True):
    """A model to share, and its right output and embedding for each ω."""
    model = one_block("vit")
    shared, expected = torch.compile(model, fullgraph=fullgraph, backend="eager") if compiled else model, {}
    for omega in omegas:
        with model.use_omega(device=omega):
            expected[omega] = embed(model, **inputs_of("vit"))
            embed(shared, **inputs_of("vit"))
    return shared, expected


@eager_and_compiled
def test_threads_keep_their_own_omega(compiled):
    model, expected = served(compiled, [0.0, 0.2, 0.6, 1.0])
    all_inside = threading.Barrier(len(expected), timeout=60)

    def work(omega):
        with model.use_omega(device=omega):
            all_inside.wait()
            return [embed(model, **inputs_of("vit")) for _ in range(10)]

    with ThreadPoolExecutor(len(expected)) as pool:
        for omega, results in zip(expected, pool.map(work, expected), strict=True):
            assert_close(results, [expected[omega]] * 10)
    assert model.get_omega()["device"] == 0


@eager_and_compiled
def test_asyncio_tasks_keep_their_own_omega(compiled):
    # Older compilers cannot read a task's context without breaking the graph.
    model, expected = served(compiled, [0.0, 0.2, 0.6, 1.0], fullgraph=torch.__version__ >= "2.14")

    async def work(omega):
        with model.use_omega(device=omega):
            await asyncio.sleep(0)
            here = embed(model, **inputs_of("vit"))
            return here, await asyncio.to_thread(embed, model, **inputs_of("vit"))

    async def serve():
        return await asyncio.gather(*map(work, expected))

    for omega, results in zip(expected, asyncio.run(serve()), strict=True):
        assert_close(results, (expected[omega],) * 2)
