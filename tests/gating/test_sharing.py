"""Pushing and revisions, against a folder that stands in for the hub and takes only calls that fit the client's."""

import hashlib
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from markdown_it import MarkdownIt

from congater_audio import AudioClassifier, InputError, fit, load_backbone, load_gates, sweep
from congater_audio.wrapper.controls import controller_of
from tests.backbones.tiny_models import LABELS, noise, save_classifier, tiny_classifier
from tests.evaluation.toys import Toy, clips, loader, toy
from tests.gating.zoo import gated
from tests.released.recording import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    api, heads = mock.create_autospec(huggingface_hub.HfApi), {}
    client = api.return_value

    def upload(*, repo_id, folder_path, **_):
        commit = hashlib.sha1(b"".join(path.read_bytes() for path in sorted(Path(folder_path).iterdir()))).hexdigest()
        heads[repo_id] = shutil.copytree(folder_path, tmp_path / "hub" / commit)
        return huggingface_hub.CommitInfo(f"https://huggingface.co/{repo_id}/commit/{commit}", "", "", commit)

    def download(repo_id, *, revision, allow_patterns):
        return str(tmp_path / "hub" / revision if revision else heads[repo_id])

    client.create_repo.side_effect = lambda name, **_: huggingface_hub.RepoUrl("ada/" + name.rpartition("/")[2])
    client.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    fetch = mock.create_autospec(huggingface_hub.snapshot_download, side_effect=download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch)
    return SimpleNamespace(client=client, heads=heads)


def test_pushed_gates_load_by_revision_and_the_card_has_their_curve(hub):
    model, columns = toy(), clips()
    fit(model, loader(columns), objective="linear")
    result = sweep(model, loader(clips(seed=1)), omegas=[1], probe="linear", names={"device": ["Alice", "Bob"]})
    model.set_omega(device=1)
    first = model.push_gates("gates", sweep=result, backbone="lab/toy", backbone_revision="abc123")
    card = huggingface_hub.ModelCard.load(hub.heads["ada/gates"] / "README.md")
    assert "table_open" in [token.type for token in MarkdownIt("js-default").parse(card.text)]
    assert card.data.base_model == "lab/toy" and "abc123" in card.text and "## Limits" in card.text
    assert all(f"| {value:.3f} |" in card.text for value in result.table["leakage[device]"])
    assert re.search(r"Measured on [\d,]+ clips, with .*linear", card.text)
    assert "Alice" not in card.text
    expected = model(columns["frames"])
    model.set_omega(device=0.5)
    model.push_gates("ada/gates")
    assert "No measurement" in (hub.heads["ada/gates"] / "README.md").read_text("utf-8")
    torch.manual_seed(0)
    assert torch.equal(load_gates(Toy().eval(), "ada/gates", revision=first)(columns["frames"]), expected)


def test_a_pushed_run_loads_and_its_labels_stay_text(hub, tmp_path):
    labels = ["<b>x</b> &amp; `y`", "[a](http://b) **c** ~~d~~ \\", "e\n# f | _g_"]
    metadata = {"backbone": {"name": "lab/tiny", "revision": "abc123"}, "split_was_made": True}
    classifier = tiny_classifier(tmp_path / "model", "wav2vec2", labels, metadata=metadata)
    classifier.set_omega(device=0.5)
    classifier.push_to_hub("ada/run")
    loaded = AudioClassifier.from_pretrained("ada/run")
    assert torch.equal(loaded(noise(1, 4000)), classifier(noise(1, 4000))) and "split_was_made" not in loaded.metadata
    card = huggingface_hub.ModelCard.load(hub.heads["ada/run"] / "README.md")
    (line,) = (token for token in MarkdownIt("js-default").parse(card.text) if "Labels" in token.content)
    assert line.children[-1].content == " " + ", ".join(labels).replace("\n", " ")
    assert card.data.base_model == "lab/tiny" and "abc123" in card.text


