"""The projection gate: an even dial that keeps all else, for every kind of task and at awkward sizes."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset
from transformers import WhisperForAudioClassification

import congater_audio as ca
from congater_audio.measures.leakage import leakage
from tests.backbones.tiny_models import tiny_config

WIDTH = 48
WORDS = 12
CONTENT = 6
_world = torch.Generator().manual_seed(0)
MIXING = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=_world)).Q
MEANINGS = 3 * torch.randn(300, CONTENT, generator=_world)
VOICES = 0.5 * torch.randn(600, 20, generator=_world)
COLOURS = 2 * torch.randn(3, 2, generator=_world)


class Net(nn.Module):
    """Its embedding is its input, which mixes a word, a voice and a microphone into all channels."""

    def __init__(self, outputs):
        super().__init__()
        self.block = nn.Identity()
        self.head = nn.Linear(WIDTH, outputs) if outputs else nn.Identity()

    def forward(self, frames):
        return self.head(self.block(frames).mean(1))


def clips(count=960, speakers=range(24), seed=0, words=WORDS):
    generator = torch.Generator().manual_seed(seed)
    word, device = (torch.randint(size, (count,), generator=generator) for size in (words, 3))
    speaker = torch.tensor(speakers).repeat(count)[:count]
    parts = F.pad(torch.cat([MEANINGS[word], VOICES[speaker], COLOURS[device]], 1), (0, 20))
    frames = (parts + 0.3 * torch.randn(count, WIDTH, generator=generator)) @ MIXING
    return {"frames": frames[:, None], "word": word, "speaker": speaker, "device": device}


def fitted(columns=None, targets=None, domains=("speaker",), **options):
    columns = dict(columns or clips())
    model = Net(0 if targets is None else targets.shape[1] if targets.ndim == 2 else int(targets.max()) + 1)
    if targets is not None:
        x = columns["frames"][:, 0]
        if targets.ndim == 2:
            solution = torch.linalg.lstsq(F.pad(x, (0, 1), value=1), targets).solution
            model.head.load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
        else:  # the nearest class mean, in the content
            means = F.normalize(F.one_hot(targets).float(), p=1, dim=0).T @ x @ MIXING[:CONTENT].T @ MIXING[:CONTENT]
            model.head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
        columns["label"] = targets
    ca.wrap_transformer(model.eval(), domains, blocks=["block"], dim=WIDTH)
    return refitted(model, columns, **options)


def refitted(model, columns, **options):
    ca.fit(model, DataLoader(StackDataset(**columns), 64), **{"objective": "linear", "progress": False} | options)
    return model.cpu()


def readable(model, key, speakers=range(100, 110), **omega):
    """By a whitened probe, on clips of speakers that the gates never heard."""
    columns = clips(800, speakers, seed=1)
    with torch.no_grad(), model.use_omega(omega):
        embeddings = ca.embed(model, columns["frames"])[1]
    learning = embeddings[:400], columns[key][:400]
    return leakage(embeddings[400:], columns[key][400:], learn=learning, probe=["whitened_linear"]).value


def test_the_default_dial_is_even_removes_new_speakers_and_keeps_what_no_label_names():
    model = fitted(targets=clips()["word"] % 2, objective=None, seed=0)
    start, *along = (readable(model, "speaker", speaker=omega) for omega in (0, 0.25, 0.5, 0.75, 1))
    removed = [(start - left) / (start - 0.1) for left in along]
    assert removed == sorted(removed)
    assert 0.25 < removed[1] < 0.75
    assert removed[-1] > 0.85
    assert min(readable(model, "word", speaker=omega) for omega in (0.5, 1)) > 0.98


def test_closed_directions_are_exactly_gone_and_zero_is_exactly_the_model():
    model = fitted(open_channels=7)
    frames = clips(200, seed=2)["frames"]
    with model.use_omega(speaker=torch.arange(200) % 2):
        embeddings = model(frames)
    assert torch.equal(embeddings[::2], frames[::2, 0])
    sizes = torch.linalg.svdvals((embeddings[1::2] - embeddings[1::2].mean(0)).double())
    assert sizes[7] < 1e-6 * sizes[0] < sizes[6]


def test_one_dial_leaves_the_other_domain_and_both_remove_both():
    model = fitted(domains=("device", "speaker"))
    known = range(24)
    assert readable(model, "device", known, device=1) < 0.45
    assert readable(model, "speaker", known, device=1) > 0.95
    assert readable(model, "speaker", known, speaker=1) < 0.15
    assert readable(model, "device", known, speaker=1) > 0.85
    assert readable(model, "word", device=1) > 0.98 < readable(model, "word", device=1, speaker=1)
    assert readable(model, "device", known, device=1, speaker=1) < 0.45
    assert readable(model, "speaker", known, device=1, speaker=1) < 0.15


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (lambda word: word % 2, {}),
        (lambda word: torch.stack([word % 2, word % 3 == 0], 1).float(), {"multi_label": True}),
        (lambda word: MEANINGS[word, :2], {"loss": F.mse_loss}),
    ],
    ids=["two classes", "tags", "own loss"],
)
def test_any_task_gets_removal_and_keeps_what_it_does_not_need(targets, options):
    model = fitted(targets=targets(clips()["word"]), **options)
    assert readable(model, "speaker", range(24), speaker=1) < 0.3
    assert readable(model, "word", speaker=1) > 0.95


@pytest.mark.parametrize(("count", "speakers"), [(1500, range(500)), (36, range(3))], ids=["500 values", "36 clips"])
def test_many_values_and_fewer_clips_than_dimensions(count, speakers):
    model = fitted(clips(count, speakers))
    assert readable(model, "speaker", speakers[:10], speaker=1) < 0.6 < readable(model, "word", speakers, speaker=1)


def test_hundreds_of_classes():
    columns = clips(2400, words=300)
    model = fitted(columns, columns["word"])
    model.set_omega(speaker=1)
    assert (model(columns["frames"]).argmax(1) == columns["word"]).float().mean() > 0.98
    assert readable(model, "speaker", range(24), speaker=1) < 0.15


def test_a_large_sorted_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr("congater_audio.runtime.clips.sample_size", lambda values: 400)
    columns = clips(2400)
    seen = []
    columns = {key: values[columns["speaker"].argsort()] for key, values in columns.items()}
    fitted(columns, transform=lambda batch: seen.append(batch["speaker"]) or batch)
    assert sum(map(len, seen[1:])) <= 448
    assert torch.cat(seen).max() >= 22


def test_the_gate_is_stored_compiled_and_exported_without_the_untrained_ones(tmp_path):
    model = fitted()
    frames = clips(4, seed=3)["frames"]
    assert not model.gate_parameters()
    model.set_omega(speaker=0.6)
    expected = model(frames)
    model.save_gates(tmp_path)
    assert torch.equal(ca.load_gates(Net(0), tmp_path)(frames), expected)
    twin = ca.wrap_transformer(Net(0), ["speaker"], blocks=["block"], dim=WIDTH)
    assert not twin.load_state_dict(model.state_dict(), strict=False).unexpected_keys
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(frames), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(frames), expected)
    ca.export_onnx(model, frames, tmp_path / "model.onnx")
    feed = {"frames": frames.numpy(), "omega_speaker": torch.tensor(0.6).numpy()}
    assert_close(torch.from_numpy(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]), expected)


def test_a_forward_that_bypasses_the_model_gets_the_gate_behind_the_last_block():
    model = fitted(forward=lambda model, batch: (None, model.block(batch["frames"]).mean(1)))
    assert model.block.congater.gate("speaker", "projection")
    assert readable(model, "speaker", speaker=1) < 0.2


def test_block_gates_can_be_trained_after_a_linear_fit_and_load_from_a_state_dict():
    model = fitted()
    columns = clips(128)
    ca.fit(model, DataLoader(StackDataset(**columns), 64), epochs=1, progress=False)
    twin = ca.wrap_transformer(Net(0), ["speaker"], blocks=["block"], dim=WIDTH, normalize=True)
    twin.load_state_dict(model.cpu().state_dict())
    for one in (model, twin):
        one.set_omega(speaker=1)
    assert len(model.gate_parameters()) == 2
    assert torch.equal(twin(columns["frames"]), model(columns["frames"]))


def test_domains_fitted_in_separate_calls_act_as_if_fitted_together():
    columns = clips(400)
    together = fitted(columns, domains=("device", "speaker"))
    apart = ca.wrap_transformer(Net(0), ["device", "speaker"], blocks=["block"], dim=WIDTH)
    for domain in ("device", "speaker"):
        refitted(apart, columns, domains=[domain])
    for omega in ({"device": 1}, {"speaker": 0.5}, {"device": 1, "speaker": 1}):
        with together.use_omega(omega), apart.use_omega(omega):
            assert torch.equal(apart(columns["frames"]), together(columns["frames"]))


@pytest.mark.parametrize("keep", [[], ["device"]])
def test_the_eraser_equals_the_linear_objective(keep):
    columns = clips(400)
    model = fitted(columns, columns["word"], keep=keep)
    x = columns["frames"][:, 0]
    eraser = ca.DomainEraser(0.8).fit(x, columns["word"], columns["speaker"], {name: columns[name] for name in keep})
    with model.use_omega(speaker=0.8):
        assert_close(eraser.transform(x), ca.embed(model, columns["frames"])[1])


def test_fit_says_what_it_chose_and_measured(capsys):
    columns = clips(400, range(4))
    model = fitted(columns | {"device": columns["device"] % 2}, columns["word"], ("device", "speaker"), progress=True)
    said = " ".join(capsys.readouterr().err.split())
    count = model.congater_embedding.gate("speaker", "projection")
    assert f"speaker leaves {count.open_channels} of 48 directions open at ω = 1. On 400 clips of 4 values" in said
    assert "could not be measured, since no value could be held out" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep": "word"}, "bare string"), ({"keep": ["speaker"]}, "both kept"), ({"conditional": ["speaker"]}, "labels")],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(ca.InputError, match=message):
        fitted(clips(64), **options)


class NarrowHead(nn.Module):
    """As in HubertForSequenceClassification, a projector lies between the blocks and the head."""

    def __init__(self):
        super().__init__()
        self.block = nn.Identity()
        self.projector = nn.Linear(WIDTH, 8)
        self.head = nn.Linear(8, WORDS)

    def forward(self, frames):
        return self.head(self.projector(self.block(frames)).mean(1))


@pytest.mark.parametrize("again", [{}, {"objective": "robust", "epochs": 1}], ids=["linear", "robust"])
def test_gates_on_frames_work_under_a_narrow_head_and_stay_there_in_a_second_fit(again):
    columns = clips(192)
    model = ca.wrap_transformer(NarrowHead(), ["speaker"], blocks=["block"], dim=WIDTH)
    columns |= {"frames": columns["frames"].repeat(1, 3, 1), "label": columns["word"]}
    refitted(refitted(model, columns, on_frames=True), columns, **again, open_channels=9).set_omega(speaker=1)
    frames = model.block(columns["frames"]).flatten(0, 1)
    assert torch.linalg.matrix_rank(frames - frames.mean(0), rtol=1e-4) == 9


@pytest.mark.parametrize(
    ("targets", "counts"),
    [(lambda x: 1e-3 * x, [8]), (lambda x: x @ MIXING[:CONTENT].T, range(8, 16)), (lambda x: 99 * x, range(24, 48))],
    ids=["closing is harmless", "the content", "nearly all"],
)
def test_a_gate_on_frames_opens_as_many_directions_as_the_task_needs(targets, counts):
    columns = clips(192)
    columns["frames"] = columns["frames"].repeat(1, 2, 1)
    model = fitted(columns, targets(columns["frames"][:, 0]), loss=F.mse_loss, on_frames=True)
    assert model.block.congater.gate("speaker", "projection").open_channels in counts


def test_frames_can_be_cleaned_although_they_vary_far_more_within_a_clip_than_between_clips():
    """The rounding of their scatter in float32 is then larger than the scatter of the clips."""
    torch.manual_seed(0)
    config = tiny_config("whisper", d_model=32, init_std=0.02)
    encoder = WhisperForAudioClassification(config).encoder.eval()
    features = 1e-3 * torch.randn(24, config.num_mel_bins, 2 * config.max_source_positions)
    model = ca.wrap_transformer(encoder, ["speaker"])
    columns = {"input_features": features, "speaker": torch.arange(24) % 3}
    refitted(model, columns, on_frames=True, open_channels=5)
    assert model.layers[-1].congater.gate("speaker", "projection").open_channels == 5


class ForgetfulNet(nn.Module):
    """Its block drops the words from the frames, so that only a depth gate can bring them to the head."""

    def __init__(self):
        super().__init__()
        self.block = nn.Linear(WIDTH, WIDTH, bias=False)
        self.block.load_state_dict({"weight": MIXING[CONTENT:].T @ MIXING[CONTENT:]})
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, frames):
        return self.head(self.block(frames).mean(1))


@pytest.mark.parametrize("options", [{}, {"epochs": 1}], ids=["closed form", "block gates"])
def test_the_projection_erases_behind_the_depth_gate_of_its_dial(options):
    torch.manual_seed(0)
    model = ca.wrap_transformer(ForgetfulNet().eval(), ["speaker"], blocks=["block"], dim=WIDTH)
    columns = clips(480)
    refitted(model, columns | {"label": columns["word"]}, objective="robust", **options)
    assert readable(model, "word") < 0.2
    assert readable(model, "word", speaker=1) > 0.95
    assert readable(model, "speaker") > 0.95
    assert readable(model, "speaker", speaker=1) < 0.25


def test_a_conditional_dial_leaves_a_head_alone_that_never_read_the_domain():
    """The label is faint and two of its pairs with the site are rare, so the clips alone do not show where it lies."""

    def recordings(count, share_of_rare_pairs):
        label = torch.arange(count) % 2
        site = torch.where(torch.rand(count) < share_of_rare_pairs, 1 - label, label)
        x = torch.randn(count, WIDTH)
        x[:, 0] += 1.5 * (label - 0.5)
        x[:, 1] += 4 * (site - 0.5)
        return {"frames": x[:, None], "label": label, "site": site}

    torch.manual_seed(0)
    model = Net(2)
    reads_label = torch.outer(torch.tensor([-1.0, 1.0]), torch.eye(WIDTH)[0])
    model.head.load_state_dict({"weight": reads_label, "bias": torch.zeros(2)})
    ca.wrap_transformer(model.eval(), ["site"], blocks=["block"], dim=WIDTH)
    refitted(model, recordings(400, 0.05), conditional=["site"])

    test = recordings(8000, 0.5)
    pairs = 2 * test["label"] + test["site"]
    worst_pairs = []
    for omega in (0, 0.25, 0.5, 0.75, 1):
        with torch.no_grad(), model.use_omega(site=omega):
            logits, embeddings = ca.embed(model, test["frames"])
        hits = (logits.argmax(1) == test["label"]).float()
        worst_pairs.append((torch.bincount(pairs, hits) / torch.bincount(pairs)).min().item())
    assert min(worst_pairs) > worst_pairs[0] - 0.04
    assert leakage(embeddings[:800], test["site"][:800], probe=["whitened_linear"]).value < 0.85


@pytest.mark.parametrize("speaker_omega", [0.5, 1])
def test_a_dial_that_acts_earlier_does_not_undo_one_that_is_half_on(speaker_omega):
    model = fitted(domains=("device", "speaker"))
    refitted(model, clips(), domains=["speaker"], open_channels=10)
    refitted(model, clips(), domains=["device"], open_channels=12)
    alone = readable(model, "device", range(24), device=0.5)
    assert alone < 0.45
    assert readable(model, "device", range(24), device=0.5, speaker=speaker_omega) < alone + 0.1
