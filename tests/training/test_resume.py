"""An interrupted training goes on to the very weights of an unbroken one."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import congater_audio as ca
from congater_audio.training.checkpoints import STATE_FILE
from tests.training.small_training import KINDS, RESUMED_WITHIN, changed, gated_net, shuffled, state_of, train


class Jitter:
    """A random transform that counts its batches and can interrupt. Its first call is fit's trial batch."""

    def __init__(self, stop_at=None):
        self.batches, self.stop_at = -1, stop_at

    def __call__(self, batch):
        self.batches += 1
        if self.batches == self.stop_at:
            raise KeyboardInterrupt
        return batch | {"frames": batch["frames"] + 0.1 * torch.randn_like(batch["frames"])}

    def forward(self, model, batch):
        """Block gates transform each batch once for all epochs, so their steps are counted and stopped here."""
        if torch.is_grad_enabled():
            self(batch)
        return ca.embed(model, batch["frames"])


def outcome(kind, **options):
    model = gated_net()
    if kind == "robust" and "transform" in options:
        jitter = options.pop("transform")
        options["forward"], jitter.batches = jitter.forward, 0
    history = train(kind, model, shuffled(), **options)
    with torch.no_grad(), model.use_omega(device=float(kind != "task")):
        logits = model(torch.ones(1, 5, 4))
    return state_of(model) | {"logits": logits}, history


def assert_same(found, expected):
    assert not changed(expected[0], found[0])
    assert found[1] == expected[1]


def interrupt(kind, folder, stop_at=5, **options):
    with pytest.raises(KeyboardInterrupt):
        outcome(kind, checkpoint=folder, transform=Jitter(stop_at), **options)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", [*KINDS, "frozen paper"])
