"""Two CPU processes, launched once by torchrun, and accelerate's trackers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import congater_audio as ca
from tests.backbones.tiny_models import tiny_classifier
from tests.data.tau_folder import write_tau_folder
from tests.haste import rough_reports
from tests.training.small_training import (
    KINDS,
    RESUMED_WITHIN,
    changed,
    clips,
    fixed_batches,
    gated_net,
    shuffled,
    train,
)
from tests.training.two_processes import ODD_COUNT, RATES, analyses, commands

pytestmark = pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    write_tau_folder(folder)
    files = sorted(folder.rglob("*.wav"))[:20]
    table = pd.DataFrame({"path": files, "device": ["a", "b"] * 10, "split": "test"})
    table.to_csv(folder / "clips.csv", index=False)
    tiny_classifier(folder, "passt-mini").save_pretrained(folder / "run")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *launch.split(), "-m", "tests.training.two_processes", folder]
    loopback = socket.if_indextoname(1)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    with (
        (folder / "output.txt").open("w") as output,
        subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=output) as torchrun,
    ):
        try:
            assert torchrun.wait(timeout=900) == 0
        finally:
            torchrun.terminate()  # unlike a kill, this lets it stop its workers
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("kind", KINDS)
def test_both_ranks_end_with_equal_weights_and_figures(ranks, kind):
    first, second = (rank[kind] for rank in ranks)
    assert changed(gated_net().state_dict(), first["weights"])
    assert not changed(first["weights"], second["weights"])
    assert first["history"] == second["history"]


def test_the_ranks_share_out_an_epochs_clips(ranks):
    seen = torch.cat([rank["joint"]["first epoch"] for rank in ranks])
    assert sorted(seen[:, 0, 0].tolist()) == sorted(clip["frames"][0, 0].item() for clip in clips(48))


def test_two_half_batches_update_as_one_whole(ranks):
    model = gated_net(noisy=False)
    train("joint", model, fixed_batches(), **RATES)
    torch.testing.assert_close(ranks[1]["halves"], model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_two_processes_resume_to_the_same_weights(ranks, kind):
    for rank in ranks:
        resumed, unbroken = rank[f"{kind} resumed"]["weights"], rank[kind]["weights"]
        torch.testing.assert_close(resumed, unbroken, atol=RESUMED_WITHIN[kind], rtol=0)


def test_a_checkpoint_that_one_rank_cannot_see_is_refused_by_both(ranks):
    assert all("all machines share" in rank["unshared"] for rank in ranks)


def test_a_non_finite_loss_on_one_rank_stops_both(ranks):
    for rank in ranks:
        assert rank["non-finite"].startswith("TrainingError")
        assert all(tensor.isfinite().all() for tensor in rank["after non-finite"].values())


def test_evaluation_counts_each_clip_once(ranks):
    with rough_reports():
        alone = analyses()
    for shared in (rank["analyses"] for rank in ranks):
        assert set(shared["counted"]["clip_count"]) == {ODD_COUNT} == {shared["tuning"].clips}
        for name in ("sweep", "one batch", "audit"):
            pd.testing.assert_frame_equal(shared[name], alone[name], atol=1e-5)
        for name in ("linear", "adapted", "depths", "depth gates"):
            torch.testing.assert_close(shared[name], alone[name], atol=1e-4, rtol=0)
        assert shared["tuning"].gain == pytest.approx(alone["tuning"].gain, abs=1e-5)


def test_the_recipe_runs_under_torchrun_and_reports_once(folder):
    assert (folder / "output.txt").read_text(encoding="utf-8").count("Accuracy in %") == 1
    assert ca.AudioClassifier.from_pretrained(folder / "recipe/seed-0").metadata["batch_size"] == 60
    assert pd.read_csv(folder / "recipe/table.csv")["Unseen"].between(0, 100).all()


def test_commands_give_one_processs_results_once(folder, tmp_path):
    with rough_reports():
        alone = commands(folder, tmp_path)
    main, other = (torch.load(folder / f"commands-{rank}.pt", weights_only=False) for rank in range(2))
    assert [outcome.status for outcome in main] == [outcome.status for outcome in alone] == [1, 1, 0]
    assert main[0].err.count("missing.wav") == 1 and json.loads(main[2].out) == json.loads(alone[2].out)
    assert not any(outcome.out or "missing.wav" in outcome.err for outcome in other)
    assert not list((folder / "out-1").glob("*"))
    shared, single = (np.load(out / "embeddings.npz") for out in (folder / "out-0", tmp_path))
    assert shared["path"].tolist() == single["path"].tolist() and len(single["path"]) == 5
    np.testing.assert_allclose(shared["embeddings"], single["embeddings"], atol=1e-4)
    pd.testing.assert_frame_equal(*(pd.read_csv(out / "labels.csv") for out in (folder / "out-0", tmp_path)), atol=1e-4)


def test_tensorboard_gets_each_epochs_figures(tmp_path):
    accelerator = ca.make_accelerator(log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("gates")
    history = train("joint", gated_net(), shuffled(), accelerator=accelerator)
    accelerator.end_training()
    events = EventAccumulator(str(tmp_path / "gates")).Reload()
    for name in ("loss", "accuracy", "adversary[device]"):
        assert [event.step for event in events.Scalars(name)] == [1, 2, 3]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([epoch[name] for epoch in history])
