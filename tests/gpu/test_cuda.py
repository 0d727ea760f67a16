"""What only a GPU can show. Without CUDA all of it is skipped."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import congater_audio as ca
from congater_audio.training import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"
DOMAINS = ["device", "location"]
LABELS = ["low", "middle", "high"]
SAMPLES = 8_000
# Convolutions run in TF32 by default, which keeps about three digits.
CLOSE = {"atol": 5e-3, "rtol": 5e-3}


def small_passt(*, trained_gates=False):
    torch.manual_seed(0)
    passt = ca.PaSST(len(LABELS), width=32, depth=2, heads=2, patchout_freq=6).eval()
    ca.wrap_transformer(passt, DOMAINS)
    if trained_gates:
        for weight in passt.gate_parameters():
            nn.init.normal_(weight, std=0.3)
    return passt


def small_classifier():
    return ca.AudioClassifier(ca.PaSSTMel(), small_passt(trained_gates=True), LABELS)


def clips(count=48):
    generator = torch.Generator().manual_seed(count)
    time = torch.arange(SAMPLES) / 32_000
    items = []
    for index in range(count):
        label = index % 3
        device = index // 3 % 2
        location = index // 6 % 2
        noise = torch.randn(SAMPLES, generator=generator) * (0.01, 0.1)[device]
        waveform = 0.3 * torch.sin(2 * math.pi * 400 * 3**label * time) + noise
        items.append({"waveforms": waveform, "label": label, "device": device, "location": location})
    return DataLoader(items, batch_size=8, pin_memory=torch.cuda.is_available())


def to_mel():
    mel = ca.PaSSTMel().to(DEVICE)
    mixstyle = ca.FreqMixStyle(p=1)

    def transform(batch):
        return {"mel": mixstyle(mel(batch["waveforms"]))} | {key: batch[key] for key in ("label", *DOMAINS)}

    return transform


@pytest.mark.parametrize("omega", [0.0, 0.4, torch.tensor([0.0, 0.3, 0.7, 1.0])], ids=["off", "number", "per-clip"])
def test_gates_and_their_gradients_equal_the_cpus(omega):
    on_cpu = small_passt(trained_gates=True)
    mel = torch.randn(4, 1, 128, 26)
    results = []
    for model, device in ((on_cpu, "cpu"), (copy.deepcopy(on_cpu).to(DEVICE), DEVICE)):
        with model.use_omega(device=omega, location=omega):
            logits = model(mel.to(device))
        logits.square().mean().backward()
        results.append([logits, *(weight.grad for weight in model.gate_parameters() if weight.grad is not None)])
    torch.testing.assert_close(results[1], results[0], check_device=False, **CLOSE)


def test_gates_at_zero_leave_the_model_bit_for_bit():
    gated = small_passt(trained_gates=True).to(DEVICE)
    bare = ca.unwrap(copy.deepcopy(gated))
    mel = torch.randn(4, 1, 128, 26, device=DEVICE)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(gated(mel), bare(mel))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("mode", ["frozen", "joint"])
def test_fit_in_half_precision(mode, precision):
    model = small_passt()
    seen = set()
    before = model.patch_embed.proj.weight.detach().clone()
    model.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    history = ca.fit(
        model, clips(), mode=mode, epochs=3, transform=to_mel(), mixed_precision=precision, seed=0, progress=False
    )
    assert {"bf16": torch.bfloat16, "fp16": torch.float16}[precision] in seen
    assert all(math.isfinite(epoch["loss"]) for epoch in history)
    for weight in model.parameters():
        assert weight.device.type == DEVICE
        assert weight.dtype == torch.float32
        assert weight.isfinite().all()
    assert all(weight.any() for weight in model.gate_parameters())
    assert torch.equal(model.patch_embed.proj.weight.cpu(), before) == (mode == "frozen")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("mode", ["frozen", "joint"])
def test_a_training_step_never_waits_for_the_gpu(mode, precision, monkeypatch):
    model = small_passt()
    transform = to_mel()
    watched = []
    make_step = loop.Step

    def watching(epoch, number, *more):
        """Forbids waiting in the middle of an epoch. At its ends, state is set up and the loss is checked."""
        torch.cuda.set_sync_debug_mode("error" if 2 <= number < 5 else "default")
        watched.append(number)
        return make_step(epoch, number, *more)

    monkeypatch.setattr(loop, "Step", watching)
    options = {"mode": mode, "mixed_precision": precision, "seed": 0, "progress": False}
    try:
        ca.fit(model, clips(), epochs=2, transform=transform, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert watched == 2 * list(range(6))


def test_a_non_finite_loss_leaves_finite_weights():
    model = small_passt()
    batches = list(clips())
    batches[2]["waveforms"][0, 0] = math.nan
    with pytest.raises(ca.TrainingError, match="non-finite"):
        ca.fit(model, batches, mode="joint", epochs=1, transform=to_mel(), mixed_precision="bf16", progress=False)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_checkpoint_resumes_on_the_gpu(tmp_path):
    first = small_passt()
    second = small_passt()
    options = {"mode": "joint", "epochs": 2, "seed": 0, "mixed_precision": "fp16", "progress": False}
    transform = to_mel()
    calls = iter(range(9))

    def interrupted(batch):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return transform(batch)

    ca.fit(first, clips(), transform=transform, **options)
    with pytest.raises(KeyboardInterrupt):
        ca.fit(small_passt(), clips(), transform=interrupted, checkpoint=tmp_path, **options)
    assert (tmp_path / "training-state.pt").exists()
    ca.fit(second, clips(), transform=transform, checkpoint=tmp_path, **options)
    # Some CUDA kernels add in no fixed order, so the last bits may differ.
    torch.testing.assert_close(second.gate_parameters(), first.gate_parameters(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_omega_of_the_forward_pass(reentrant):
    """On a GPU the backward pass runs in another thread, which never saw the `use_omega` block."""
    model = small_passt(trained_gates=True).to(DEVICE)
    block = model.blocks[0]
    tokens = torch.randn(2, 5, 32, device=DEVICE, requires_grad=True)
    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        model.zero_grad()
        with model.use_omega(device=0.7):
            loss = run(tokens).square().mean()
        loss.backward()
        gradients.append([weight.grad for weight in model.gate_parameters() if weight.grad is not None])
    assert len(gradients[0]) == 2
    torch.testing.assert_close(gradients[1], gradients[0])


def logits_on_cpu(model, loader, **omega):
    with torch.no_grad(), model.use_omega(**omega):
        return torch.cat([model(batch["waveforms"]) for batch in loader])


@pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
@pytest.mark.parametrize(("probe", "precision"), [("converged", "no"), ("paper", "bf16")])
def test_sweep_agrees_with_the_cpu(probe, precision):
    model = small_classifier()
    loader = clips(24)
    labels = torch.cat([batch["label"] for batch in loader])
    hits = [int((logits_on_cpu(model, loader, device=omega).argmax(1) == labels).sum()) for omega in (0, 1)]
    options = {"domains": ["device"], "omegas": [1], "probe": probe, "mixed_precision": precision, "progress": False}
    table = ca.sweep(model, loader, clips(), **options).table
    assert next(model.parameters()).device.type == "cpu"
    assert table["leakage[device]"].between(0, 1).all()
    assert table["fidelity"][1] < 0.999
    if precision == "no":
        assert (24 * table["accuracy"]).tolist() == pytest.approx(hits, abs=1.5)
        assert table["leakage[device]"][0] > 0.9  # the two devices' noise is 20 dB apart


def test_tune_omega_finds_the_cpus_best_setting():
    model = small_classifier()
    loader = clips(24)
    labels = torch.cat([batch["label"] for batch in loader])
    losses = {
        omega: nn.functional.cross_entropy(logits_on_cpu(model, loader, device=omega), labels).item()
        for omega in (0.0, 0.5, 1.0)
    }
    tuning = ca.tune_omega(model, loader, domains=["device"], omegas=losses)
    assert next(model.parameters()).device.type == "cpu"
    assert losses[tuning.best["device"]] == pytest.approx(min(losses.values()), abs=1e-3)


def test_predict_agrees_with_the_cpu(tmp_path):
    model = small_classifier()
    model.set_omega(device=0.9)
    recordings = [torch.randn(SAMPLES) / 10, torch.randn(3 * SAMPLES) / 10]
    expected = model.predict(recordings, sample_rate=32_000)
    model.to(DEVICE).save_pretrained(tmp_path)
    for other in (model, ca.AudioClassifier.from_pretrained(tmp_path)):
        for found, wanted in zip(other.predict(recordings, sample_rate=32_000), expected, strict=True):
            assert found.scores == pytest.approx(wanted.scores, abs=5e-3)


@pytest.mark.parametrize("objective", ["robust", "linear"])
def test_a_fitted_dial_agrees_with_the_cpu_on_clips_of_many_lengths(objective):
    model = ca.AudioClassifier(ca.PaSSTMel(), small_passt(), LABELS)
    ca.fit(model, clips(), objective=objective, epochs=2, seed=0, progress=False)
    model.set_omega(device=0.7, location=1)
    recordings = [torch.randn(SAMPLES + 700 * step) / 10 for step in range(6)]
    found = model.embed(recordings, sample_rate=32_000)
    expected = torch.cat([model.cpu().embed(recording, sample_rate=32_000) for recording in recordings])
    torch.testing.assert_close(found, expected, **CLOSE)