@pytest.mark.parametrize(("stop_at", "batches_left"), [(2, 9), (5, 6), (9, 3)])
def test_resuming_after_a_stop_inside_an_epoch(tmp_path, kind, stop_at, batches_left):
    interrupt(kind, tmp_path, stop_at)
    jitter = Jitter()
    assert_same(outcome(kind, checkpoint=tmp_path, transform=jitter), outcome(kind, transform=Jitter()))
    assert jitter.batches == batches_left


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_failed_write_leaves_the_last_checkpoint(tmp_path, monkeypatch, kind, failure):
    write_bytes, writes, kept = Path.write_bytes, itertools.count(), {}

    def fail_the_second(path, content):
        if next(writes) == 0:
            return write_bytes(path, content)
        kept.update(files_in(tmp_path))
        write_bytes(path, content[: len(content) // 2])
        raise failure

    with monkeypatch.context() as patch, pytest.raises(type(failure)):
        patch.setattr(Path, "write_bytes", fail_the_second)
        outcome(kind, checkpoint=tmp_path)
    assert list(kept) == [STATE_FILE] and files_in(tmp_path) == kept
    within = RESUMED_WITHIN[kind]
    torch.testing.assert_close(outcome(kind, checkpoint=tmp_path), outcome(kind), atol=within, rtol=within)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_resuming_after_a_kill_during_the_write(tmp_path):
    command = [sys.executable, "-m", "tests.training.killed_training", tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # or sums round differently
    assert subprocess.run(command, cwd=Path(__file__).parents[2], env=environment).returncode == -signal.SIGKILL
    assert len(files_in(tmp_path)) == 2
    assert_same(outcome("joint", checkpoint=tmp_path), outcome("joint"))
    assert list(files_in(tmp_path)) == [STATE_FILE]


def test_the_fp16_scale_is_resumed(tmp_path):
    def loss(logits, targets):  # large enough to lower the scale in the first epoch
        return 100 * torch.nn.functional.cross_entropy(logits, targets)

    options = {"mixed_precision": "fp16", "loss": loss}
    interrupt("joint", tmp_path, **options)
    resumed = outcome("joint", checkpoint=tmp_path, transform=Jitter(), **options)
    assert_same(resumed, outcome("joint", transform=Jitter(), **options))


@pytest.mark.parametrize(("first", "then"), [("no", "fp16"), ("fp16", "bf16")])
def test_the_precision_may_change_on_resuming(tmp_path, first, then):
    interrupt("joint", tmp_path, mixed_precision=first)
    jitter = Jitter()
    _, history = outcome("joint", checkpoint=tmp_path, transform=jitter, mixed_precision=then)
    assert [epoch["epoch"] for epoch in history] == [1, 2, 3] and jitter.batches == 6


def test_a_drawn_seed_is_resumed(tmp_path):
    interrupt("joint", tmp_path, seed=None)
    model = gated_net()
    torch.manual_seed(99)
    train("joint", model, shuffled(), checkpoint=tmp_path, transform=Jitter(), seed=None)
    assert not changed(model.state_dict(), outcome("joint", transform=Jitter(), seed=None)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_training_is_loaded_and_not_repeated(tmp_path, kind):
    finished, jitter = outcome(kind, checkpoint=tmp_path, transform=Jitter()), Jitter()
    files = files_in(tmp_path)
    assert_same(outcome(kind, checkpoint=tmp_path, transform=jitter), finished)
    assert jitter.batches == 0 and files_in(tmp_path) == files


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("epochs", {"epochs": 4}),
        ("lr", {"lr": 0.5}),
        ("strength", {"strength": 2.0}),
        ("weights", {"domains": ["device"]}),
        ("clips", {"clips": 23}),
        ("objective", {"kind": "robust"}),
        ("gate input", {"reads": "input"}),
        ("class_weights", {"class_weights": [1, 2, 3]}),
        ("loss", {"loss": torch.nn.functional.multi_margin_loss}),
    ],
)
def test_other_settings_are_refused_before_anything_changes(tmp_path, named, change):
    interrupt("joint", tmp_path)
    options = dict(change)
    model, loader = gated_net(reads=options.pop("reads", "output")), shuffled(options.pop("clips", 24))
    files, before = files_in(tmp_path), state_of(model)
    with pytest.raises(ca.InputError, match=f"differs in: .*{named}"):
        train(options.pop("kind", "joint"), model, loader, checkpoint=tmp_path, **options)
    assert files_in(tmp_path) == files and not changed(before, model.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("key", ["frames", "label"])
def test_another_corpus_of_the_same_size_is_refused(tmp_path, kind, key):
    train(kind, gated_net(), shuffled(), checkpoint=tmp_path)
    other = shuffled()
    other.dataset[0][key] = other.dataset[1][key]
    with pytest.raises(ca.InputError, match=f"differs in: the clips' {key}"):
        train(kind, gated_net(), other, checkpoint=tmp_path)


def test_a_loader_that_augments_with_its_own_generator_is_resumed(tmp_path):
    generator = torch.Generator().manual_seed(0)

    def collate_with_noise(items):
        batch = torch.utils.data.default_collate(items)
        return batch | {"frames": batch["frames"] + torch.randn(batch["frames"].shape, generator=generator)}

    loader = torch.utils.data.DataLoader(shuffled().dataset, batch_size=8, collate_fn=collate_with_noise)
    history = train("joint", gated_net(), loader, checkpoint=tmp_path)
    assert train("joint", gated_net(), loader, checkpoint=tmp_path) == history


def test_frozen_gates_are_not_resumed_on_another_backbone(tmp_path):
    interrupt("robust", tmp_path, 8)
    with pytest.raises(ca.InputError, match="differs in: backbone"):
        train("robust", gated_net(seed=5), shuffled(), checkpoint=tmp_path)


@pytest.mark.parametrize("damage", ["truncated", "text", "other tensors"])
def test_a_damaged_checkpoint_is_named(tmp_path, damage):
    interrupt("joint", tmp_path)
    path = tmp_path / STATE_FILE
    if damage == "other tensors":
        torch.save({"weight": torch.ones(2)}, path)
    else:
        path.write_bytes(path.read_bytes()[:500] if damage == "truncated" else b"hello")
    with pytest.raises(ca.InputError, match=f"{STATE_FILE} is damaged"):
        outcome("joint", checkpoint=tmp_path)
