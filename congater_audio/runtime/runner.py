"""Running any model under a given ω: on one batch for training, or on a loader for everything else."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from torch import Tensor, nn

from ..errors import InputError
from ..gates.spectrum import mean_spectrum
from ..hooks.discovery import discover_blocks
from ..hooks.prefix import note_independent_pass, shared_prefix
from ..progress import counted
from ..tasks import Task
from ..tasks.unlabelled import NoTask
from ..wrapper.controls import controller_of, is_wrapped
from ..wrapper.embedding import Frames
from ..wrapper.taps import last_gated_block, tapping
from .batches import GROUP, Batch, Loader, TapedBatch, Transform, column, group_codes, length_of
from .calling import Caller, Forward
from .collected import LOGITS, SCATTERS, Augmentation, Collected, Setting, Tap
from .hardware import Hardware, random_state_kept

_BANDS_LAST = ("audio-spectrogram-transformer", "clap", "clap_audio_model", "wav2vec2-bert")
_OF_LAST_BLOCK = {"frames": Frames.mean, "deviations": Frames.deviations, "frame_scatter": Frames.centred}


class NotFiniteError(InputError):
    """`fit` reports it as a failure of training."""


class Outputs(NamedTuple):
    logits: Tensor | None
    embedding: Tensor


class Runner:
    """Moves a model to the hardware and tries it on `example`. It holds no state between calls."""

    def __init__(
        self, model: nn.Module, hardware: Hardware, example: Batch, columns: Collection[Any], forward: Forward | None
    ) -> None:
        self.model, self.hardware, self.example = model.to(hardware.device), hardware, example
        self.task: Task = NoTask()
        self.call = Caller(model, example, columns, forward)
        self.main_input = self.call.main_input
        with torch.no_grad(), training_mode(model, False):
            self.example_outputs = self(example)
        self.width = self.example_outputs.embedding.shape[1]

    def for_task(self, task: Task) -> Self:
        runner = copy.copy(self)
        runner.task = task
        return runner

    def __call__(self, batch: Batch, omega: Mapping[str, float] | None = None, tap: Tap = "embedding") -> Outputs:
        """Domains that `omega` does not name are off; without it the dial stays as it is. Gradients flow."""
        read = self._read(batch, omega, [tap])
        return Outputs(read.get(LOGITS), read[tap])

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
        """Run each clip once at each setting, with the work below the first gate done once a batch.

        Several processes each take a share, and all get the whole. The result follows from no random state.

        Args:
            settings: Each is an ω, or a `Setting` for augmented copies of the clips.
            columns: Entries of the batches to keep, where they have them. The group is always kept.
            most: Take about this many clips, spread over the loader.
            frequency_axis: Of spectrograms, for their spectrum; by default -1 for AST, CLAP and Wav2Vec2-BERT, else -2.
        """
        hardware, chosen = self.hardware, [one if isinstance(one, Setting) else Setting(one) for one in settings]
        axis, rows = frequency_axis or _usual_frequency_axis(self.model), []
        products: dict[Any, Tensor] = defaultdict(lambda: torch.zeros(()))
        seeds = itertools.count(1 + hardware.rank, hardware.processes)
        with torch.no_grad(), random_state_kept(), training_mode(self.model, False):
            loader = loader if most is None else hardware.spread(loader, most)
            batches = hardware.batches(loader, 0, equal=False, transform=transform)
            for batch in counted(batches, title, length_of(hardware.share_of(loader, equal=False))):
                row: dict[Any, Tensor] = {key: column(batch, key) for key in columns if key in batch}
                batch = TapedBatch(batch) if len(chosen) > 1 and not isinstance(batch, TapedBatch) else batch
                for number, (omega, augment) in enumerate(chosen):
                    given = batch if augment is None else self._augmented(batch, augment, next(seeds))
                    for tap, tensor in self._read(given, omega, taps, axis).items():
                        if tap in SCATTERS:
                            frames = F.pad(tensor.float(), (0, 1), value=1)  # the product's last entry counts them
                            products[tap, number] = products[tap, number] + (frames.T @ frames).cpu().double()
                        elif logits or tap != LOGITS:
                            row[tap, number] = tensor
                row[GROUP] = group_codes(batch, next(len(one) for key, one in row.items() if isinstance(key, tuple)))
                rows.append({key: tensor.to("cpu", copy=True) for key, tensor in row.items()})
        shares = [share for share in hardware.from_all(dict(products)) if share]
        totals = {key: torch.stack([share[key] for share in shares]).sum(0) for key in (shares[0] if shares else ())}
        scatters = {key: total[:-1, :-1] / total[-1, -1] for key, total in totals.items()}
        in_order = itertools.chain.from_iterable(itertools.zip_longest(*hardware.from_all(rows)))
        return self._joined([row for row in in_order if row is not None], scatters, len(chosen))

    def _augmented(self, batch: Batch, augment: Augmentation, seed: int) -> Batch:
        """With random numbers of its own, so that the loader crops as it does in a pass without copies."""
        with random_state_kept():
            set_seed(seed)
            return {**batch, str(self.main_input): augment(batch[str(self.main_input)])}

    def _joined(self, rows: list[dict[Any, Tensor]], scatters: dict[Any, Tensor], settings: int) -> Collected:
        try:
            parts = {key: [row.pop(key) for row in rows] for key in {key: None for row in rows for key in row}}
            joined = {
                key: (self.task.joined if key[:1] == (LOGITS,) else torch.cat)(parts.pop(key)) for key in list(parts)
            }
        except (KeyError, RuntimeError) as error:
            raise InputError(
                "The batches differ in their keys, or in the shape of a clip's logits, targets or spectrum. Give all "
                "the same keys, pad sequences to one length, and name a spectrogram's bands with frequency_axis=."
            ) from error
        columns = {key: joined.pop(key) for key in list(joined) if isinstance(key, str)}
        columns = {key: cells if cells.is_floating_point() else cells.long() for key, cells in columns.items()}
        if (columns[GROUP] < 0).all():
            del columns[GROUP]
        if self.task.key in columns:
            columns[self.task.key] = self.task.targets(columns[self.task.key])
        count = len(next(iter(joined.values())))
        joined |= scatters
        taps = {tap: [joined[tap, number] for number in range(settings)] for tap, _ in joined}
        axes = taps.pop("frequency_axis", [torch.zeros(1)])
        if not all(one.isfinite().all() for tap in taps.keys() - {"spectrum"} for one in taps[tap]):
            raise NotFiniteError("The model's outputs are non-finite. Check the inputs for NaN, and avoid float16.")
        return Collected(count, taps, columns, taps.pop(LOGITS, []), int(axes[0][0]) or None)

    def _read(
        self, batch: Batch, omega: Mapping[str, float] | None, taps: Collection[Tap], axis: int = -2
    ) -> dict[str, Tensor]:
        is_tapped = bool(set(taps) - {"embedding"})
        with ExitStack() as stack:
            if is_wrapped(self.model):
                controller = controller_of(self.model)
                if omega is not None:
                    stack.enter_context(controller.dial.use({**dict.fromkeys(controller.domains, 0.0), **omega}))
                if isinstance(batch, TapedBatch):
                    hooks = dict(controller.hooks)
                    on_input = hooks.pop("input").omega() if "input" in hooks else {}
                    tape = batch.tape_for((is_tapped, {domain: float(value) for domain, value in on_input.items()}))
                    stack.enter_context(shared_prefix(self.model, list(hooks.values()), tape))
            stack.enter_context(self.hardware.autocast())
            if not is_tapped:
                return self._call(batch, taps)
            # A classifier pads and reorders clips of several lengths on their way to the model that it holds.
            if "lengths" not in self.call.named:
                return self._call_tapped(batch, taps, axis)
            lengths = batch["lengths"].cpu()
            groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
            parts = [self._call_tapped(_some_rows(batch, rows), taps, axis) for rows in groups]
        order = torch.cat(groups).argsort()
        joined = {tap: (self.task.joined if tap == LOGITS else torch.cat)([p[tap] for p in parts]) for tap in parts[0]}
        return {tap: tensor if tap in SCATTERS else tensor[order] for tap, tensor in joined.items()}

    def _call(self, batch: Batch, taps: Collection[Tap]) -> dict[str, Tensor]:
        logits, states = self.call(batch)
        read = {} if logits is None else {LOGITS: logits}
        if "embedding" in taps:
            read["embedding"] = states.mean() if isinstance(states, Frames) else states
        if "embedding_scatter" in taps and isinstance(states, Frames):
            read["embedding_scatter"] = states.centred()
        return {tap: tensor.float() for tap, tensor in read.items()}

    def _call_tapped(self, batch: Batch, taps: Collection[Tap], axis: int) -> dict[str, Tensor]:
        last = [last_gated_block(self.model)] if _OF_LAST_BLOCK.keys() & set(taps) else []
        every = [self.model.get_submodule(path) for path in discover_blocks(self.model)] if "blocks" in taps else []
        note_independent_pass()
        with tapping(self.model, [*last, *every]) as tapped:
            read = self._call(batch, taps)
        read |= {tap: of(tapped.frames(last[0])).float() for tap, of in _OF_LAST_BLOCK.items() if tap in taps}
        read |= {f"block {number}": tapped.frames(block).mean().float() for number, block in enumerate(every, 1)}
        if "spectrum" in taps:
            signal = tapped.signal()
            read["spectrum"] = mean_spectrum(signal, None if signal.ndim == 2 else axis)
            read["frequency_axis"] = torch.full((len(signal),), 0 if signal.ndim == 2 else axis)
        return read


def _some_rows(batch: Batch, rows: Tensor) -> Batch:
    clips = batch["lengths"].shape
    return {key: one[rows] if isinstance(one, Tensor) and one.shape[:1] == clips else one for key, one in batch.items()}


def _usual_frequency_axis(model: nn.Module) -> int:
    kinds = {getattr(getattr(module, "config", None), "model_type", None) for module in model.modules()}
    return -2 if kinds.isdisjoint(_BANDS_LAST) else -1


@contextmanager
def training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the model in train or eval mode, and afterwards each of its modules back as it was."""
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training
