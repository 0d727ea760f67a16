"""The split that a training made, kept with the run so that no later command scores its training clips."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from ..data.manifest import Manifest
from ..data.table import read_table
from ..files import StrPath, locate_folder

SPLIT_FILE = "split.csv"


def _clips(manifest: Manifest, known: Iterable[tuple[str, str]] = ()) -> pd.DataFrame:
    """Paths alone cannot tell: another corpus has an audio/001.wav too, and another manifest spells ours otherwise."""
    folder, paths = f"{manifest.folder}{os.sep}", manifest.table["path"]
    relative = paths.str.removeprefix(folder).str.replace(os.sep, "/")
    return pd.DataFrame({"path": relative, "fingerprint": manifest.fingerprints(known)})


def split_rows(manifest: Manifest) -> list[dict[str, str]]:
    return _clips(manifest).assign(split=manifest.table["split"]).to_dict("records")


def with_stored_split(manifest: Manifest, run: StrPath | None) -> Manifest:
    """A manifest without splits gets those that `run` made, if any. Clips that it never met count as `test`."""
    if not manifest.split_was_made or run is None:
        return manifest
    stored, _ = read_table(locate_folder(run, [SPLIT_FILE]) / SPLIT_FILE, ["path", "fingerprint", "split"])
    stored = stored.sort_values("split", key=lambda splits: splits == "train")  # in doubt, train has the last word
    by_content = dict(zip(stored["fingerprint"], stored["split"], strict=True))
    by_both = stored.set_index(["path", "fingerprint"])["split"].to_dict()  # copies may lie in two splits
    clips = _clips(manifest, zip(stored["path"], stored["fingerprint"], strict=True))
    splits = [by_both.get(clip) or by_content.get(clip[1]) for clip in clips.itertuples(index=False, name=None)]
    unmet = clips["path"][[split is None for split in splits]]
    if changed := int(unmet.isin(stored["path"]).sum()):
        warnings.warn(
            f"{changed:,} files have the path of one that the run was made with, but other content, so they count "
            "as new test clips. If they are edited copies, give the manifest a split column.",
            stacklevel=2,
        )
    return replace(manifest, table=manifest.table.assign(split=[split or "test" for split in splits]))
