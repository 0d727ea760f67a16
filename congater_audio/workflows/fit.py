"""`fit` fits a model's gates, and `fit_task` trains a model on its task."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import nn

from ..data.augment import Recolouring
from ..defaults import AUGMENTED_DOMAIN, MODE, SEED
from ..errors import InputError
from ..files import StrPath
from ..methods.base import Method, check_numbers
from ..methods.fitting import fit_gates, fit_task_weights, make_method, task_weights
from ..progress import note, showing
from ..runtime.batches import Loader, Transform
from ..runtime.calling import Forward
from ..runtime.clips import prepare
from ..runtime.collected import Augmentation
from ..runtime.hardware import Hardware, Precision
from ..tasks.base import Loss, Metric
from ..tasks.choice import AUTO, ClassWeights, TaskOptions
from ..training.loop import History, LoopOptions
from ..training.task_training import TASK_RATE
from ..wrapper.controls import chosen_domains, controller_of, is_wrapped
from .corpus import Corpus, task_keywords, with_unknown_domains
from .known_clips import remember_training, remember_training_loader, with_known_splits
from .own_model import as_classifier, name_new_outputs
from .reading import Reading, check_clips, is_loader, read_for_model, refuse_reading_keywords


@torch.inference_mode(False)  # even the solvers take a few gradients
def fit(
    model: nn.Module,
    data: Any,
    *,
    mode: Literal["frozen", "joint"] = MODE,
    objective: str | None = None,
    domains: Sequence[str] | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    backbone_lr: float | None = None,
    strength: float | None = None,
    augment: Mapping[str, Augmentation] | None = None,
    one_recorder: bool = False,
    conditional: Collection[str] = (),
    keep: Collection[str] = (),
    open_channels: int | None = None,
    target: str | None = AUTO,
    task: str | None = None,
    multi_label: bool | None = None,
    class_weights: ClassWeights = None,
    forward: Forward | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    transform: Transform | None = None,
    checkpoint: StrPath | None = None,
    seed: int | None = None,
    mixed_precision: Precision | None = None,
    compile: bool = False,
    accelerator: Accelerator | None = None,
    progress: bool = True,
    **options: Any,
) -> History:
    """Fit a wrapped model's gates, and return the figures of each epoch that was trained.

    The dials stay where they are, so turn them with `set_omega` afterwards. The model moves to the GPU if there is one.

    Args:
        model: A model from `wrap_transformer`, or an `AudioClassifier`.
        data: A table, a folder, a `DataFrame`, a `Dataset` or a `Manifest`, with a column for each domain. Its `train`
            split is used. Data without splits gets them from `seed`, and the model remembers them for `sweep`. The
            model's `label2id` gives the codes of the labels.

            It can also be a loader of dict batches. These hold the model's inputs under its argument names, the
            target, and a whole number for each domain. -1 marks an unknown value or a missing label.
        mode: "frozen" trains only gates, so ω = 0 stays the model bit for bit. "joint" is the paper's three steps,
            which train the backbone and the head too.
        objective: "robust", the default when frozen, fits a projection at the embedding, and adds a depth gate and
            block gates where they help. "linear" fits only the projection, which `merge` can fold into the head.
            "paper" is the paper's.
        domains: The domains whose gates learn. By default these are all but those that `adapt` added.
        epochs: How long the block gates learn. By default held-out clips decide, and the paper's objective takes 25.
        lr: The block gates' peak learning rate.
        backbone_lr: The backbone's peak learning rate in joint training.
        strength: The weight of removal against the task, 1 by default.
        augment: For a domain, a function that changes the audio as another value of that domain would. A domain with
            only one value needs it, and gets a dial that compensates instead of erasing. By default a domain called
            `device` gets `Recolouring`, and `{}` turns that off. A loader's batches are augmented only on request.
        one_recorder: All clips come from one recorder, so the data needs no column for the augmented domains.
        conditional: Domains that are tied to the label. Only what the label does not explain is removed.
        keep: Further columns that must stay readable at ω = 1. In batches they are codes, or numbers `[batch, 1]`.
        open_channels: How many directions of the embedding stay open at ω = 1. Fewer remove more, and keep less. By
            default, cross-validation over the domain's values chooses.
        target: The target's key in the batches, by default `label`, `labels`, `target` or `targets`. With None, or for
            a model without a head, the gates keep what clips of different domain values have in common.
        task: "regression", or the name of another registered task that cannot be told from the targets.
        multi_label: Whether the labels are tags. Batches need it only if their rows could also be one-hot classes.
        class_weights: "balanced", or one number for each class.
        forward: `forward(model, batch)` gives `(logits, embedding)`, for a model with an unusual interface.
        loss: `loss(logits, targets)` replaces cross-entropy.
        metric: "accuracy", "balanced_accuracy", "mean_average_precision" or `metric(logits, targets)`.
        transform: Changes each batch on the device, before any step sees it. The default objective reuses its batches.
        checkpoint: A folder for the state after each epoch. A training found there is resumed.
        seed: Fixes a split that is made, the order of the clips, and all other randomness. It is 0 by default.
        mixed_precision: "no", "bf16" or "fp16". By default it is accelerate's setting.
        compile: Run the model through `torch.compile`.
        accelerator: Your own, for instance with trackers, which then get each epoch's figures.
        progress: Show the progress, and the closing sentences on what was measured.
        options: How to read `data`, unless it is a loader. These are the keywords of `read_manifest`, such as `label`
            and `group`, and `batch_size`, `workers` and `feature_extractor`. The last is needed only if the model's own
            folder or hub id has none. Any other keyword is a setting of the objective, such as `on_frames`.
    """
    seed = SEED if seed is None else seed
    fitted_domains = _fitted_domains(model, domains)
    task_options = TaskOptions(target, task, multi_label, loss, metric, class_weights)
    reading, method_settings = Reading.from_keywords({**options, "keep": keep})
    method = make_method(
        mode,
        objective,
        epochs=epochs,
        lr=lr,
        backbone_lr=backbone_lr,
        strength=strength,
        augment=augment,
        conditional=conditional,
        keep=keep,
        open_channels=open_channels,
        **method_settings,
    )
    corpus = None
    if is_loader(data):
        refuse_reading_keywords(options, one_recorder=one_recorder or None)
        method.check(fitted_domains)
        loader = data
    else:
        without_column = _domains_of_one_recorder(method, fitted_domains, augment) if one_recorder else []
        corpus = _read_for_gates(model, data, fitted_domains, without_column, reading.for_task(task_options), seed)
        model = corpus.classifier
        method = _completed(method, corpus, fitted_domains, augments_by_default=augment is None)
        method.check(fitted_domains)
        loader = _checked_loader(corpus, method, fitted_domains)
        task_options = _for_corpus(task_options, corpus)

    hardware = Hardware(accelerator, mixed_precision)
    runner, _, clips = prepare(
        model, loader, fitted_domains, task_options, hardware, forward, transform, method.columns()
    )
    loop_options = LoopOptions(seed, {}, checkpoint, compile)
    with showing(progress and hardware.is_main):
        _note_made_split(corpus)
        history = fit_gates(method, runner, clips, loop_options)
        for sentence in loop_options.notes:
            note(sentence)
    _remember_clips(model, corpus, loader)
    return history


def fit_task(
    model: nn.Module,
    data: Any,
    *,
    epochs: int | None = None,
    lr: float = TASK_RATE,
    target: str = AUTO,
    task: str | None = None,
    multi_label: bool | None = None,
    class_weights: ClassWeights = None,
    forward: Forward | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    transform: Transform | None = None,
    checkpoint: StrPath | None = None,
    seed: int | None = None,
    mixed_precision: Precision | None = None,
    compile: bool = False,
    accelerator: Accelerator | None = None,
    progress: bool = True,
    **options: Any,
) -> History:
    """Train a model on its task at ω = 0, and return the figures of each epoch.

    Every weight that has `requires_grad` learns, except the gates. The model need not be wrapped. The default rate
    suits a new head, or a small model that learns from scratch. A head that names no classes learns the data's labels
    in sorted order, and gets them as its `label2id`. The arguments are those of `fit`.
    """
    check_numbers(epochs, lr=lr)
    seed = SEED if seed is None else seed
    if not task_weights(model):
        raise InputError("Every weight is frozen. Call requires_grad_(True) on the head, or on the whole model.")
    task_options = TaskOptions(target, task, multi_label, loss, metric, class_weights)
    reading, unknown = Reading.from_keywords(options)
    if unknown:
        raise TypeError(f"fit_task() got an unexpected keyword argument {min(unknown)!r}")
    corpus = None
    if is_loader(data):
        refuse_reading_keywords(options)
        loader = data
    else:
        corpus = _read_for_task(model, data, reading.for_task(task_options), seed)
        model = corpus.classifier
        loader = corpus.training_loader(check_clips(corpus.manifest, for_training=True))
        task_options = _for_corpus(task_options, corpus)

    hardware = Hardware(accelerator, mixed_precision)
    runner, _, clips = prepare(model, loader, (), task_options, hardware, forward, transform)
    with showing(progress and hardware.is_main):
        _note_made_split(corpus)
        history = fit_task_weights(runner, clips, epochs, lr, LoopOptions(seed, {}, checkpoint, compile))
    if is_wrapped(model):
        _remember_clips(model, corpus, loader)
    return history


def augmented_by_default(method: Method, domains: Sequence[str]) -> tuple[str, ...]:
    """Name the domains whose gates see augmented clips when nobody says: `device`, if the method can augment."""
    if "augment" not in method.setting_names():
        return ()
    return tuple(domain for domain in domains if domain.lower() == AUGMENTED_DOMAIN)


def _note_made_split(corpus: Corpus | None) -> None:
    """Say that some of the clips are not learnt from, since the caller has not asked for that."""
    if corpus is None or not corpus.manifest.split_was_made:
        return
    count = len(corpus.manifest)
    train_count = len(corpus.manifest.select("train"))
    if train_count < count:
        note(
            f"The data has no splits, so {train_count:,} of its {count:,} clips are learnt from, and the others are "
            "held out for sweep and tune_omega. To learn from all, add a column split that says train."
        )


def _remember_clips(model: nn.Module, corpus: Corpus | None, loader: Loader) -> None:
    if corpus is None:
        remember_training_loader(model, loader)
    else:
        remember_training(model, corpus.manifest)


def _fitted_domains(model: nn.Module, domains: Sequence[str] | None) -> tuple[str, ...]:
    chosen = chosen_domains(model, domains)
    if domains is not None:
        return chosen
    adapted = controller_of(model).dials("adapted")
    return tuple(domain for domain in chosen if domain not in adapted)


def _domains_of_one_recorder(
    method: Method, domains: Sequence[str], augment: Mapping[str, Augmentation] | None
) -> list[str]:
    augmented = augmented_by_default(method, domains) if augment is None else augment
    if callable(augmented) or not augmented:
        raise InputError(
            "A dial from one recorder is learnt from augmented clips, and no domain gets any. "
            "Call the domain device, or name it as in augment={'microphone': Recolouring(16000)}."
        )
    return [domain for domain in domains if domain in augmented]


def _read_for_gates(
    model: nn.Module, data: Any, domains: Sequence[str], without_column: Sequence[str], reading: Reading, seed: int
) -> Corpus:
    """The model's other domains are read too where the data has them, since each dial has to keep the others."""
    other_domains = [domain for domain in _fitted_domains(model, None) if domain not in domains]
    read_domains = [domain for domain in [*domains, *other_domains] if domain not in without_column]
    corpus = Corpus.read(model, data, read_domains, reading, optional=other_domains, seed=seed)
    return replace(corpus, manifest=with_unknown_domains(corpus.manifest, without_column))


