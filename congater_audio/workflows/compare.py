"""The dial beside its baselines, on a user's arrays, on a table of embeddings, or on clips and a backbone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow.parquet
import torch
from sklearn.utils import check_array
from torch import Tensor

from ..data.arrays import Kind, read_clip_columns
from ..data.dataset import FILE_KEY, Annotations, Vocabulary
from ..data.manifest import Manifest
from ..data.text import find_column
from ..defaults import PROBE
from ..eraser import DomainEraser
from ..errors import InputError, explained
from ..evaluation.comparing import Protocol, compare_columns
from ..evaluation.comparison import Comparison
from ..evaluation.settings import checked_values
from ..files import StrPath, expanded
from ..labels import UNKNOWN
from ..measures.folds import FOLDS, Sources
from ..measures.probes import probes_named
from ..progress import showing
from ..runtime.batches import GROUP, first_batch, to_device
from ..runtime.hardware import Hardware
from ..runtime.runner import Runner
from .corpus import Corpus
from .own_model import labels_in
from .reading import Reading, read_without_model


def compare(
    X: Any,
    y: Any,
    domain: Any,
    groups: Any = None,
    *,
    keep: Any = None,
    regression: bool = False,
    kinds: Mapping[str, Kind] | None = None,
    eraser: DomainEraser | None = None,
    omegas: Iterable[float] = (0.25, 0.5, 0.75, 1),
    folds: int = FOLDS,
    probe: str = PROBE,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Cross-validate `DomainEraser` at several ω beside no gate, LEACE, LEACE with LDA, principal axes and centring.

    Folds leave out whole values of the domain if there are two for each fold, and otherwise whole groups.

    Args:
        X: Embeddings `[clips, dim]`. Identical rows count once.
        y: The task's classes, decimal numbers, or rows of tags.
        domain: The values to remove: one column, or a dict or DataFrame of several, whose dials then turn together.
        groups: The source of each clip, such as the patient. No source is both learnt from and tested on.
        keep: Further columns that the dial is to keep readable, and that are scored too.
        regression: `y` holds numbers, even if all are whole.
        kinds: Says whether a column of whole numbers holds "classes" or "numbers", as for `DomainEraser`.
        eraser: A `DomainEraser` with other settings than the defaults.
        omegas: The values of ω at which the dial is measured.
        folds: The number of folds.
        probe: The probes that measure leakage, as in `sweep`.
        seed: Fixes the folds and the probes.
        progress: Whether to show progress.
    """
    protocol = _protocol(omegas, folds, probe, seed, eraser)
    if y is None or domain is None:
        raise InputError("compare needs a task and a domain, as in compare(X, labels, domain=speakers).")
    kinds = kinds or protocol.eraser.kinds
    if regression:
        kinds = {**(kinds or {}), "y": "numbers"}

    with torch.device("cpu"), showing(progress):
        x = _checked_embeddings(X, "X")
        columns = read_clip_columns(len(x), y, domain, keep, groups, kinds)
        label = cast(Tensor, columns.label)
        holds_tags = "y" not in (kinds or {}) and _holds_tags(label)
        if holds_tags:
            label = (label > 0).double().masked_fill(label.isnan(), UNKNOWN)
        sources = Sources.of(x, columns.groups)
        return compare_columns(x, label, holds_tags, columns.domains, columns.keep, sources, protocol)


def compare_data(
    data: StrPath,
    domains: Sequence[str],
    *,
    backbone: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Comparison:
    """Do what `compare` does for the clips of a table or a folder, with all its splits together.

    Args:
        data: Clips. Without a `backbone`, it is a Parquet file with a column `embeddings`.
        domains: The columns to remove.
        backbone: The model that gives the clips' embeddings.
        revision: The backbone's revision on the hub.
        options: The keywords of `read_manifest`, and `omegas`, `folds`, `probe` and `seed` as in `compare`.
    """
    reading, options = Reading.from_keywords(options)
    protocol = _protocol(**options)
    hardware = Hardware()
    with showing(hardware.is_main):
        if backbone:
            manifest = _labelled_manifest(data, domains, reading)
            corpus = Corpus.of_backbone(backbone, manifest, reading, revision)
            x = _embed(corpus, hardware)
        else:
            x, table = _read_embeddings(data, reading.columns.get("path") or "path")
            manifest = _labelled_manifest(table, domains, reading)
            x = x[manifest.table.index.tolist()]

        columns = _columns_of(manifest)
        domain_codes = {domain: columns[domain] for domain in manifest.domains}
        keep = {key.removeprefix("keep:"): columns[key] for key in manifest.keep}
        sources = Sources.of(x, columns.get(GROUP), columns.get(FILE_KEY))
        return compare_columns(x, columns["label"], manifest.multi_label, domain_codes, keep, sources, protocol)


def _protocol(
    omegas: Iterable[float], folds: int, probe: str, seed: int, eraser: DomainEraser | None = None
) -> Protocol:
    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"folds must be a whole number from 2; got {folds!r}.")
    return Protocol(eraser or DomainEraser(), checked_values(omegas), folds, probes_named(probe), seed)


def _holds_tags(label: Tensor) -> bool:
    """Tags are rows in which 1 means present, and either 0 or −1 means absent."""
    if label.ndim == 1 or label.shape[1] == 1:
        return False
    entries = set(label[~label.isnan()].unique().tolist())
    return entries <= {0, 1} or entries <= {-1, 1}


def _checked_embeddings(given: Any, name: str) -> Tensor:
    if isinstance(given, Tensor):
        given = given.detach().cpu().float()
    with explained(f"{name} cannot be used", "Give finite numbers, with one row a clip."):
        return torch.tensor(check_array(given, dtype=np.float32))


def _labelled_manifest(data: StrPath | pd.DataFrame, domains: Sequence[str], reading: Reading) -> Manifest:
    manifest = read_without_model(data, domains, reading)
    if not manifest.has_labels:
        raise InputError("compare needs a task to score. Name its column with label=.")
    return manifest


def _columns_of(manifest: Manifest) -> Mapping[str, Tensor]:
    """All that a batch holds beside the audio, for all clips at once."""
    vocabulary = Vocabulary.of(manifest, labels_in(manifest))
    return Annotations(manifest, vocabulary)[:]


def _embed(corpus: Corpus, hardware: Hardware) -> Tensor:
    loader = corpus.loader(corpus.manifest)
    example = to_device(first_batch(loader), hardware.device)
    runner = Runner(corpus.classifier, hardware, example, _columns_of(corpus.manifest), forward=None)
    return runner.collect(loader, logits=False).embeddings[0]


def _read_embeddings(path: StrPath, path_column: str) -> tuple[Tensor, pd.DataFrame]:
    """Give a Parquet file's embeddings, and a table of its other columns."""
    advice = "Give a Parquet file with a column embeddings, as `embed` writes, or name a backbone= to run on clips."
    with explained(f"No embeddings can be read from {path}", advice):
        names = pyarrow.parquet.read_schema(expanded(path)).names
        without_frames = [name for name in names if name != "frames"]  # these are large, and not needed
        table = pd.read_parquet(expanded(path), columns=without_frames).reset_index(drop=True)
        x = _checked_embeddings(np.stack(table.pop("embeddings")), "The column embeddings")
    if find_column(table, path_column) is None:
        table[path_column] = table.index  # a manifest names each clip, though no file is opened here
    return x, table
