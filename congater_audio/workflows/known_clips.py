"""What a model remembers of the clips that it has met, so that none which it learnt from is scored as held out.

Each remembered clip has a path, a fingerprint of its file, its start, end and channel, its value of each domain,
and a split. That split is `train` or `adapt` for a clip that a dial learnt from. Where the training made the split
itself, its `valid` and `test` clips are remembered too. The list is stored beside the gates, and is never pushed.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from torch import nn

from ..data.dataset import manifest_behind
from ..data.manifest import Manifest
from ..data.report import name_rows
from ..errors import InputError
from ..wrapper.controls import controller_of, is_wrapped

_LEARNT_SPLITS = ("train", "adapt")
_CLIP_COLUMNS = ["path", "fingerprint", "start", "end", "channel", "split"]
_DOMAIN_PREFIX = "domain:"
# Neighbouring segments whose times were rounded or added up may seem to share this much.
_TOUCHING_SECONDS = 1e-3


def remember_training(model: nn.Module, manifest: Manifest) -> None:
    """Remember the `train` rows, and all the others too if their split was made and is written down nowhere else."""
    rows = manifest if manifest.split_was_made else manifest.select("train")
    clips = _describe(rows, model).assign(split=rows.table["split"])
    for domain in rows.domains:
        clips[_DOMAIN_PREFIX + domain] = rows.table[domain]
    _remember(model, clips)


def remember_training_loader(model: nn.Module, loader: object) -> None:
    """Remember all of a loader's clips as `train`, if it says what their files are."""
    manifest = manifest_behind(loader)
    if manifest is not None:
        remember_training(model, replace(manifest, table=manifest.table.assign(split="train")))


def remember_adaptation(model: nn.Module, manifest: Manifest) -> None:
    """Remember every row as learnt from, whatever its split."""
    _remember(model, _describe(manifest, model).assign(split="adapt"))


def knows_clips(model: nn.Module) -> bool:
    """Tell whether the model remembers any clip."""
    return is_wrapped(model) and bool(controller_of(model).known_clips)


