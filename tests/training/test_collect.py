"""`Runner.collect`, and the sample and the replay that methods take from it."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import congater_audio as ca
from congater_audio.runtime import clips as clip_tables
from congater_audio.runtime.clips import prepare
from congater_audio.runtime.collected import Setting
from congater_audio.runtime.hardware import Hardware, with_batches
from congater_audio.tasks.choice import TaskOptions
from tests.backbones.tiny_models import CLAP, noise, tiny_classifier, with_random_gates
from tests.evaluation.toys import Toy, clips, loader, toy
from tests.training.small_training import Net, fixed_batches


def prepared(model, batches, target="label"):
    runner, _, found = prepare(model, batches, (), TaskOptions(target), Hardware())
    return runner, found


def clips_through(module):
    counts = []
    module.register_forward_hook(lambda _, args, output: counts.append(len(output)))
    return counts


class Stream(IterableDataset):
    def __iter__(self):
        columns = clips(64)
        return ({key: column[row] for key, column in columns.items()} for row in range(64))


@torch.no_grad()
def test_each_setting_gives_what_the_model_does_and_frozen_blocks_run_once():
    model, batches = with_random_gates(Net(False).eval(), blocks=[1]), fixed_batches()
    runner, _ = prepared(model, batches)
    counts = clips_through(model.blocks[0].mlp)
    collected = runner.collect(batches, [{}, {"device": 0.5}, Setting({"place": 1}, torch.neg)], columns=["label"])
    assert sum(counts) == 2 * 24 and collected.columns["label"].tolist() == [0, 1, 2] * 8
    frames = torch.cat([batch["frames"] for batch in batches])
    for number, (omega, sign) in enumerate([({}, 1), ({"device": 0.5}, 1), ({"place": 1}, -1)]):
        with model.use_omega(omega):
            assert_close((collected.logits[number], collected.embeddings[number]), ca.embed(model, sign * frames))


@torch.no_grad()
def test_padding_stays_out_of_every_tap():
    model, frames = ca.wrap_transformer(Toy().eval(), ["device"]), noise(2, 4, 16)
    batch = {"frames": frames, "attention_mask": torch.tensor([[1, 1, 1, 0]] * 2)}
    taps = ["frames", "deviations", "frame_scatter", "depths"]
    collected, real = prepared(model, [batch], None)[0].collect([batch], taps=taps), model.encoder(frames[:, :3])
    centred = (real - real.mean(1, keepdim=True)).flatten(0, 1).double()
    expected = {"frames": real.mean(1), "deviations": real.std(1, correction=0)}
    expected["depths"] = torch.stack(
        [torch.cat([x.mean(1), x.std(1, correction=0)], 1) for x in (frames[:, :3], real)], 1
    )
    expected["frame_scatter"] = centred.T @ centred / 6
    assert_close({tap: found for tap, (found,) in collected.taps.items()}, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["wavlm", "whisper", CLAP, "passt-mini"])
def test_clips_of_several_lengths_keep_their_order(tmp_path, kind):
    classifier, waveforms, lengths = tiny_classifier(tmp_path, kind), noise(3, 16_000), [16_000, 12_000, 16_000]
    together = [{"waveforms": waveforms, "lengths": torch.tensor(lengths)}]
    alone = [{"waveforms": waveforms[row, None, :n], "lengths": torch.tensor([n])} for row, n in enumerate(lengths)]
    runner, _ = prepared(classifier, together, None)
    found, expected = (
        runner.collect(batches, [{}, {"device": 1}], ["embedding", "frames", "depths", "spectrum"])
        for batches in (together, alone)
    )
    assert_close((found.taps, found.logits), (expected.taps, expected.logits), atol=1e-4, rtol=0)
    assert found.depths[0].shape[1] > 2 and (found.frequency_axis is None) == (kind == "wavlm")


def test_copies_meet_their_own_clips_when_the_clean_ones_were_collected_before():
    def shifted_at_random(items):
        batch = torch.utils.data.default_collate(items)
        return batch | {"frames": batch["frames"] + torch.randn(len(items), 1, 16)}

    runner, found = prepared(toy(), loader(clips(), shuffle=True, collate_fn=shifted_at_random))
    known = replace(found, collected=found.sample(runner, ["embedding"]))
    counts = clips_through(runner.model.head)
    clean, copies = known.sample(runner, ["embedding"], [lambda x: x + 0 * torch.randn_like(x)]).embeddings
    assert_close(copies, clean)
    assert sum(counts) == 96


@pytest.mark.parametrize(("budget", "again"), [(2**31, 0), (1, 24)])
@torch.no_grad()
def test_a_replay_skips_the_frozen_blocks_within_its_budget(monkeypatch, budget, again):
    monkeypatch.setattr(clip_tables, "TAPED_BYTES", budget)
    model = with_random_gates(Net(False).eval(), blocks=[1])
    runner, found = prepared(model, fixed_batches())
    replay = found.replay(runner, 100)
    expected = [runner(dict(batch), {"device": 1}) for batch in replay]
    counts = clips_through(model.blocks[0].mlp)
    for batch in replay:
        runner(batch, {})
    assert_close([runner(batch, {"device": 1}) for batch in replay], expected)
    assert sum(counts) == 24 + again


def test_a_stream_is_sampled_from_all_its_parts():
    batches = DataLoader(Stream(), 8)
    collected = prepared(toy(), batches)[0].collect(batches, columns=["label"], most=16)
    assert collected.columns["label"].tolist() == clips(64)["label"].view(2, 32)[:, :8].flatten().tolist()


@pytest.mark.parametrize("objective", ["linear", "robust"])
def test_a_stream_gives_the_gates_that_a_list_does(objective):
    streamed, listed, frames = toy(), toy(), clips(8, seed=1)["frames"]
    for model, batches in ((streamed, DataLoader(Stream(), 16)), (listed, loader(clips(64), 16))):
        ca.fit(model, batches, objective=objective, seed=0, progress=False)
        model.set_omega(device=1)
    assert_close(streamed(frames), listed(frames), atol=1e-4, rtol=0)


def test_a_loader_that_is_rebuilt_keeps_the_users_options():
    options = {"num_workers": 1, "timeout": 9, "persistent_workers": True, "multiprocessing_context": "spawn"}
    given = loader(clips(), **options)
    rebuilt = with_batches(given, [[0, 1]])
    assert all(getattr(rebuilt, name) == getattr(given, name) for name in options)
