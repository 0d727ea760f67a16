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
from ..data.sources import Data, read_source
from ..data.tags import each_label
from ..data.text import find_column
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
    columns: Mapping[str, Any],
    split: str | None = None,
    multi_label: bool | None = None,
    revision: str | None = None,
    **options: Any,
) -> AuditResult:
    """On all clips, unless `split` is named. The data needs no labels."""
    manifest = read_without_run(data, domains, columns, multi_label).select(split)
    return _audit(classifier_for(name, manifest, revision), manifest, **options)


def read_without_run(
    data: Data, domains: Sequence[str], columns: Mapping[str, Any], multi_label: bool | None
) -> Manifest:
    """Of `columns`, None is the default and "" is none. A label that nobody named may be missing."""
    named = Columns(**{key: value for key, value in columns.items() if value})
    named = replace(named, label=None) if columns.get("label") == "" else named
    source = read_source(data, [*filter(None, [named.label]), *domains], pattern=named.pattern, path_column=named.path)
    if columns.get("label") is None and (Columns.label in domains or find_column(source.cells, "label") is None):
        named = replace(named, label=None)
    return read_columns(source, replace(named, pattern=None), tuple(domains), multi_label=multi_label, seed=None)


def classifier_for(name: str, manifest: Manifest, revision: str | None) -> AudioClassifier:
    """The backbone as it is: with its own head if that knows the manifest's labels, and otherwise with none."""
    lengths = check_clips(manifest, for_training=False)
    torch.manual_seed(0)
    kind: dict[str, Any] = {"multi_label": manifest.multi_label, "regression": manifest.regression}
    ctc = manifest.text_column is not None
    backbone = load_backbone(name, labels_in(manifest) or None, revision=revision, ctc=ctc, **kind)
    if backbone.head_is_trained:
        return AudioClassifier(backbone.frontend, backbone.model, backbone.labels, alphabet=backbone.alphabet, **kind)
    backbone.model.set_submodule(find_head(backbone.model, None) or "", nn.Identity())  # its guesses would mean nothing
    return AudioClassifier(backbone.frontend, backbone.model, [], window_seconds=usual_seconds(lengths))


def audit_run(
    run: StrPath,
    data: StrPath,
    domains: Sequence[str],
    *,
    columns: Mapping[str, Any],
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


def labels_in(manifest: Manifest) -> list[str]:
    """Of all splits, since labels that no head learns are only probed."""
    if manifest.regression:
        return [manifest.numeric["label"]]
    return sorted(each_label(manifest.table["label"], manifest.multi_label).unique())


def task_options(manifest: Manifest) -> dict[str, Any]:
    if not manifest.has_targets:
        return {"target": None}
    return {
        "target": "label",
        **({"task": "regression"} if manifest.regression else {"multi_label": manifest.multi_label}),
    }


def _audit(classifier: AudioClassifier, manifest: Manifest, workers: int | None = None, **options: Any) -> AuditResult:
    vocabulary = Vocabulary.of(manifest, classifier.labels or labels_in(manifest))
    loader = loader_for(classifier, manifest, vocabulary, workers=workers)
    return audit(classifier, loader, manifest.domains, names=vocabulary.domains, **task_options(manifest), **options)