def seen_codes(model: nn.Module, names: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    """For each domain whose training values the model remembers, give their positions among `names`."""
    if not knows_clips(model):
        return {}
    known = _known_clips(model)
    train = known[known["split"] == "train"]
    codes = {}
    for domain, values in names.items():
        if _DOMAIN_PREFIX + domain in train:
            seen = set(train[_DOMAIN_PREFIX + domain])
            codes[domain] = [code for code, value in enumerate(values) if value in seen]
    return codes


def with_known_splits(manifest: Manifest, model: nn.Module) -> Manifest:
    """Give each clip that the model has met the split that it had then. The others keep theirs."""
    if not knows_clips(model):
        return manifest
    clips = _describe(manifest, model)
    known = _known_clips(model)
    splits = manifest.table["split"]
    for split in ("test", "valid", "train"):  # in doubt, train has the last word
        splits = splits.mask(_was_met(clips, known, [split]), split)
    _warn_of_changed_files(clips, known)
    return replace(manifest, table=manifest.table.assign(split=splits))


def without_learnt_clips(manifest: Manifest, model: nn.Module) -> Manifest:
    """Leave out the held-out rows that a dial has learnt from. Rows of `train` stay, since they claim nothing."""
    is_held_out = manifest.table["split"] != "train"
    if not knows_clips(model) or not is_held_out.any():
        return manifest
    clips = _describe(manifest, model)
    known = _known_clips(model)
    is_learnt = is_held_out & _was_met(clips, known, _LEARNT_SPLITS)
    if is_learnt.all():
        raise InputError(
            f"The model has learnt from all these {len(manifest):,} clips, so they cannot be scored as held out. "
            "Give clips that were used neither for training nor for adapting."
        )
    if is_learnt.any():
        warnings.warn(
            f"The model has learnt from {is_learnt.sum():,} of these {len(manifest):,} held-out clips, so those are "
            f"left out: {name_rows(clips.index[is_learnt])}.",
            stacklevel=4,
        )
    return manifest.take(clips.index[~is_learnt])


def _known_clips(model: nn.Module) -> pd.DataFrame:
    """Return what the model remembers, as text. Versions up to 0.3 listed only whole files, and fewer columns."""
    known = pd.DataFrame(controller_of(model).known_clips)
    columns = list(dict.fromkeys([*_CLIP_COLUMNS, *known.columns]))
    return known.reindex(columns=columns).astype(object).fillna("")


def _describe(manifest: Manifest, model: nn.Module) -> pd.DataFrame:
    """Paths alone cannot tell clips apart: another corpus has an audio/001.wav too, and a corpus may move."""
    known = _known_clips(model)
    clips = manifest.parts()
    clips["path"] = clips["path"].str.removeprefix(f"{manifest.folder}{os.sep}").str.replace(os.sep, "/")
    clips["fingerprint"] = manifest.fingerprints(zip(known["path"], known["fingerprint"], strict=True))
    return clips.astype(object)


def _remember(model: nn.Module, clips: pd.DataFrame) -> None:
    joined = pd.concat([_known_clips(model), clips])
    controller_of(model).known_clips = joined.fillna("").drop_duplicates().to_dict("records")


def _was_met(clips: pd.DataFrame, known: pd.DataFrame, splits: Sequence[str]) -> pd.Series:
    """Tell for each clip whether it shares any audio with a known clip of these splits."""
    clips, known = _with_identity(clips, known)
    known = known[known["split"].isin(splits)]
    was_met = pd.Series(False, index=clips.index)
    for channel, rows in clips[clips["fingerprint"] != ""].groupby("channel"):
        # An empty channel is the mix of all, and so shares its audio with each of them.
        candidates = known[known["channel"].isin([channel, ""])] if channel else known
        was_met.loc[_overlapping_rows(rows, candidates)] = True
    return was_met


def _with_identity(clips: pd.DataFrame, known: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give both tables the column `identity`, which is equal for the same file.

    That is the fingerprint. Versions up to 0.3 gave all padded clips the same one, so there the path is tried first.
    """
    older = known[~known["fingerprint"].str.startswith("sound-")]
    by_path = older.assign(identity=older["fingerprint"] + older["path"])
    with_path = clips["fingerprint"] + clips["path"]
    identity = with_path.where(with_path.isin(by_path["identity"]), clips["fingerprint"])
    return clips.assign(identity=identity), pd.concat([known.assign(identity=known["fingerprint"]), by_path])


def _overlapping_rows(clips: pd.DataFrame, known: pd.DataFrame) -> pd.Series:
    """Of the known segments that start before a clip ends, only the one that reaches furthest has to be compared."""
    known = _in_seconds(known).sort_values("start")
    known["reach"] = known.groupby("identity")["end"].cummax()
    clips = _in_seconds(clips)
    clips["end"] -= _TOUCHING_SECONDS
    pairs = pd.merge_asof(
        clips.sort_values("end"), known, left_on="end", right_on="start", by="identity", suffixes=("", "_known")
    )
    return pairs["row"][pairs["reach"] > pairs["start"] + _TOUCHING_SECONDS]


def _in_seconds(clips: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "row": clips.index,
            "identity": pd.Series(clips["identity"].tolist(), dtype=object),
            "start": np.array([float(start or 0) for start in clips["start"]]),
            "end": np.array([float(end or np.inf) for end in clips["end"]]),
        }
    )


def _warn_of_changed_files(clips: pd.DataFrame, known: pd.DataFrame) -> None:
    is_changed = clips["path"].isin(known["path"]) & ~clips["fingerprint"].isin(known["fingerprint"])
    if is_changed.any():
        warnings.warn(
            f"{is_changed.sum():,} files have the path of one that the model was fitted with, but other content, so "
            "they count as new clips. If they are edited copies, give the table a split column.",
            stacklevel=5,
        )
