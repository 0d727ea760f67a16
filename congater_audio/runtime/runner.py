"""Running any model under a given ω: on one batch for training, or on a loader for everything else."""

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn

from ..errors import InputError
from ..gates.spectrum import mean_spectrum
from ..hooks.depths import DepthReader, Recording
from ..hooks.frames import AST, Frames
from ..hooks.prefix import note_independent_pass, shared_prefix
from ..progress import counted
from ..tasks import Task
from ..tasks.unlabelled import NoTask
from ..wrapper.controls import controller_of, is_wrapped
from ..wrapper.embedding import core_of
from ..wrapper.taps import last_gated_block, tapping
from .batches import GROUP, Batch, Loader, TapedBatch, Transform, column, group_codes, length_of
from .calling import Caller, Forward
from .collected import SCATTERS, Augmentation, Collected, Setting, Tap
from .hardware import Hardware, random_state_kept

_Readings: TypeAlias = dict[str, Tensor]
"""What one batch gave at one setting, by the name of the tap. The next two names join the taps."""
_LOGITS = "logits"
_FREQUENCY_AXIS = "frequency_axis"  # one value a clip; 0 for waveforms

_MODELS_WITH_BANDS_LAST = {AST, "clap", "clap_audio_model", "wav2vec2-bert"}
_TAPS_OF_LAST_BLOCK = {"frames": Frames.mean, "deviations": Frames.deviations, "frame_scatter": Frames.centred}
# These taps see a single call of the wrapped model, and not which of its frames are padding.
_TAPS_OF_ONE_LENGTH = {*_TAPS_OF_LAST_BLOCK, "spectrum"}


class NotFiniteError(InputError):
    """The model gave NaN or infinity. `fit` reports that as a failure of training."""


class Outputs(NamedTuple):
    """What a model gave for one batch. A model without a head gives no logits."""

    logits: Tensor | None
    embedding: Tensor


@dataclass
class _BatchResult:
    """All that is kept of one batch, on the CPU."""

    count: int
    columns: dict[str, Tensor]
    readings: dict[tuple[str, int], Tensor]
    """By the tap and the number of the setting."""
    products: dict[tuple[str, int], Tensor]
    """The same for the scatters, as sums that can be added over batches."""


