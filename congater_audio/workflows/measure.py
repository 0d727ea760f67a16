"""`sweep`, `tune_omega` and `audit`, which measure a model on a loader or on data as it lies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..classifier import AudioClassifier
from ..data.manifest import Manifest
from ..defaults import OMEGAS
from ..errors import InputError
from ..evaluation import auditing, sweeping, tuning
from ..evaluation.audit_results import AuditResult
from ..evaluation.results import SweepResult
from ..evaluation.settings import checked_values, dials_to_turn, grid_of, settings_of
from ..gates.checks import check_domains
from ..runtime.batches import Loader
from ..wrapper.controls import compensated_domains, is_wrapped
from .corpus import Corpus, task_keywords
from .known_clips import knows_clips, seen_codes, without_learnt_clips
from .reading import COLUMNS_KEY, Reading, check_clips, is_loader, read_without_model, refuse_reading_keywords


def sweep(
    model: nn.Module,
    data: Any,
    train_loader: Loader | None = None,
    *,
    split: str | None = None,
    domains: Sequence[str] | None = None,
    **options: Any,
) -> SweepResult:
    """Measure the task's score and each domain's leakage at every ω. The model's own ω stays as it is.

    Each domain is turned alone, and then all together. Leakage is the balanced accuracy of newly trained probes.
    Clips of one group stay together in intervals and folds.

    Args:
        model: A wrapped model or an `AudioClassifier`. A model without gates gives only the row for ω = 0.
        data: Whatever `fit` takes. Clips that the model has learnt from are left out, unless they come in a loader.
        train_loader: Beside a loader, the batches that the gates were fitted on. They tell seen values of a domain
            from unseen ones. Other data brings its own `train` split.
        split: The split to score, by default `test`. In data without splits, a clip has the split that the model's
            training gave it, and any other clip is `test`.
        domains: The domains to turn, by default all but those that `adapt` added. A model without gates needs them.
        options: The keywords below, and those of `fit` on reading data, on the task and on the hardware.

    Other Parameters:
        omegas (Iterable[float]): The values to try, by default tenths. 0 is always among them.
        grid (bool): Try every combination of values for two domains.
        keep (Sequence[str]): Further columns, with classes or numbers, that a new linear probe reads at each ω.
        probe (str | None): "converged" is a linear and a two-layer probe, and "whitened" the same two on whitened
            embeddings. The default is "all" four. "linear" is the two quick ones, "paper" the paper's short one, and
            None skips leakage.
        probe_within (bool): By default the probes are cross-validated inside the scored clips. With False they learn
            on the training clips, as in the paper.
        per_class (bool): Add each class's recall, or each tag's average precision.
        on_frames (bool): Probe the frames of the last gated block instead of the embedding.
        names (Mapping[str, Sequence[str]]): Beside a loader, the names behind the codes of each domain and the target.
    """
    if is_loader(data):
        refuse_reading_keywords(options, split=split)
        return sweeping.sweep(model, data, train_loader, domains=domains, **options)
    if train_loader is not None:
        raise InputError("train_loader goes with a loader only. Other data brings its own train split.")

    reading, options = Reading.from_keywords(options)
    if is_wrapped(model) or domains is None:
        turned = dials_to_turn(model, domains)
    else:
        turned = check_domains(domains)
    options["omegas"] = checked_values(options.get("omegas", OMEGAS))
    settings_of(turned, options["omegas"], grid=options.get("grid", False))  # refuses too many before audio is read

    corpus = Corpus.read(model, data, turned, reading, optional=compensated_domains(model))
    scored = corpus.held_out(split)
    check_clips(scored)
    if "train" in corpus.manifest.splits and scored.splits != ("train",):
        train = corpus.manifest.select("train")
        check_clips(train)
        train_loader = corpus.loader(train)
    from_data = {
        "keep": scored.keep,
        "names": corpus.names,
        "seen": seen_codes(model, corpus.vocabulary.domains),
        **task_keywords(scored),
    }
    options = from_data | options
    return sweeping.sweep(corpus.classifier, corpus.loader(scored), train_loader, domains=domains, **options)


def tune_omega(
    model: nn.Module,
    data: Any,
    *,
    split: str | None = None,
    where: Mapping[str, str] | None = None,
    domains: Sequence[str] | None = None,
    **options: Any,
) -> tuning.Tuning:
    """Search a grid of ω on labelled clips, and move the dials only if cross-validation shows a gain.

    The choice is made by log-loss, which unlike accuracy tells settings apart on a few clips.

    Args:
        model: A wrapped model or an `AudioClassifier`.
        data: Whatever `fit` takes. It needs labels, but no column for any domain.
        split: The split to tune on. By default it is `valid`, or `test` if no `valid` row matches.
        where: Use only the rows that have these values, as in `{"device": "m7"}`.
        domains: The domains to tune, by default all but those that `adapt` added. The others keep their ω.
        options: The keywords below, and those of `fit` on reading data, on the task and on the hardware.

    Other Parameters:
        omegas (Iterable[float]): The values to try for each domain, by default tenths.
        apply (bool): Set the chosen ω on the model, which is the default.
    """
    if is_loader(data):
        refuse_reading_keywords(options, split=split, where=where)
        return tuning.tune_omega(model, data, domains=domains, **options)

    reading, options = Reading.from_keywords(options)
    options["omegas"] = checked_values(options.get("omegas", OMEGAS))
    grid_of({}, dials_to_turn(model, domains), options["omegas"])  # refuses too many before audio is read

    corpus = Corpus.read(model, data, (), reading, optional=["label"])
    if corpus.classifier.task == "embedding":
        raise InputError("This model has no task to tune for. Choose ω from a sweep.")
    matching = corpus.manifest.select(where=where)
    rows = without_learnt_clips(matching.select(split or _split_to_tune_on(matching)), model)
    if not rows.has_targets:
        raise InputError("None of these clips has a label, and tuning needs labels. Label a few, or use adapt.")
    check_clips(rows)
    options = task_keywords(rows) | options
    result = tuning.tune_omega(corpus.classifier, corpus.loader(rows), domains=domains, **options)
    return replace(result, split=rows.splits[0])


def _split_to_tune_on(manifest: Manifest) -> str:
    for split in ("valid", "test"):
        if split in manifest.splits:
            return split
    raise InputError(
        "Only training clips match, and the model already fits those. Use others, or name them with split=."
    )


def audit(
    model: nn.Module | str,
    data: Any,
    domains: Sequence[str],
    *,
    split: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> AuditResult:
    """Measure how much of each domain every layer of a model gives away.

    The model needs no gates, and one that has them runs at its present ω. Probes are cross-validated inside the data,
    where clips of one group stay together. A recording that is listed twice counts once.

    Args:
        model: Any model with transformer blocks, or a name that `load_backbone` takes.
        data: Whatever `fit` takes. It needs no labels.
        domains: The columns to probe for.
        split: By default all clips are used, or only `test` if the model's gates have been fitted.
        revision: The branch, tag or commit of a model that is given by its hub id.
        options: The keywords below, and those of `fit` on reading data, on the task and on the hardware.

    Other Parameters:
        probe (str): As in `sweep`. The default is the two quick "linear" probes, and "all" may read more.
        names (Mapping[str, Sequence[str]]): Beside a loader, the names behind the codes of each domain.
    """
    if is_loader(data):
        refuse_reading_keywords(options, split=split)
        if isinstance(model, str):
            raise InputError(f"A loader's batches need the model itself, and not the name {model!r}. Load it first.")
        return auditing.audit(model, data, domains, **options)

    domains = check_domains(domains)
    reading, options = Reading.from_keywords(options)
    if isinstance(model, str):
        rows = read_without_model(data, domains, reading).select(split)
        corpus = Corpus.of_backbone(model, rows, reading, revision)
    else:
        corpus = Corpus.read(model, data, domains, reading, optional=["label"])
        rows = corpus.held_out(split) if split or _was_fitted(model) else corpus.manifest
        check_clips(rows)
    options = {"names": corpus.names, **task_keywords(rows), **options}
    return auditing.audit(corpus.classifier, corpus.loader(rows), domains, **options)


def _was_fitted(model: nn.Module) -> bool:
    is_run = isinstance(model, AudioClassifier) and COLUMNS_KEY in model.metadata
    return is_run or knows_clips(model)
