"""Frozen blocks run once for each clip, and the result is that of running them every time."""

import pytest
import torch

import congater_audio as ca
from congater_audio.hooks import frozen
from congater_audio.runtime.hardware import Hardware
from congater_audio.runtime.runner import Runner
from tests.backbones.tiny_models import noise, tiny_classifier, with_random_gates
from tests.gating import zoo
from tests.training.small_training import Net, gated_net, shuffled, state_of, train

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="outputs are kept on a CPU only")


class WorksBetweenBlocks(Net):
    def run_block(self, block, tokens):
        return block(tokens).tanh()


def clips_through(module):
    counts = []
    module.register_forward_hook(lambda _, args, output: counts.append(len(output)))
    return counts


def fitted(kind=Net, epochs=5, augment=None, **options):
    model = gated_net(kind=kind, **options)
    counts = clips_through(model.blocks[0].mlp)
    train("robust", model, shuffled(), epochs=epochs, augment=augment)
    return state_of(model), sum(counts)


@pytest.mark.parametrize("options", [{}, {"blocks": [1]}, {"blocks": [1], "reads": "input"}], ids=str)
def test_more_epochs_do_not_run_the_frozen_blocks_again_and_the_gates_are_the_same(monkeypatch, options):
    (kept, few), (_, as_few) = fitted(**options), fitted(epochs=2, **options)
    monkeypatch.setattr(frozen, "BUDGET_BYTES", 0)
    computed, many = fitted(**options)
    assert few == as_few and many >= few + 5 * 24
    torch.testing.assert_close(kept, computed, atol=1e-4, rtol=0)


def test_augmented_clips_are_computed_anew(monkeypatch):
    augment = {"device": lambda frames: frames + torch.randn_like(frames)}
    kept, _ = fitted(augment=augment)
    monkeypatch.setattr(frozen, "BUDGET_BYTES", 0)
    torch.testing.assert_close(kept, fitted(augment=augment)[0], atol=1e-4, rtol=0)


def test_a_model_that_works_between_its_blocks_keeps_nothing():
    (_, long), (_, short) = (fitted(WorksBetweenBlocks, epochs, blocks=[1]) for epochs in (5, 2))
    assert long == short + 3 * 24


@torch.no_grad()
def test_the_budget_bounds_what_is_kept(monkeypatch):
    model, frames = with_random_gates(Net(False).eval(), blocks=[1]), noise(12, 5, 4)
    monkeypatch.setattr(frozen, "BUDGET_BYTES", 8 * 5 * 8 * 4)  # the tokens of eight clips
    runner = Runner(model, Hardware(), {"frames": frames[:2]}, (), None)
    with runner.keeping_frozen_outputs():
        counts = clips_through(model.blocks[0].mlp)
        for part in (*frames.split(4), frames):
            runner({"frames": part}, {})
    assert counts == [4, 4, 4, 4]


@pytest.mark.parametrize("name", zoo.ZOO)
@torch.no_grad()
def test_every_architecture_gives_its_own_result_and_is_left_as_it_was(name):
    model, inputs = zoo.gated(name), zoo.inputs_of(name)

    def forward(model, batch):
        output, embedding = ca.embed(model, **batch)
        return None, torch.cat([embedding, zoo.main_tensor(output).mean().expand(len(embedding), 1)], 1)

    runner, settings = Runner(model, Hardware(), inputs, (), forward), [{}, {"device": 1.0}, {}]
    expected, before = [runner(inputs, omega).embedding for omega in settings], zoo.attributes_of(model)
    with runner.keeping_frozen_outputs():
        found = [runner(inputs, omega).embedding for omega in settings]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert zoo.attributes_of(model) == before


@pytest.mark.parametrize("kind", ["passt-mini", "whisper"])
@torch.no_grad()
def test_padded_clips_are_recognised_in_another_batch(tmp_path, kind):
    model = tiny_classifier(tmp_path, kind).eval()
    batch = {"waveforms": noise(4, 14_000), "lengths": torch.tensor([14_000, 13_500, 13_000, 9000])}
    reverse = {key: value.flip(0) for key, value in batch.items()}
    runner = Runner(model, Hardware(), batch, (), None)
    expected = runner(reverse, {"device": 1.0}).logits
    with runner.keeping_frozen_outputs():
        runner(batch, {})
        counts = clips_through(next(module for name, module in model.named_modules() if name.endswith("fc1")))
        torch.testing.assert_close(runner(reverse, {"device": 1.0}).logits, expected, atol=1e-5, rtol=1e-4)
    assert counts == []
