"""What each of two processes does under torchrun. It stores its results in the folder given, for the tests to read."""

import gc
import sys
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import congater_audio as ca
from congater_audio.backbones.passt_weights import SIZES
from congater_audio.runtime.hardware import Hardware
from congater_audio.runtime.runner import Runner
from examples import asc_passt
from tests.cli.program import invoke
from tests.gating.every_place import with_depth_gate
from tests.haste import rough_reports
from tests.training import two_depths
from tests.training.small_training import KINDS, WIDTH, clips, gated_net, shuffled, state_of, train

ODD_COUNT = 37
RATES = {"lr": 0.01, "backbone_lr": 0.001}
RECIPE = "--backbone passt-mini --epochs 1 --runs 1 --batch-size 60 --seconds 0.2 --step 1 --probe none --workers 0"


def clip_count(logits, targets):
    return len(targets)


@torch.no_grad()
def linear_logits(loader):
    model = gated_net()
    ca.fit(model, loader, objective="linear", open_channels=3, progress=False)
    model.set_omega(device=1, location=0.5)
    return model.cpu()(clips()[0]["frames"][None])


@torch.no_grad()
def adapted_logits():
    model, coloured = gated_net(), [clip | {"frames": clip["frames"] + torch.arange(4)} for clip in clips(ODD_COUNT)]
    with warnings.catch_warnings(action="ignore"):  # of too few clips
        ca.adapt(model, DataLoader(coloured, batch_size=8), shuffled(), name="new", frequency_axis=-1)
    model.set_omega(new=1)
    return model.cpu()(coloured[0]["frames"][None])


def logits_behind_depth_gates():
    """A depth gate and a recorder's gate, each of which reads labels."""

    def loader(batch):
        return DataLoader([dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)], 16)

    recorders = [two_depths.recorded(30, two_depths.colour(seed), seed=seed, device=seed) for seed in range(5)]
    model = two_depths.wrapped()
    ca.fit(model, loader(two_depths.joined(*recorders[:4])), progress=False)
    ca.adapt(model, loader(recorders[4]), name="new", progress=False)
    assert model.congater_embedding.gate("device", "depth").depths
    model.set_omega(device=1)
    return model.cpu()(recorders[4]["mel"]).detach()


def commands(folder, out):
    """One of the files is missing."""
    run, table = folder / "run", folder / "clips.csv"
    files = [*sorted(folder.rglob("*.wav"))[:5], folder / "missing.wav"]
    return [
        invoke("embed", run, *files, "--out", out / "embeddings.npz", "--omega", "device=1"),
        invoke("predict", run, *files, "--out", out / "labels.csv"),
        invoke(
            "audit",
            table,
            "--run",
            run,
            "--domain",
            "device",
            "--probe",
            "linear",
            "--json",
            "--out",
            out / "audit.html",
        ),
    ]


def depth_sums(loader):
    """The depths and the logits behind a gate that reads them, added up over a stream."""
    model, example = gated_net(), {"frames": next(iter(loader))["frames"]}
    with_depth_gate(model, example, block_width=WIDTH)
    runner, sums = Runner(model, Hardware(), example, (), None), {"depths": 0, "logits": 0}
    for part in runner.stream(loader, [{"device": 1}], ["depths"]):
        sums["depths"] += part.depths[0].double().sum(0)
        sums["logits"] += part.logits[0].double().sum(0)
    return runner.hardware.summed(sums)


def analyses():
    model, loader = gated_net(), DataLoader(clips(ODD_COUNT), batch_size=8)
    for weight in model.gate_parameters():
        torch.nn.init.normal_(weight)
    options = {"omegas": [0.5, 1], "progress": False}
    return {
        "sweep": ca.sweep(model, loader, DataLoader(clips(), batch_size=8), probe="paper", **options).table,
        "counted": ca.sweep(model, loader, probe=None, metric=clip_count, **options).table,
        "one batch": ca.sweep(model, DataLoader(clips(9), batch_size=16), probe=None, **options).table,
        "audit": ca.audit(model, loader, ["device"], progress=False).table,
        "linear": linear_logits(loader),
        "adapted": adapted_logits(),
        "depths": depth_sums(loader),
        "depth gates": logits_behind_depth_gates(),
        "tuning": ca.tune_omega(model, loader, omegas=[0.5, 1]),
    }


def on_halves_of_the_batches():
    model = gated_net(noisy=False)
    train("joint", model, DataLoader(clips(), batch_size=4), **RATES)
    return state_of(model)


def trained(kind, rank, stop_at=None, **options):
    model, batches = gated_net(seed=rank), []  # each rank starts from other weights

    def note(batch):
        batches.append(batch["frames"])
        if len(batches) == stop_at:
            raise KeyboardInterrupt
        return batch

    history = train(kind, model, shuffled(48), transform=note, **options)
    return {"weights": state_of(model), "history": history, "first epoch": torch.cat(batches[1:4] or batches)}


def error_of(action):
    try:
        action()
    except (ca.CongaterError, KeyboardInterrupt) as error:
        return repr(error)
    return None


def main(folder):
    accelerator = ca.make_accelerator()
    rank = accelerator.process_index
    results = {"analyses": analyses(), "halves": on_halves_of_the_batches()}
    for kind in KINDS:
        results[kind] = trained(kind, rank)
        error_of(lambda kind=kind: trained(kind, rank, stop_at=9 if kind == "robust" else 6, checkpoint=folder / kind))
        results[f"{kind} resumed"] = trained(kind, rank, checkpoint=folder / kind)
    results["unshared"] = error_of(lambda: trained("joint", rank, checkpoint=folder / ("joint", "elsewhere")[rank]))

    items, model = clips(), gated_net()
    items[-1]["frames"][0, 0] = float("nan")
    results["non-finite"] = error_of(lambda: train("joint", model, DataLoader(items, batch_size=4)))
    results["after non-finite"] = state_of(model)
    torch.save(results, folder / f"rank-{rank}.pt")
    torch.save(commands(folder, folder / f"out-{rank}"), folder / f"commands-{rank}.pt")

    asc_passt.PUBLISHED = {(0.0, 0.0): asc_passt.PUBLISHED[0, 0]}  # a grid of 4 settings, and not 16
    SIZES["mini"] |= {"width": 12, "depth": 1}
    asc_passt.main([str(folder), "--out", str(folder / "recipe"), *RECIPE.split()])


if __name__ == "__main__":
    gc.freeze()  # spares each collection all that was imported
    with rough_reports():
        main(Path(sys.argv[1]))