@pytest.mark.parametrize(("given", "is_private"), [({}, True), ({"private": False}, False)])
def test_a_new_repository_is_private_unless_the_user_says_otherwise(hub, given, is_private):
    toy().push_gates("ada/gates", **given)
    assert hub.client.create_repo.call_args.kwargs["private"] is is_private


def with_training_data(model):
    controller = controller_of(model)
    controller.known_clips = [{"path": "Alice.wav", "split": "train"}]
    controller.statistics = {"secret means": torch.ones(3)}
    return model


def published(folder):
    return b"".join(path.name.encode() + path.read_bytes() for path in Path(folder).iterdir())


def test_a_pushed_run_holds_no_clip_no_statistics_and_no_edge_of_a_bin(hub):
    classifier = with_training_data(AudioClassifier.from_pretrained(FIXTURES / "version-0.3" / "regression-run"))
    classifier.push_to_hub("ada/run")
    for secret in (b"Alice", b"secret means", b"spectra.safetensors"):
        assert secret not in published(hub.heads["ada/run"])
    assert AudioClassifier.from_pretrained("ada/run").metadata["columns"]["bins"] == {"age": 3}
    assert classifier.metadata["columns"]["bins"] == {"age": [37, 41]}
    assert controller_of(classifier).known_clips and controller_of(classifier).statistics


@pytest.mark.parametrize("run", ["format-2/layer-run", "version-0.3/regression-run"])
def test_a_runs_card_says_once_on_which_clips_and_with_which_probes_it_was_measured(hub, run):
    AudioClassifier.from_pretrained(FIXTURES / run).push_to_hub("ada/run")
    card = (hub.heads["ada/run"] / "README.md").read_text("utf-8")
    assert card.count("valid clips, with linear probes") == 1


def test_statistics_are_pushed_only_on_request_and_clips_never(hub):
    model = with_training_data(toy())
    for with_statistics in (False, True):
        model.push_gates("ada/gates", with_statistics=with_statistics)
        assert (b"secret means" in published(hub.heads["ada/gates"])) == with_statistics
        assert b"Alice" not in published(hub.heads["ada/gates"])


@pytest.mark.filterwarnings("ignore:from_pretrained will restore")
def test_transformers_own_push_is_private_and_holds_no_training_data(tmp_path, monkeypatch):
    def push(model, repo_id, *, private):
        model.save_pretrained(tmp_path)
        return private

    model = with_training_data(gated("ast"))
    monkeypatch.setattr(type(model), "push_to_hub", push)
    assert model.push_to_hub("ada/model") is True
    assert b"gates.json" in published(tmp_path)
    assert b"Alice" not in published(tmp_path) and b"secret means" not in published(tmp_path)


def test_a_refusal_is_one_message_and_private_gates_never_go_public(hub):
    hub.client.model_info.return_value = huggingface_hub.ModelInfo(id="ada/gates", private=False)
    with pytest.raises(InputError, match="is public"):
        toy().push_gates("ada/gates", private=True)
    hub.client.create_repo.side_effect = OSError("401 Unauthorized")
    with pytest.raises(InputError, match=r"401 Unauthorized.*hf auth login"):
        toy().push_gates("ada/gates")
    assert not hub.heads


def test_a_backbone_loads_the_asked_revision_and_names_its_commit(tmp_path, monkeypatch):
    repository, commits = tmp_path / "models--lab--tiny", {"main": "a" * 40, "v1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for width, (branch, commit) in zip((32, 8), commits.items(), strict=True):
        save_classifier(repository / "snapshots" / commit, "wav2vec2", intermediate_size=width)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert transformers.utils.hub.is_offline_mode()
    newest, older = load_backbone("lab/tiny", LABELS), load_backbone("lab/tiny", LABELS, revision="v1")
    assert (newest.revision, newest.model.config.intermediate_size) == (commits["main"], 32)
    assert (older.name, older.revision, older.model.config.intermediate_size) == ("lab/tiny", commits["v1"], 8)
    with pytest.raises(InputError, match="Only a model on the hub"):
        load_backbone(repository / "snapshots" / commits["v1"], LABELS, revision="v1")
