"""Pushing gates to the Hugging Face Hub, without what tells of the training clips."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError, explained
from .controls import controller_of, is_wrapped
from .model_card import Curve, model_card
from .saving import STATISTICS_FILE, save_gates

# An earlier push may have left these, and the new gates do not go with them.
_FILES_OF_TRAINING_DATA = [STATISTICS_FILE, "spectra.safetensors"]


def push_gates(
    model: nn.Module,
    repo_id: str,
    *,
    sweep: Any = None,
    backbone: str | None = None,
    backbone_revision: str | None = None,
    private: bool | None = None,
    token: str | None = None,
    with_statistics: bool = False,
) -> str:
    """Upload a model's gates with a model card, and return the commit's hash for `load_gates(revision=)`.

    The list of the clips that the model has met is never uploaded.

    Args:
        model: A wrapped model.
        repo_id: The repository, which is created if it does not exist.
        sweep: A `SweepResult` of these gates, whose curve the card shows.
        backbone: The hub id of the model that the gates fit; by default the one that a transformers model came from.
        backbone_revision: Its commit. A transformers model does not remember it, so the card has it only if given.
        private: A new repository is private unless this is False. True also refuses one that exists and is public.
        token: By default the one that `hf auth login` stored.
        with_statistics: Also upload the statistics that `adapt` needs. They describe the training clips as they were
            before any gate acted, so they tell of what the gates remove.
    """
    controller = controller_of(model)
    card = model_card(
        repo_id,
        usage=f"from congater_audio import load_gates\n\nmodel = load_gates(model, {repo_id!r})",
        omega=controller.dial.shared.omega,
        backbone=backbone or _origin_of(controller.model),
        revision=backbone_revision,
        curve=None if sweep is None else Curve.of(sweep),
    )

    def save(folder: Path) -> None:
        with training_data_withheld(model, with_statistics=with_statistics):
            save_gates(model, folder)

    return push_folder(repo_id, save, card, private=private, token=token)


def _origin_of(model: nn.Module) -> str:
    """Name a model by its hub id, its folder or its class. A folder's path would tell of the user's machine."""
    source = getattr(model, "name_or_path", "")
    if not source:
        return type(model).__name__
    if Path(source).exists() or Path(source).is_absolute():
        return Path(source).resolve().name
    return source


@contextmanager
def training_data_withheld(model: nn.Module, *, with_statistics: bool = False) -> Iterator[None]:
    """Hide a model's list of clips and its statistics inside the block, so that no way of saving it writes them."""
    if not is_wrapped(model):
        yield
        return
    controller = controller_of(model)
    known_clips = controller.known_clips
    statistics = controller.statistics
    controller.known_clips = []
    if not with_statistics:
        controller.statistics = {}
    try:
        yield
    finally:
        controller.known_clips = known_clips
        controller.statistics = statistics


def push_folder(
    repo_id: str, save: Callable[[Path], None], card: str, *, private: bool | None, token: str | None
) -> str:
    """Upload what `save` writes into a folder, with `card` as its README, and return the commit's hash."""
    import huggingface_hub

    with tempfile.TemporaryDirectory() as scratch:
        # Saving comes first, so that a model that cannot be stored leaves no empty repository behind.
        save(Path(scratch))
        Path(scratch, "README.md").write_text(card, encoding="utf-8")
        hub = huggingface_hub.HfApi(token=token)
        advice = "Check the id, and log in with a token that may write: hf auth login."
        with explained(f"{repo_id!r} could not be pushed to the Hugging Face Hub", advice):
            repository = hub.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
            if private and not hub.model_info(repository).private:  # creating does not change one that exists
                raise InputError(f"{repository} exists and is public, so nothing was pushed. Name another repository.")
            commit = hub.upload_folder(
                repo_id=repository,
                folder_path=scratch,
                delete_patterns=_FILES_OF_TRAINING_DATA,
                commit_message="Upload gates",
            )
    return commit.oid
