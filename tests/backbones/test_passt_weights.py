import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio.backbones import passt_weights
from congater_audio.backbones.loading import load_backbone
from congater_audio.backbones.passt_weights import AUDIOSET_FILE, HUB_FILE, HUB_REPO, HUB_REVISION, load_passt
from congater_audio.errors import InputError
from tests.backbones.reference_passt import reference_logits, reference_passt
from tests.backbones.tiny_models import noise

HUB_PATH = f"/{HUB_REPO}/resolve/{HUB_REVISION}/{HUB_FILE}"
RELEASE_PATH = f"/release/{AUDIOSET_FILE}"


@pytest.fixture(scope="module")
def reference():
    return reference_passt()


@pytest.fixture
def checkpoint(reference, tmp_path):
    torch.save(reference.state_dict(), tmp_path / "passt.pt")
    return tmp_path / "passt.pt"


@pytest.fixture(autouse=True)
def host(checkpoint, tmp_path, monkeypatch):
    """A server on loopback in place of both the hub and the authors' release, with a small model as "base"."""
    host = SimpleNamespace(files={}, downloads=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = host.files.get(self.path)
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("X-Repo-Commit", HUB_REVISION)
            self.end_headers()

        def do_GET(self):
            host.downloads.append(self.path)
            self.do_HEAD()
            self.wfile.write(host.files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        download = partial(huggingface_hub.hf_hub_download, endpoint=url, cache_dir=tmp_path / "hub", token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(passt_weights, "RELEASE_URL", url + RELEASE_PATH)
        monkeypatch.setattr(passt_weights, "AUDIOSET_SHA256", hashlib.sha256(checkpoint.read_bytes()).hexdigest())
        monkeypatch.setitem(passt_weights.SIZES, "base", passt_weights.SIZES["mini"])
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        yield host
        server.shutdown()


def assert_same_model(model, reference):
    mel = noise(1, 1, 128, 40)
    assert not model.training
    assert_close(model(mel), reference_logits(reference, mel), atol=1e-4, rtol=0)


def test_default_weights_come_from_the_pinned_hub_revision_once(host, checkpoint, reference):
    host.files = dict.fromkeys([HUB_PATH, RELEASE_PATH], checkpoint.read_bytes())
    assert_same_model(load_passt(), reference)
    assert load_backbone("passt", ["a", "b"]).pretrained
    assert host.downloads == [HUB_PATH]


@pytest.mark.parametrize("hub_files", [{}, {HUB_PATH: b"other bytes"}], ids=["gone", "wrong hash"])
def test_release_stands_in_for_the_hub_copy(host, checkpoint, reference, hub_files):
    host.files = hub_files | {RELEASE_PATH: checkpoint.read_bytes()}
    assert_same_model(load_passt(), reference)
    assert_same_model(load_passt(), reference)
    assert host.downloads.count(RELEASE_PATH) == 1


def test_damaged_cached_copy_is_fetched_again(host, checkpoint, reference, tmp_path):
    host.files = {RELEASE_PATH: checkpoint.read_bytes()}
    load_passt()
    (tmp_path / "torch" / "hub" / "checkpoints" / AUDIOSET_FILE).write_bytes(b"cut short")
    assert_same_model(load_passt(), reference)


@pytest.mark.parametrize("files", [{}, dict.fromkeys([HUB_PATH, RELEASE_PATH], b"other")], ids=["gone", "wrong hash"])
def test_failed_download_says_what_to_fetch_by_hand(host, files, tmp_path):
    host.files = files
    with pytest.raises(InputError, match=rf"Download http.*{AUDIOSET_FILE} by hand.*load_passt\(weights="):
        load_passt()
    assert not list((tmp_path / "torch" / "hub" / "checkpoints").iterdir())


def test_hub_id(host, reference):
    host.files = {"/someone/passt/resolve/v1/model.safetensors": safetensors.torch.save(reference.state_dict())}
    assert_same_model(load_passt("someone/passt", revision="v1"), reference)
    with pytest.raises(InputError, match="'someone/other' is no local file"):
        load_passt("someone/other")


@pytest.mark.parametrize("prefix", ["", "net."])
@pytest.mark.parametrize(("name", "save"), [("a.pt", torch.save), ("a.safetensors", safetensors.torch.save_file)])
def test_local_files(reference, tmp_path, prefix, name, save):
    save({prefix + key: tensor for key, tensor in reference.state_dict().items()}, tmp_path / name)
    assert_same_model(load_passt(str(tmp_path / name)), reference)


def test_new_class_count_keeps_the_head_norm(checkpoint, reference):
    model = load_passt(checkpoint, 10)
    assert torch.equal(model.head[0].weight, reference.head[0].weight)
    assert model.head[1].out_features == 10
    assert isinstance(load_backbone(str(checkpoint), None).model.head, nn.Identity)


def test_dropping_a_fine_tuned_head_warns(tmp_path):
    torch.save(reference_passt(10).state_dict(), tmp_path / "tuned.pt")
    with pytest.warns(UserWarning, match="num_classes=10"):
        load_passt(tmp_path / "tuned.pt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {name: tensor for name, tensor in state.items() if name != "norm.bias"}, r"\(norm.bias\)"),
        (lambda state: state | {"extra": torch.zeros(1)}, r"\(extra\)"),
        (lambda state: state | {"cls_token": torch.zeros(1, 1, 5)}, r"\(cls_token\)"),
        (lambda state: {"state_dict": state}, "not a state dict"),
        (lambda state: state | {"options": SimpleNamespace()}, "never unpickled"),
    ],
)
def test_loading_is_strict(reference, tmp_path, change, cause):
    torch.save(change(dict(reference.state_dict())), tmp_path / "changed.pt")
    with pytest.raises(InputError, match=cause):
        load_passt(tmp_path / "changed.pt")


def test_bad_sources_are_refused(checkpoint):
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    with pytest.raises(InputError, match="damaged"):
        load_passt(checkpoint)
    with pytest.raises(InputError, match="does not exist"):
        load_passt("absent.pt")
    with pytest.raises(InputError, match="weights=None"):
        load_passt(size="mini")
    with pytest.raises(InputError, match="base, mini"):
        load_passt(None, size="huge")