class Runner:
    """Moves a model to the hardware, tries it on `example`, and runs it.

    It holds no state between calls. `columns` are the batches' entries that the model must not
    get, such as the target.
    """

    def __init__(
        self, model: nn.Module, hardware: Hardware, example: Batch, columns: Collection[Any], forward: Forward | None
    ) -> None:
        self.model = model.to(hardware.device)
        self.hardware = hardware
        self.example = example
        self.task: Task = NoTask()
        self.call = Caller(model, example, columns, forward)
        self.main_input = self.call.main_input
        gated_blocks = controller_of(model).gated_blocks() if is_wrapped(model) else []
        self._depth_reader = DepthReader(core_of(model), gated_blocks)
        with torch.no_grad(), training_mode(model, False):
            self.example_outputs = self(example)
        self.width = self.example_outputs.embedding.shape[1]

    def for_task(self, task: Task) -> Self:
        """Return a runner that reads targets and joins logits as `task` says."""
        runner = copy.copy(self)
        runner.task = task
        return runner

    def __call__(self, batch: Batch, omega: Mapping[str, float] | None = None, tap: Tap = "embedding") -> Outputs:
        """Run one batch, with gradients, and return the logits and one tap.

        Domains that `omega` does not name are off. Without `omega`, the dial stays as it is.
        """
        readings = self._read(batch, omega, [tap])
        return Outputs(readings.get(_LOGITS), readings[tap])

    def collect(
        self,
        loader: Loader,
        settings: Sequence[Setting | Mapping[str, float]] = ({},),
        taps: Sequence[Tap] = ("embedding",),
        columns: Collection[str] = (),
        *,
        logits: bool = True,
        most: int | None = None,
        transform: Transform | None = None,
        frequency_axis: int | None = None,
        title: str = "Batches",
    ) -> Collected:
        """Run each clip once at each setting, and return what the taps read.

        The work below the first gate is done once a batch. Several processes each take a share,
        and all get the whole. The result does not depend on the caller's random state.

        Args:
            settings: Each is an ω, or a `Setting` for augmented copies of the clips.
            columns: Entries of the batches to keep, where they have them. The group is always kept.
            logits: Whether to keep the logits.
            most: Take about this many clips, spread over the loader.
            transform: It is applied to each batch before the model runs.
            frequency_axis: The axis of the bands in spectrograms, for the tap "spectrum". By default
                it is -1 for AST, CLAP and Wav2Vec2-BERT, and otherwise -2.
            title: The name of the progress bar.
        """
        own_results = []
        products: dict[tuple[str, int], Tensor] = {}
        for result in self._results(loader, settings, taps, columns, logits, most, transform, frequency_axis, title):
            for key in list(result.products):
                products[key] = products.get(key, 0) + result.products.pop(key)
            own_results.append(result)

        # Processes took the batches in turns, so taking turns again restores the loader's order.
        rounds = itertools.zip_longest(*self.hardware.from_all(own_results))
        results = [result for result in itertools.chain(*rounds) if result is not None]
        return self._joined(results, self.hardware.summed(products))

    def stream(
        self,
        loader: Loader,
        settings: Sequence[Setting | Mapping[str, float]] = ({},),
        taps: Sequence[Tap] = ("embedding",),
        columns: Collection[str] = (),
        *,
        logits: bool = True,
        most: int | None = None,
        transform: Transform | None = None,
        frequency_axis: int | None = None,
        title: str = "Batches",
    ) -> Iterator[Collected]:
        """Yield what `collect` would give, batch by batch, so that a solver can keep sums only.

        Each process gets only its own share. `Hardware.summed` then adds up their sums. Until the
        stream ends, the model is in eval mode and the random state belongs to the loader.
        """
        for result in self._results(loader, settings, taps, columns, logits, most, transform, frequency_axis, title):
            yield self._joined([result], result.products)

    @torch.no_grad()
    def _results(
        self,
        loader: Loader,
        settings: Sequence[Setting | Mapping[str, float]],
        taps: Sequence[Tap],
        columns: Collection[str],
        keep_logits: bool,
        most: int | None,
        transform: Transform | None,
        frequency_axis: int | None,
        title: str,
    ) -> Iterator[_BatchResult]:
        hardware = self.hardware
        runs = [setting if isinstance(setting, Setting) else Setting(setting) for setting in settings]
        frequency_axis = frequency_axis or _usual_frequency_axis(self.model)
        seeds = itertools.count(1 + hardware.rank, hardware.processes)
        with random_state_kept(), training_mode(self.model, False):
            if most is not None:
                loader = hardware.spread(loader, most)
            batches = hardware.batches(loader, 0, equal=False, transform=transform)
            for batch in counted(batches, title, length_of(hardware.share_of(loader, equal=False))):
                kept_columns = {key: column(batch, key).to("cpu", copy=True) for key in columns if key in batch}
                result = _BatchResult(0, kept_columns, {}, {})
                if len(runs) > 1 and not isinstance(batch, TapedBatch):
                    batch = TapedBatch(batch)
                for number, (omega, augment) in enumerate(runs):
                    clips = batch if augment is None else self._augmented(batch, augment, next(seeds))
                    for tap, tensor in self._read(clips, omega, taps, frequency_axis).items():
                        if tap in SCATTERS:
                            result.products[tap, number] = _product_with_count(tensor)
                        elif keep_logits or tap != _LOGITS:
                            result.readings[tap, number] = tensor.to("cpu", copy=True)
                            result.count = len(tensor)
                result.columns[GROUP] = group_codes(batch, result.count)
                yield result

    def _augmented(self, batch: Batch, augment: Augmentation, seed: int) -> Batch:
        """Draw apart from the loader, so that it crops as it does in a pass without copies."""
        key = str(self.main_input)
        with random_state_kept():
            set_seed(seed)
            return {**batch, key: augment(batch[key])}

    def _joined(self, results: list[_BatchResult], products: Mapping[tuple[str, int], Tensor]) -> Collected:
        """Join the batches' results. They are emptied on the way, so that no tensor is held twice."""
        try:
            columns = {key: torch.cat(parts) for key, parts in _drained([result.columns for result in results])}
            taps: dict[str, list[Tensor]] = {}
            for (tap, _), parts in _drained([result.readings for result in results]):
                taps.setdefault(tap, []).append(self._join(tap, parts))
        except (KeyError, RuntimeError) as error:
            raise InputError(
                "The batches differ in their keys, or in the shape of a clip's logits, targets or spectrum. Give all "
                "the same keys, pad sequences to one length, and name a spectrogram's bands with frequency_axis=."
            ) from error
        for (tap, _), product in products.items():
            frame_count = product[-1, -1]
            taps.setdefault(tap, []).append(product[:-1, :-1] / frame_count)
        _check_finite(taps)

        logits = taps.pop(_LOGITS, [])
        frequency_axis = None
        if _FREQUENCY_AXIS in taps:
            frequency_axis = int(taps.pop(_FREQUENCY_AXIS)[0][0]) or None
        count = sum(result.count for result in results)
        return Collected(count, taps, self._tidied(columns), logits, frequency_axis)

    def _join(self, tap: str, parts: list[Tensor]) -> Tensor:
        if tap == _LOGITS:  # a speech recogniser's differ in length
            return self.task.joined(parts)
        return torch.cat(parts)

    def _tidied(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """Make codes int64, drop a group that no clip has, and put the targets in the task's form."""
        for key, cells in columns.items():
            if not cells.is_floating_point():
                columns[key] = cells.long()
        if (columns[GROUP] < 0).all():
            del columns[GROUP]
        if self.task.key in columns:
            columns[self.task.key] = self.task.targets(columns[self.task.key])
        return columns

    def _read(
        self, batch: Batch, omega: Mapping[str, float] | None, taps: Collection[Tap], frequency_axis: int = -2
    ) -> _Readings:
        by_length = not _TAPS_OF_ONE_LENGTH.isdisjoint(taps)
        with self._dial_at(omega), self._replaying(batch, by_length), self.hardware.autocast():
            if not by_length:
                return self._read_with_depths(batch, taps)
            if "lengths" not in self.call.named:
                return self._read_one_length(batch, taps, frequency_axis)
            lengths = batch["lengths"].cpu()
            groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
            parts = [self._read_one_length(_some_rows(batch, rows), taps, frequency_axis) for rows in groups]

        batch_order = torch.cat(groups).argsort()
        readings = {}
        for tap, tensors in _drained(parts):
            joined = self._join(tap, tensors)
            readings[tap] = joined if tap in SCATTERS else joined[batch_order]
        return readings

    @contextmanager
    def _dial_at(self, omega: Mapping[str, float] | None) -> Iterator[None]:
        if omega is None or not is_wrapped(self.model):
            yield
            return
        dial = controller_of(self.model).dial
        with dial.use({**dict.fromkeys(dial.domains, 0.0), **omega}):
            yield

    @contextmanager
    def _replaying(self, batch: Batch, by_length: bool) -> Iterator[None]:
        """Reuse the work below the first gate, if the batch has a tape for it."""
        if not isinstance(batch, TapedBatch) or not is_wrapped(self.model):
            yield
            return
        # Gates on the input come before everything, so each of their settings has its own tape.
        hooks = dict(controller_of(self.model).hooks)
        input_omega = {}
        if "input" in hooks:
            input_omega = {domain: float(value) for domain, value in hooks.pop("input").omega().items()}
        tape = batch.tape_for((by_length, input_omega))
        with shared_prefix(self.model, list(hooks.values()), tape, self._depth_reader.blocks):
            yield

    def _read_one_length(self, batch: Batch, taps: Collection[Tap], frequency_axis: int) -> _Readings:
        block_taps = [tap for tap in _TAPS_OF_LAST_BLOCK if tap in taps]
        blocks = [last_gated_block(self.model)] if block_taps else []
        note_independent_pass()
        with tapping(self.model, blocks) as tapped:
            readings = self._read_with_depths(batch, taps)
        for tap in block_taps:
            readings[tap] = _TAPS_OF_LAST_BLOCK[tap](tapped.frames(blocks[0])).float()
        if "spectrum" in taps:
            signal = tapped.signal()
            axis = None if signal.ndim == 2 else frequency_axis
            readings["spectrum"] = mean_spectrum(signal, axis)
            readings[_FREQUENCY_AXIS] = torch.full((len(signal),), axis or 0)
        return readings

    def _read_with_depths(self, batch: Batch, taps: Collection[Tap]) -> _Readings:
        """Call the model, and read the taps that work on padded batches."""
        reader = self._depth_reader
        recording = Recording(reader, range(reader.count))
        with ExitStack() as stack:
            if "depths" in taps:
                # A compiled model would otherwise be compiled anew for every batch's watchers.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(reader.watching())
                stack.enter_context(recording)
            logits, states = self.call(batch)

        embedding = states.mean() if isinstance(states, Frames) else states
        readings = {}
        if logits is not None:
            readings[_LOGITS] = logits
        if "embedding" in taps:
            readings["embedding"] = embedding
        if "embedding_scatter" in taps and isinstance(states, Frames):
            readings["embedding_scatter"] = states.centred()
        if "depths" in taps:
            readings["depths"] = _depths_or_none(recording, embedding)
        return {tap: tensor.float() for tap, tensor in readings.items()}


def _depths_or_none(recording: Recording, embedding: Tensor) -> Tensor:
    """Blocks that ran on windows or channels, and not on clips, give no depths."""
    if recording.has_states:
        depths = recording.stacked()
        if len(depths) == len(embedding):
            return depths
    return embedding.new_zeros(len(embedding), 0, 0)


def _drained(dicts: list[dict[Any, Tensor]]) -> Iterator[tuple[Any, list[Tensor]]]:
    """Yield each key with its values, which are taken out of `dicts`. All must have the key."""
    for key in dict.fromkeys(itertools.chain(*dicts)):
        yield key, [entries.pop(key) for entries in dicts]


def _product_with_count(frames: Tensor) -> Tensor:
    """Return framesᵀ frames with one more row and column, whose last entry counts the frames."""
    with_ones = F.pad(frames.float(), (0, 1), value=1)
    return (with_ones.T @ with_ones).cpu().double()


def _check_finite(taps: Mapping[str, list[Tensor]]) -> None:
    for tap, tensors in taps.items():
        if tap == "spectrum":  # NaN marks a silent clip
            continue
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise NotFiniteError("The model's outputs are non-finite. Check the inputs for NaN, and avoid float16.")


def _some_rows(batch: Batch, rows: Tensor) -> Batch:
    clip_count = len(batch["lengths"])
    part = dict(batch)
    for key, value in batch.items():
        if isinstance(value, Tensor) and value.shape[:1] == (clip_count,):
            part[key] = value[rows]
    return part


def _usual_frequency_axis(model: nn.Module) -> int:
    for module in model.modules():
        config = getattr(module, "config", None)
        if getattr(config, "model_type", None) in _MODELS_WITH_BANDS_LAST:
            return -1
    return -2


@contextmanager
def training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the model in train or eval mode, and afterwards each of its modules back as it was."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
