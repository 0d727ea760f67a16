"""Pushing gates to the Hugging Face Hub."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError, explained
from .controls import controller_of
from .saving import save_gates


def push_gates(
    model: nn.Module,
    repo_id: str,
    *,
    sweep: Any = None,
    backbone: str | None = None,
    backbone_revision: str | None = None,
    private: bool | None = None,
    token: str | None = None,
) -> str:
    """Upload what `save_gates` stores, with a model card, and return the commit's hash for `load_gates(revision=)`.

    Args:
        sweep: A `SweepResult` of these gates, whose curve the card shows.
        backbone: The hub id of the model that the gates fit; by default the one that a transformers model came from.
        backbone_revision: Its commit. A transformers model does not remember it, so the card has it only if given.
        private: Whether a new repository is private; by default as the hub decides.
        token: By default the one that `hf auth login` stored.
    """
    from .model_card import Curve, model_card  # the hub's client is slow to import

    controller = controller_of(model)
    if backbone is None and (source := getattr(controller.model, "name_or_path", "")):
        backbone = Path(source).resolve().name if Path(source).exists() or Path(source).is_absolute() else source
    card = model_card(
        repo_id,
        usage=f"from congater_audio import load_gates\n\nmodel = load_gates(model, {repo_id!r})",
        omega=controller.dial.shared.omega,
        backbone=backbone or type(controller.model).__name__,
        revision=backbone_revision,
        curve=None if sweep is None else Curve.of(sweep),
    )
    return push_folder(repo_id, lambda folder: save_gates(model, folder), card, private=private, token=token)


def push_folder(
    repo_id: str, save: Callable[[Path], None], card: str, *, private: bool | None, token: str | None
) -> str:
    """The files are saved first, so that a model that cannot be stored leaves no empty repository behind."""
    import huggingface_hub

    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch))
        Path(scratch, "README.md").write_text(card, encoding="utf-8")
        hub = huggingface_hub.HfApi(token=token)
        advice = "Check the id, and log in with a token that may write: hf auth login."
        with explained(f"{repo_id!r} could not be pushed to the Hugging Face Hub", advice):
            repository = hub.create_repo(repo_id, private=private, exist_ok=True).repo_id
            if private and not hub.model_info(repository).private:  # creating does not change one that exists
                raise InputError(f"{repository} exists and is public, so nothing was pushed. Name another repository.")
            return hub.upload_folder(repo_id=repository, folder_path=scratch, commit_message="Upload gates").oid
