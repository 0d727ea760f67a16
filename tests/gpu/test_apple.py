"""Every command that accelerate would run on a Mac's GPU, on a pretend one. `export` always runs on the CPU."""

import math
from unittest import mock

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator

import congater_audio as ca
from tests.cli.program import succeed
from tests.cli.test_demo import shrink_demo
from tests.evaluation.test_compare import voices
from tests.gpu.pretend_apple import APPLE, PretendApple
from tests.haste import rough_reports
from tests.released.recording import write_corpus
from tests.training.small_training import fixed_batches, gated_net

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def apple():
    with rough_reports(), mock.patch.object(Accelerator, "device", APPLE), PretendApple() as pretended:
        yield pretended


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("corpus"))
    table = pd.read_csv(folder / "manifest.csv")
    table.assign(age=table.index * 1.5, tags=table["label"] + ";" + table["place"]).to_csv(folder / "manifest.csv")
    return folder


def fused_step(x):
    optimizer = torch.optim.AdamW([x.requires_grad_()], fused=True)
    x.sum().backward()
    optimizer.found_inf = x.new_ones(())
    optimizer.step()


PLANTED = {
    "float64 on the GPU": lambda x: x.double().cpu(),
    "device and dtype in one call": lambda x: x.to("cpu", torch.float64),
    "non_blocking": lambda x: torch.tensor([1, 2]).to(x.device, non_blocking=True),
    "no kernel for ctc_loss": lambda x: F.ctc_loss(x, x.new_ones(1, dtype=torch.long), [3], [1]),
    "fused AdamW ignores found_inf": fused_step,
    "mixed devices in add": lambda x: x[1:].T + torch.ones(2),
    "mixed devices in __getitem__": lambda x: torch.ones(3)[x[:, 0] > 0],
    "NumPy reads the GPU": lambda x: x.numpy(),
    "a CPU generator for the GPU": lambda x: torch.rand(1, device=x.device, generator=torch.Generator()),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_the_pretend_device_catches_a_planted_fault(apple, fault):
    x = torch.ones(3, 2, device="mps")
    (x[torch.tensor([0])] * torch.tensor(2.0)).cpu().double().numpy()
    assert x.device == APPLE
    assert not apple.faults
    PLANTED[fault](x)
    assert any(found.startswith(f"{fault} at tests/gpu/test_apple.py:") for found in apple.faults)


def run_all(apple, *commands):
    for command in commands:
        before = apple.operations
        succeed(*command)
        assert apple.operations > before, f"{command[0]} did not use the device"
    assert not apple.faults, "\n".join(sorted(apple.faults))


def training(corpus, run, backbone, options):
    backbone = backbone if backbone.startswith("passt") else corpus / backbone
    return ["train", corpus / "manifest.csv", "--backbone", backbone, "--out", run, *options.split()]


def test_the_commands_on_a_classifier(apple, corpus, tmp_path):
    run = tmp_path / "run"
    table = corpus / "manifest.csv"
    options = "--domain device --domain place --keep age --epochs 1 --task-epochs 1 --augment eq --augment mixstyle"
    compared = ["--domain", "device", "--folds", 2, "--step", 1, "--probe", "linear", "--out", tmp_path]
    run_all(
        apple,
        [*training(corpus, run, "passt-mini", options), "--impulse-responses", corpus / "phone"],
        ["sweep", run, table, "--step", 1, "--domain", "device"],
        ["tune", run, table, "--step", 1, "--domain", "device"],
        ["audit", table, "--run", run, "--domain", "device", "--probe", "linear", "--out", tmp_path / "a.html"],
        ["adapt", run, corpus / "phone", "--name", "phone"],
        ["adapt", run, table, "--name", "labelled"],
        ["predict", run, table, "--omega", "phone=1", "--omega", "device=1"],
        ["embed", run, table, "--omega", "labelled=1", "--out", tmp_path / "e.npz"],
        ["compare", table, "--backbone", corpus / "model", *compared],
    )


def test_the_commands_on_a_recogniser(apple, corpus, tmp_path):
    run = tmp_path / "run"
    table = corpus / "manifest.csv"
    run_all(
        apple,
        training(corpus, run, "recogniser", "--domain device --text words --layer 1 --epochs 1"),
        ["sweep", run, table, "--step", 1, "--probe", "linear"],
        ["tune", run, table, "--step", 1],
        ["adapt", run, corpus / "phone", "--name", "phone"],
        ["predict", run, table, "--omega", "phone=1"],
        ["embed", run, table, "--frames", "--omega", "device=1", "--out", tmp_path / "e.npz"],
    )


@pytest.mark.parametrize(
    "options",
    [
        "--domain device --label tags --multi-label --mode joint --class-weights --epochs 1",
        "--domain device --label age --regression --batch-size 12",
        "--domain device --no-labels --epochs 1",
        "--domain device --one-recorder",
        "--domain device --conditional device --objective linear",
    ],
)
def test_other_trainings(apple, corpus, tmp_path, options):
    run_all(apple, training(corpus, tmp_path / "run", "model", f"{options} --task-epochs 1 --seconds 0.1"))


def test_the_demo(apple, tmp_path, monkeypatch):
    shrink_demo(monkeypatch)
    run_all(apple, ["demo", "--epochs", 1, "--out", tmp_path])


def test_a_model_that_stays_on_the_device_is_stored_loaded_and_merged(apple, tmp_path):
    model = gated_net()
    twin = gated_net().to(APPLE)
    frames = fixed_batches()[0]["frames"].to(APPLE)
    ca.fit(model, fixed_batches(), objective="linear", open_channels=3, progress=False)
    model.save_gates(tmp_path)
    twin.load_state_dict(model.state_dict())
    ca.load_gates(ca.unwrap(twin), tmp_path)
    for one in (model, twin):
        one.set_omega(device=0.9)
    torch.testing.assert_close(ca.merge(twin)(frames).cpu(), model(frames).cpu(), atol=1e-4, rtol=0)
    assert not apple.faults, "\n".join(sorted(apple.faults))


def test_a_non_finite_loss_leaves_finite_weights(apple):
    model = gated_net()
    batches = fixed_batches()
    batches[-1]["frames"][0, 0, 0] = math.nan
    with pytest.raises(ca.TrainingError, match="non-finite"):
        ca.fit(model, batches, mode="joint", epochs=1, progress=False)
    assert all(weight.is_mps and weight.isfinite().all() for weight in model.parameters())
    assert not apple.faults


def test_the_solvers_stay_on_the_cpu_when_the_device_is_torchs_default(apple):
    model = gated_net(noisy=False)
    batches = fixed_batches(48)
    x, word, speaker = (tensor.to(APPLE) for tensor in voices(6, 120))
    with torch.device(APPLE):
        ca.fit(model, batches, epochs=1, progress=False)
        erased = ca.DomainEraser().fit_transform(x, word, domain=speaker)
        ca.compare(x, word, speaker, regression=True, omegas=[1], folds=2, probe="linear", progress=False)
    assert erased.is_mps
    assert not apple.faults, "\n".join(sorted(apple.faults))
