"""Finding, checking and loading PaSST's weights."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor

from ..errors import InputError, explained, explanation
from ..files import StrPath, expanded, read_tensors
from ..hooks.weights import misfits
from .passt import PaSST

AUDIOSET_CLASSES = 527
AUDIOSET_FILE = "passt-s-f128-p16-s10-ap.476-swa.pt"
AUDIOSET_SHA256 = "302903fa8c4aee817b11dc982da0b29aaf8d11a3e722420476d0a12c9db70c2c"
RELEASE_URL = f"https://github.com/kkoutini/PaSST/releases/download/v0.0.1-audioset/{AUDIOSET_FILE}"
# The authors publish nothing on the hub. This is a third party's copy, trusted only through its hash.
HUB_REPO = "OpenMOSS-Team/OmniVAE"
HUB_REVISION = "6bb9ab6dedad19051600c832c441d6cb53661aa0"
HUB_FILE = f"eval/models/t2av/torch_cache/hub/checkpoints/{AUDIOSET_FILE}"

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".safetensors")
SIZES: dict[str, dict[str, Any]] = {
    "base": {"width": 768, "depth": 12, "heads": 12, "random_time_offset": True},
    "mini": {"width": 96, "depth": 4, "heads": 3, "random_time_offset": False},
}


def load_passt(
    weights: StrPath | None = "audioset",
    num_classes: int = AUDIOSET_CLASSES,
    *,
    size: str = "base",
    patchout_freq: int = 0,
    patchout_time: int = 0,
    random_time_offset: bool | None = None,
    filename: str = "model.safetensors",
    revision: str | None = None,
) -> PaSST:
    """Build PaSST, load its weights, and return it in eval mode.

    Args:
        weights: "audioset" downloads the authors' checkpoint and checks its SHA-256. Or a local `.pt` or
            `.safetensors` file, a hub id, or None for random weights.
        num_classes: A count other than the checkpoint's gets a new output layer behind the checkpoint's head norm.
            0 leaves the head out.
        size: "base", or "mini" (4 blocks of width 96), which is small enough to train from scratch on a CPU.
        patchout_freq: Rows of patches to drop in training, out of 12.
        patchout_time: Columns of patches to drop in training; a second of audio has 9.
        random_time_offset: Whether training shifts the time encoding at random. By default only "base" does.
        filename: The file to take when `weights` is a hub id or a folder.
        revision: The revision to take when `weights` is a hub id.
    """
    if size not in SIZES:
        raise InputError(f"PaSST has no size {size!r}. Choose one of: {', '.join(SIZES)}.")
    if weights == "audioset" and size != "base":
        raise InputError(f"There are no AudioSet weights of size {size!r}. Pass weights=None to train it from scratch.")
    options: dict[str, Any] = {**SIZES[size], "patchout_freq": patchout_freq, "patchout_time": patchout_time}
    if random_time_offset is not None:
        options["random_time_offset"] = random_time_offset
    model = PaSST(num_classes, **options)
    if weights == "audioset":
        _load_checkpoint(model, _fetch_audioset())
    elif weights is not None:
        _load_checkpoint(model, _locate(weights, filename, revision))
    return model.eval()


def _fetch_audioset() -> Path:
    """Return the path of the authors' checkpoint, from the first source whose copy has the right hash."""
    # The place where the authors' own packages keep it, so that it is downloaded only once.
    release_copy = Path(torch.hub.get_dir()) / "checkpoints" / AUDIOSET_FILE
    if release_copy.is_file() and _sha256(release_copy) == AUDIOSET_SHA256:
        return release_copy

    def from_hub() -> Path:
        return Path(huggingface_hub.hf_hub_download(HUB_REPO, HUB_FILE, revision=HUB_REVISION))

    def from_release() -> Path:
        release_copy.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(RELEASE_URL, str(release_copy), hash_prefix=AUDIOSET_SHA256)
        return release_copy

    failures = []
    sources = {"the Hugging Face Hub": from_hub, "the authors' release": from_release}
    for source, fetch in sources.items():
        try:
            path = fetch()
        except Exception as error:  # the two clients' errors share no base class
            failures.append(f"{source}: {explanation(error)}")
            continue
        if _sha256(path) == AUDIOSET_SHA256:
            return path
        failures.append(f"{source}: {path} has the wrong SHA-256")
    raise InputError(
        f"PaSST's AudioSet weights could not be fetched ({'; '.join(failures)}). Download {RELEASE_URL} by hand "
        f"(SHA-256 {AUDIOSET_SHA256}), then save it as {release_copy} or pass its path as load_passt(weights=...)."
    )


def _locate(weights: StrPath, filename: str, revision: str | None) -> Path:
    """Return the weights file that a file, a folder or a hub id stands for."""
    path = expanded(weights)
    if path.is_dir():
        path = path / filename
    elif not path.exists() and isinstance(weights, str) and path.suffix not in CHECKPOINT_SUFFIXES:
        problem = f"{weights!r} is no local file, and its {filename} could not be fetched from the Hugging Face Hub"
        with explained(problem, "Check the path or the id, and name another file with filename=."):
            return Path(huggingface_hub.hf_hub_download(weights, filename, revision=revision))
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path.")
    return path


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        state: Any = read_tensors(path)
    else:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # damage can surface as nearly any type
            raise InputError(
                f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
                "Download it again, or save a plain state dict."
            ) from error
    if not _is_state_dict(state):
        raise InputError(f"{path} is not a state dict. Save the model's state_dict() alone.")
    # The authors' training code keeps the transformer in an attribute `net`.
    return {name.removeprefix("net."): tensor for name, tensor in state.items()}


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, Mapping):
        return False
    return all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items())


def _load_checkpoint(model: PaSST, path: Path) -> None:
    """Load every tensor, except that a head for another number of classes keeps its random output layer."""
    state = _read_checkpoint(path)
    model_state = model.state_dict()
    stored_classes = state["head.1.bias"].numel() if "head.1.bias" in state else None
    if stored_classes not in (None, model.num_classes):
        if model.num_classes and stored_classes != AUDIOSET_CLASSES:
            warnings.warn(
                f"{path} was trained for {stored_classes} classes, so a head for {model.num_classes} starts from "
                f"random weights. Pass num_classes={stored_classes} to keep the trained one.",
                stacklevel=3,
            )
        # `head.0` is the head's norm, which goes only if the whole head does.
        replaced = ("head.1." if model.num_classes else "head.", "head_dist.")
        state = {name: tensor for name, tensor in state.items() if not name.startswith(replaced)}
        state |= {name: tensor for name, tensor in model_state.items() if name.startswith(replaced)}
    unfit = misfits(model_state, state)
    if unfit:
        raise InputError(
            f"{path} does not fit this PaSST: {len(unfit)} tensors are missing, extra or of another shape "
            f"({', '.join(unfit[:3])}). Check size=, and that the file is a PaSST with patch stride 10."
        )
    model.load_state_dict(state)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
