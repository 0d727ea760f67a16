"""Deciding whether the head of a fine-tuned transformers classifier does the task that the data asks for."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from .passt_weights import AUDIOSET_CLASSES

# The values of `problem_type` in a transformers configuration.
CLASSES = "single_label_classification"
TAGS = "multi_label_classification"
NUMBERS = "regression"

_OR_NEW_HEAD = "Or train a new head with new_head=True."


def head_labels(
    config: Any, labels: Sequence[str], *, multi_label: bool = False, regression: bool = False
) -> list[str]:
    """Name each output of a classifier's head, using the data's spelling for those that the data has.

    Names match whatever their case and their separators, so `Dog bark` is `dog_bark`. The result is empty if the head
    plainly does another task. Where that cannot be told, the head is refused.

    Args:
        config: The classifier's transformers configuration.
        labels: The data's classes or tags, or the names of its numbers.
        multi_label: Whether the labels are tags.
        regression: Whether the labels name numbers.
    """
    head_names = [str(name) for _, name in sorted(config.id2label.items())]
    wanted_task = TAGS if multi_label else CLASSES
    if regression:
        wanted_task = NUMBERS
    if _task_of(config) != wanted_task:
        _refuse_undeclared_task(config, head_names, labels, wanted_task)
        return []
    if regression:
        return _match_numbers(head_names, labels)
    return _match_classes(head_names, labels)


def _task_of(config: Any) -> str:
    """Without a `problem_type`, one output is a number and several are classes, as transformers reads them.

    The exception is a head for AudioSet, which is known to give tags.
    """
    if config.problem_type is not None:
        return config.problem_type
    return {1: NUMBERS, AUDIOSET_CLASSES: TAGS}.get(len(config.id2label), CLASSES)


def _refuse_undeclared_task(config: Any, head_names: list[str], labels: Sequence[str], wanted_task: str) -> None:
    """A head that has the data's names, or none, may have been trained for the data's task without saying so."""
    if config.problem_type is not None or len(head_names) == AUDIOSET_CLASSES:
        return
    knows_every_label = all(_position(label, head_names) is not None for label in labels)
    has_an_output_for_each = len(head_names) == len(labels)
    if wanted_task == NUMBERS:
        may_fit = has_an_output_for_each and (knows_every_label or _are_placeholders(head_names))
    else:
        may_fit = knows_every_label or (has_an_output_for_each and _are_placeholders(head_names))
    if may_fit:
        raise InputError(
            f"The model's head has no problem_type, so it counts as {_task_of(config)}, while the data asks for "
            f'{wanted_task}. If it was trained for that, set "problem_type": "{wanted_task}" in its config.json. '
            + _OR_NEW_HEAD
        )


def _match_numbers(head_names: list[str], labels: Sequence[str]) -> list[str]:
    if len(head_names) != len(labels):
        return []
    is_only_output = len(head_names) == 1 and _are_placeholders(head_names)
    if is_only_output or list(map(_plain, head_names)) == list(map(_plain, labels)):
        return list(labels)
    raise InputError(
        f"The model's head predicts {_listed(head_names)}, and the data has {_listed(labels)}. If they are the same, "
        "give them the same names in the data and in the model's id2label. " + _OR_NEW_HEAD
    )


def _match_classes(head_names: list[str], labels: Sequence[str]) -> list[str]:
    has_placeholders = _are_placeholders(head_names)
    positions = {label: _position(label, head_names) for label in labels}
    unknown = [label for label, position in positions.items() if position is None]
    if not unknown:
        return _respelt(head_names, positions)
    are_codes = all(label.isdecimal() for label in labels)
    if (has_placeholders or are_codes) and len(labels) <= len(head_names):
        raise InputError(
            f"The model's head has the labels {_listed(head_names)}, and the data has {_listed(labels)}, so it is "
            "unknown which is which. Give them the same names in the data and in the model's id2label. " + _OR_NEW_HEAD
        )
    # With most labels unknown it is another task. With few, a misspelling or a new class is more likely.
    if 2 * len(unknown) > len(labels):
        return []
    raise InputError(
        f"The model's head knows some of the data's labels, but not {_listed(unknown)}. It has {_listed(head_names)}. "
        "Correct those labels or leave their clips out. " + _OR_NEW_HEAD
    )


def name_in_head(label: str, head_names: list[str]) -> str:
    """Return the head's own spelling of a label, or the label itself if no output has that name."""
    position = _position(label, head_names)
    return label if position is None else head_names[position]


def _position(label: str, head_names: list[str]) -> int | None:
    """Find the one output that `label` names. An unnamed output also answers to its number."""
    if label in head_names:
        return head_names.index(label)
    if _are_placeholders(head_names) and f"LABEL_{label}" in head_names:
        return int(label)
    matches = [position for position, name in enumerate(head_names) if _plain(name) == _plain(label)]
    return matches[0] if len(matches) == 1 else None


def _respelt(head_names: list[str], positions: dict[str, Any]) -> list[str]:
    label_at: dict[int, str] = {}
    for label, position in positions.items():
        if position in label_at:
            raise InputError(
                f"The labels {label_at[position]!r} and {label!r} both match {head_names[position]!r} in the model's "
                "head. Spell them alike. " + _OR_NEW_HEAD
            )
        label_at[position] = label
    return [label_at.get(position, name) for position, name in enumerate(head_names)]


def _are_placeholders(head_names: list[str]) -> bool:
    """Tell whether the names are those that transformers makes up when it is given none."""
    return all(name == f"LABEL_{position}" for position, name in enumerate(head_names))


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded)  # only between words, since -1 is not 1


def _listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most]))
    if len(names) > most:
        return f"{shown} and {len(names) - most:,} more"
    return shown
