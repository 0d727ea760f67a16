"""A front end, a gated backbone and label names as one module: waveforms or files in, logits or labels out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .alphabet import Alphabet
from .backbones.backbone import checked_labels
from .backbones.frontend import check_not_too_long, check_waveforms
from .backbones.padding import FeatureGroup, feature_groups
from .errors import InputError, needs_extra
from .files import StrPath
from .hooks.places import offer_embedding
from .progress import note, showing
from .run_storage import push_run, read_run, write_run
from .tasks.base import Prediction, Task
from .tasks.choice import readout_of
from .wrapper import controls
from .wrapper.embedding import embed, logits_of
from .wrapper.export import evaluating
from .wrapper.taps import cleans_frames, last_gated_block, tapping

DEFAULT_WINDOW_SECONDS = 30
MAX_WINDOW_SECONDS = 600


class AudioClassifier(nn.Module):
    """Classifies waveforms at `sample_rate`, transcribes them if it has an alphabet, and otherwise embeds them.

    Args:
        frontend: A module with a `sample_rate` that maps `[batch, samples]` to the backbone's input. Its
            `min_samples` and `max_samples`, if it has them, are the clip lengths that the backbone takes.
        backbone: Maps those features to logits. The ω methods need it wrapped.
        labels: One name for each logit, or None for a backbone that gives embeddings.
        multi_label: Score each label on its own with a sigmoid, instead of a softmax over all.
        window_seconds: The pieces in which `predict` reads long audio. By default as long as the backbone takes,
            or 30 s if it takes any length.
        metadata: Any JSON values to store with the run.
        alphabet: That of a CTC backbone, from `load_backbone(name, None, ctc=True)`.
        on_frames: The gates clean the frames that leave the last gated block, so `embed` and `sweep` read those.
        regression: Each logit is a number to predict, and `labels` are those numbers' names.
    """

    regression = False  # for a classifier that version 0.2 pickled

    def __init__(
        self,
        frontend: nn.Module,
        backbone: nn.Module,
        labels: Sequence[str] | None,
        *,
        multi_label: bool = False,
        window_seconds: float | None = None,
        metadata: Mapping[str, Any] | None = None,
        alphabet: Alphabet | None = None,
        on_frames: bool = False,
        regression: bool = False,
    ) -> None:
        super().__init__()
        sample_rate = getattr(frontend, "sample_rate", None)
        if not isinstance(sample_rate, int) or sample_rate < 1:
            raise InputError("The front end has no sample_rate. Give it that attribute, in whole hertz.")
        self.frontend, self.backbone = frontend, backbone
        self.labels = checked_labels(labels)
        self.multi_label, self.regression = multi_label, regression
        self.alphabet, self.on_frames = alphabet, on_frames
        self.sample_rate = sample_rate
        self.min_samples: int = getattr(frontend, "min_samples", 1)
        self.max_samples: int | None = getattr(frontend, "max_samples", None)
        self.window_seconds = window_seconds
        self.metadata = dict(metadata or {})
        self.training_spectra: dict[str, Tensor] | None = None
        """Statistics of the training data, which `adapt` compares a new recorder with."""
        self.training = backbone.training
        if window_seconds is not None and not 0 < window_seconds <= MAX_WINDOW_SECONDS:
            raise InputError(f"window_seconds is {window_seconds}. Give more than 0 and at most {MAX_WINDOW_SECONDS}.")

    @property
    def readout(self) -> Task:
        """What the logits mean."""
        return readout_of(self.labels, multi_label=self.multi_label, regression=self.regression, alphabet=self.alphabet)

    @property
    def task(self) -> str:
        """One of "single_label", "multi_label", "regression", "transcript" and "embedding"."""
        return self.readout.kind

    @property
    def window_samples(self) -> int:
        """The length of `predict`'s windows: `window_seconds`, within what the backbone takes."""
        if self.window_seconds is None:
            return self.max_samples or DEFAULT_WINDOW_SECONDS * self.sample_rate
        window = max(round(self.window_seconds * self.sample_rate), self.min_samples)
        return min(window, self.max_samples or window)

    @classmethod
    def from_pretrained(cls, run_or_hub_id: StrPath, *, revision: str | None = None) -> Self:
        """Load a run from a folder or the Hugging Face Hub: on the CPU, in eval mode, at its stored ω."""
        return read_run(run_or_hub_id, cls, revision=revision).eval()

    def save_pretrained(self, folder: StrPath) -> None:
        """Write everything that `from_pretrained` needs, the backbone's weights and the current ω included."""
        write_run(folder, self)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        sweep: Any = None,
        private: bool | None = None,
        token: str | None = None,
        with_statistics: bool = False,
    ) -> str:
        """Upload the run with a model card, and return the commit's hash for `from_pretrained(revision=)`.

        The card shows the curve of `sweep`, a `SweepResult`, or else the one that `congater-audio train` ended with.
        `private`, `token` and `with_statistics` are those of `push_gates`.
        """
        return push_run(repo_id, self, sweep, private=private, token=token, with_statistics=with_statistics)

    def adapt(self, paths: Any, *, name: str, labels: Any = None, train: Any = None) -> None:
        """Add the dial `name`, at ω = 0. At 1 it makes up for a new recorder, and a last sentence says how well.

        Args:
            paths: That recorder's audio files, folders, tables or `Segment`s. A minute of varied sounds is enough. A
                file that cannot be read is skipped with a warning.
            labels: A column's name, "" for none, or for each clip a class, a list of tags, a number or None. By
                default a table's labels are used, where it has some.
            train: The training data, as a table, a folder or a `Manifest`. Only a classifier that `congater-audio
                train` did not make, or that version 0.1 made, needs it, and only once.
        """
        with needs_extra("train"):
            from .methods.adaptation.recordings import adapt_to_files

        with showing(True):
            for sentence in adapt_to_files(self, paths, name, train, labels):
                note(sentence)

    def set_omega(self, omega: Mapping[str, float] | None = None, /, **named: float) -> None:
        controls.set_omega(self.backbone, omega, **named)

    def get_omega(self) -> dict[str, Any]:
        return controls.get_omega(self.backbone)

    def use_omega(
        self, omega: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor
    ) -> AbstractContextManager[None]:
        return controls.use_omega(self.backbone, omega, **named)

    def gate_parameters(self, domain: str | None = None) -> list[nn.Parameter]:
        return controls.gate_parameters(self.backbone, domain)

    def forward(self, waveforms: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        """Logits `[batch, labels]`, or embeddings if there are no labels, for `waveforms` `[batch, samples]`.

        `lengths` gives each clip's samples before padding. A clip's result is the same in any batch: Whisper's encoder
        and PaSST run similar lengths together and mask the rest, and other backbones run once for each length. A
        speech recogniser's logits are `[batch, frames, symbols]`, where shorter clips end in blanks.
        """
        check_waveforms(waveforms)
        if lengths is None:
            return self._logits(self.backbone(self._features(waveforms)))
        groups = self._feature_groups(waveforms, _checked_lengths(lengths, waveforms))
        if len(groups) == 1:
            return self._logits(self.backbone(groups[0].features, **groups[0].options))
        self._check_per_sample_omega(len(waveforms))
        logits, embeddings = [], []
        for rows, features, options in groups:
            with controls.sub_batch(self.backbone, rows):
                output, embedding = embed(self.backbone, features, **options)
            logits.append(self._logits(output))
            embeddings.append(embedding)
        rows = [row for group in groups for row in group.rows]
        offer_embedding(_in_batch_order(torch.cat(embeddings), rows))
        return _in_batch_order(self.readout.joined(logits), rows)

    def predict(self, paths_or_arrays: Any, *, sample_rate: int | None = None) -> list[Prediction]:
        """One `Prediction` for each audio file or array, given alone or in a list.

        Arrays and tensors hold one recording each and need their `sample_rate`. Long audio is read window by window,
        and its scores are the windows' mean, weighted by length. A transcript is that of the windows in a row.
        """
        task = self.readout
        if not task.is_predicted:
            raise InputError("This model has no labels to predict. Call it on waveforms to get their embeddings.")
        outputs = self._by_window(paths_or_arrays, sample_rate, self)
        return [task.decode([one.double() for one in windows], shares, self.labels) for windows, shares in outputs]

    def embed(self, paths_or_arrays: Any, *, sample_rate: int | None = None) -> Tensor:
        """The embeddings `[recordings, dim]` at the present ω, on the CPU. Audio is read as by `predict`."""

        def embeddings(waveforms: Tensor, lengths: list[int]) -> Any:
            if cleans_frames(self):
                return [frames.mean(0) for frames in self._frames(waveforms, lengths)]
            return embed(self, waveforms, lengths)[1]

        outputs = self._by_window(paths_or_arrays, sample_rate, embeddings)
        if not outputs:
            raise InputError("There are no recordings to embed. Pass at least one.")
        return torch.stack([shares @ torch.stack(windows).double() for windows, shares in outputs]).float()

    def frames(self, paths_or_arrays: Any, *, sample_rate: int | None = None) -> list[Tensor]:
        """Each recording's cleaned frames `[frames, dim]`, for a run that was trained with `--layer`."""
        if not cleans_frames(self):
            raise InputError("These gates clean the embedding, and not the frames. Train a run with --layer.")
        return [torch.cat(windows) for windows, _ in self._by_window(paths_or_arrays, sample_rate, self._frames)]

    def _frames(self, waveforms: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        """One clip at a time, so that none has padding."""
        block = last_gated_block(self)
        for row, length in enumerate(lengths):
            with controls.sub_batch(self.backbone, [row]), tapping(self, [block]) as tapped:
                self(waveforms[row, None, :length])
            yield tapped.frames(block).states[0]

    def _by_window(
        self, given: Any, rate: int | None, compute: Callable[..., Any]
    ) -> list[tuple[list[Tensor], Tensor]]:
        """For each recording, `compute(waveforms, lengths)` of its windows, and their shares of its length."""
        with needs_extra("train"):
            from .data.windows import as_recordings, window_batches

        recordings = as_recordings(given)
        self._check_per_sample_omega(len(recordings))
        outputs, samples = defaultdict(list), defaultdict(list)
        with torch.no_grad(), evaluating(self):
            for owners, windows in window_batches(recordings, rate, self.sample_rate, self.window_samples):
                lengths = [len(window) for window in windows]
                with controls.sub_batch(self.backbone, owners):
                    rows = list(compute(pad_sequence(windows, batch_first=True).to(self._device()), lengths))
                for owner, row, length in zip(owners, rows, lengths, strict=True):
                    outputs[owner].append(row.cpu().float())
                    samples[owner].append(length)
        shares = {owner: F.normalize(torch.tensor(own).double(), p=1, dim=0) for owner, own in samples.items()}
        return [(outputs[owner], shares[owner]) for owner in sorted(outputs)]

    def _device(self) -> torch.device:
        return next(self.backbone.parameters()).device

    def _features(self, waveforms: Tensor) -> Tensor:
        check_not_too_long(waveforms.shape[1], self.max_samples, self.sample_rate)
        if waveforms.shape[1] < self.min_samples:
            waveforms = F.pad(waveforms, (0, self.min_samples - waveforms.shape[1]))
        # Front ends stay in float32 when the model is cast.
        return self.frontend(waveforms).to(next(self.backbone.parameters()).dtype)

    def _feature_groups(self, waveforms: Tensor, lengths: list[int]) -> list[FeatureGroup]:
        rows_by_length = defaultdict(list)
        for row, length in enumerate(lengths):
            rows_by_length[length].append(row)
        if len(rows_by_length) == 1:
            return [FeatureGroup(rows_by_length[lengths[0]], self._features(waveforms[:, : lengths[0]]), {})]
        features: dict[int, Tensor] = {}
        for length, rows in rows_by_length.items():
            alike = self._features(torch.stack([waveforms[row, :length] for row in rows]))
            features.update(zip(rows, alike, strict=True))
        most = getattr(self.backbone, "max_padded_frames", 0)
        return feature_groups([features[row] for row in range(len(lengths))], most)

    def _logits(self, output: Any) -> Tensor:
        logits = logits_of(output)
        if logits is None or logits.ndim != (2 if self.alphabet is None else 3):
            raise InputError(
                "The backbone gives no [batch, classes] logits. Give it a pooling and a head, as load_backbone does."
            )
        if self.labels and logits.shape[1] != len(self.labels):
            raise InputError(
                f"The backbone gives {logits.shape[1]} logits for {len(self.labels)} labels. Name one label for each."
            )
        return logits

    def _check_per_sample_omega(self, clips: int) -> None:
        """Parts of a batch pick their rows of ω, which would hide a tensor of the wrong length from the gates."""
        for domain, omega in (self.get_omega() if controls.is_wrapped(self.backbone) else {}).items():
            if isinstance(omega, Tensor) and omega.ndim == 1 and len(omega) != clips:
                raise InputError(
                    f"ω for {domain!r} has {len(omega)} values for {clips} clips. Give one number, or one for each."
                )


def _checked_lengths(lengths: Tensor | Sequence[int], waveforms: Tensor) -> list[int]:
    given = torch.as_tensor(lengths)
    batch, samples = waveforms.shape
    if given.shape != (batch,) or given.is_floating_point():
        raise InputError(
            f"lengths must be {batch} whole numbers of samples, one for each clip, "
            f"not {given.dtype} of shape {list(given.shape)}."
        )
    values = given.tolist()
    if min(values) < 1 or max(values) > samples:
        raise InputError(
            f"lengths run from {min(values)} to {max(values)}. Each must be from 1 to {samples}, the batch's width."
        )
    return values


def _in_batch_order(grouped: Tensor, rows: list[int]) -> Tensor:
    return grouped[sorted(range(len(rows)), key=rows.__getitem__)]
