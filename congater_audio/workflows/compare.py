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
        eraser: One with other settings than the defaults.
        probe: As in `sweep`.
    """
    protocol = _protocol(omegas, folds, probe, seed, eraser)
    if y is None or domain is None:
        raise InputError("compare needs a task and a domain, as in compare(X, labels, domain=speakers).")
    kinds = kinds or protocol.eraser.kinds
    if regression:
        kinds = {**(kinds or {}), "y": "numbers"}

    with torch.device("cpu"), showing(progress):
        x = _embeddings(X.detach().cpu().float() if isinstance(X, Tensor) else X, "X")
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
    """On all splits. Without a `backbone`, `data` is a Parquet file with a column `embeddings`."""
    reading, options = Reading.from_keywords(options)
    protocol, hardware = _protocol(**options), Hardware()
    x, table = (None, data) if backbone else _read_embeddings(data, reading.columns.get("path") or "path")
    manifest = read_without_model(table, domains, reading)
    if not manifest.has_labels:
        raise InputError("compare needs a task to score. Name its column with --label.")
    vocabulary = Vocabulary.of(manifest, labels_in(manifest))
    found = Annotations(manifest, vocabulary)[:]
    with showing(hardware.is_main):
        if x is None:
            corpus = Corpus.of_backbone(str(backbone), manifest, reading, revision)
            loader = corpus.loader(manifest)
            runner = Runner(corpus.classifier, hardware, to_device(first_batch(loader), hardware.device), found, None)
            (x,) = runner.collect(loader, logits=False).embeddings
        else:
            x = x[manifest.table.index.tolist()]
        keep = {key.removeprefix("keep:"): found[key] for key in manifest.keep}
        sources = Sources.of(x, found.get(GROUP), found.get(FILE_KEY))
        named = {domain: found[domain] for domain in manifest.domains}
        return compare_columns(x, found["label"], manifest.multi_label, named, keep, sources, protocol)


def _protocol(omegas: Iterable[float], folds: int, probe: str, seed: int, eraser: Any = None) -> Protocol:
    if not isinstance(folds, int) or folds < 2:
        raise InputError(f"folds must be a whole number from 2; got {folds!r}.")
    return Protocol(eraser or DomainEraser(), checked_values(omegas), folds, probes_named(probe), seed)


def _holds_tags(label: Tensor) -> bool:
    """Tags are rows in which 1 means present, and either 0 or −1 means absent."""
    if label.ndim == 1 or label.shape[1] == 1:
        return False
    entries = set(label[~label.isnan()].unique().tolist())
    return entries <= {0, 1} or entries <= {-1, 1}


def _embeddings(given: Any, name: str) -> Tensor:
    with explained(f"{name} cannot be used", "Give finite numbers, with one row a clip."):
        return torch.tensor(check_array(given, dtype=np.float32))


def _read_embeddings(path: StrPath, path_column: str) -> tuple[Tensor, pd.DataFrame]:
    advice = "Give a Parquet file with a column embeddings, as `embed` writes, or name a --backbone."
    with explained(f"No embeddings can be read from {path}", advice):
        names = [name for name in pyarrow.parquet.read_schema(expanded(path)).names if name != "frames"]
        table = pd.read_parquet(expanded(path), columns=names).reset_index(drop=True)
        x = _embeddings(np.stack(table.pop("embeddings")), "The column embeddings")
    return x, table if find_column(table, path_column) is not None else table.assign(**{path_column: table.index})
