"""An audit of a backbone or a run on a manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..backbones.loading import load_backbone
from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary
from ..data.manifest import Manifest
from ..data.sources import read_source
from ..data.table import find_column
from ..data.tags import each_label
from ..defaults import SWEPT_SPLIT
from ..evaluation.audit_results import AuditResult
from ..evaluation.auditing import audit
from ..files import StrPath
from ..hooks.discovery import find_head
from .columns import Columns
from .corpus import check_clips, loader_for, read_columns, read_for_run, usual_seconds


def audit_backbone(
    name: str,
    data: StrPath,
    domains: Sequence[str],
    *,
    columns: Mapping[str, str | None],
    split: str | None = None,
    multi_label: bool | None = None,
    revision: str | None = None,
    **options: Any,
) -> AuditResult:
    """On all clips, unless `split` is named. The data needs no labels."""
    given: dict[str, Any] = {key: value or None for key, value in columns.items() if value is not None}
    named = Columns(**{key: value for key, value in given.items() if value or key == "label"})
    source = read_source(data, [*filter(None, [named.label]), *domains], pattern=named.pattern, path_column=named.path)
    if columns.get("label") is None and (Columns.label in domains or find_column(source.cells, "label") is None):
        named = replace(named, label=None)
    manifest = read_columns(source, replace(named, pattern=None), tuple(domains), multi_label=multi_label, seed=None)
    manifest = manifest.select(split)
    lengths = check_clips(manifest, for_training=False)
    torch.manual_seed(0)
    backbone = load_backbone(
        name, _labels_in(manifest) or None, multi_label=manifest.multi_label, revision=revision, ctc=bool(named.text)
    )
    labels, seconds = backbone.labels, None
    if not backbone.head_is_trained:  # a new head's guesses would mean nothing
        backbone.model.set_submodule(find_head(backbone.model, None) or "", nn.Identity())
        labels, seconds = [], usual_seconds(lengths)
    classifier = AudioClassifier(
        backbone.frontend,
        backbone.model,
        labels,
        multi_label=manifest.multi_label,
        window_seconds=seconds,
        alphabet=backbone.alphabet,
    )
    return _audit(classifier, manifest, **options)


def audit_run(
    run: StrPath,
    data: StrPath,
    domains: Sequence[str],
    *,
    columns: Mapping[str, str | None],
    split: str | None = None,
    omega: Mapping[str, float] | None = None,
    revision: str | None = None,
    **options: Any,
) -> AuditResult:
    """On the `test` split unless another is named, since the run has learnt from `train`."""
    classifier = AudioClassifier.from_pretrained(run, revision=revision)
    if omega:
        classifier.set_omega(omega)
    manifest = read_for_run(classifier, run, data, tuple(domains), columns, ["label"]).select(split or SWEPT_SPLIT)
    check_clips(manifest, for_training=False)
    return _audit(classifier, manifest, **options)


def _labels_in(manifest: Manifest) -> list[str]:
    return sorted(each_label(manifest.table["label"], manifest.multi_label).unique())


def _audit(classifier: AudioClassifier, manifest: Manifest, workers: int | None = None, **options: Any) -> AuditResult:
    vocabulary = Vocabulary.of(manifest, classifier.labels or _labels_in(manifest))
    return audit(
        classifier,
        loader_for(classifier, manifest, vocabulary, workers=workers),
        manifest.domains,
        names=vocabulary.domains,
        target="label" if manifest.has_targets else None,
        multi_label=classifier.multi_label,
        **options,
    )