def _read_for_task(model: nn.Module, data: Any, reading: Reading, seed: int) -> Corpus:
    """This is `Corpus.read`, except that a head without names for its classes takes them from the data."""
    manifest = read_for_model(model, data, (), reading, seed=seed)
    if manifest.split_was_made and manifest is not data:
        manifest = with_known_splits(manifest, model)
    name_new_outputs(model, manifest)
    return Corpus(as_classifier(model, manifest, reading.feature_extractor), manifest, reading)


def _completed(method: Method, corpus: Corpus, domains: Sequence[str], *, augments_by_default: bool) -> Method:
    """Fill in the settings that only the data can give."""
    settings: dict[str, Any] = {}
    if "keep" in method.setting_names():
        settings["keep"] = corpus.manifest.keep
    augmented = augmented_by_default(method, domains)
    if augments_by_default and augmented:
        settings["augment"] = dict.fromkeys(augmented, Recolouring(corpus.classifier.sample_rate))
    return replace(method, **settings)


def _checked_loader(corpus: Corpus, method: Method, domains: Sequence[str]) -> Loader:
    """Check the clips, and return the training's batches. Only a domain to erase needs two values."""
    augmented = vars(method).get("augment", ())
    one_value = [domain for domain in corpus.manifest.domains if domain in augmented or domain not in domains]
    seconds = check_clips(corpus.manifest, for_training=True, one_value=one_value)
    return corpus.training_loader(seconds)


def _for_corpus(options: TaskOptions, corpus: Corpus) -> TaskOptions:
    """Point the task at the labels as the corpus's batches hold them."""
    keywords = task_keywords(corpus.manifest)
    kind = keywords.get("task", options.kind)
    return replace(options, target=keywords["target"], kind=kind, multi_label=keywords.get("multi_label"))
