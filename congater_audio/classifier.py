"""A front end, a gated backbone and label names as one module: waveforms or files in, logits or labels out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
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
from .run_storage import push_run, read_run, write_run
from .tasks.base import Prediction, Task
from .tasks.choice import readout_of
from .wrapper import controls
from .wrapper.embedding import embed, logits_of
from .wrapper.export import evaluating
from .wrapper.recorders import recorder_gates, with_recorder_shares
from .wrapper.taps import cleans_frames, last_gated_block, tapping

# For a backbone that takes any length, this is Whisper's window. Attention's memory grows with its square.
DEFAULT_WINDOW_SECONDS = 30
MAX_WINDOW_SECONDS = 600


@dataclass
class _Windows:
    """What was computed for each window of one recording, beside that window's number of samples."""

    outputs: list[Tensor] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    @property
    def shares(self) -> Tensor:
        """Each window's share of the recording's length."""
        lengths = torch.tensor(self.lengths, dtype=torch.float64)
        return lengths / lengths.sum()

    def mean(self) -> Tensor:
        """Average the outputs, weighted by length."""
        return self.shares @ torch.stack(self.outputs).double()


class AudioClassifier(nn.Module):
    """Classifies waveforms at `sample_rate`. With an alphabet it transcribes them, and without labels it embeds them.

    Args:
        frontend: A module with a `sample_rate` that maps `[batch, samples]` to the backbone's input. Its
            `min_samples` and `max_samples`, if it has them, are the clip lengths that the backbone takes.
        backbone: Maps those features to logits. The ω methods need it wrapped.
        labels: One name for each logit, or None for a backbone that gives embeddings.
        multi_label: Score each label on its own with a sigmoid, instead of a softmax over all.
        window_seconds: The length of the pieces in which `predict` reads long audio. By default they are as long as
            the backbone takes, or 30 s if it takes any length.
        metadata: Any JSON values to store with the run.
        alphabet: The symbols of a CTC backbone, from `load_backbone(name, None, ctc=True)`.
        on_frames: The gates clean the frames that leave the last gated block, so `embed` and `sweep` read those.
        regression: Each logit is a number to predict, and `labels` are those numbers' names.
    """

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
        if window_seconds is not None and not 0 < window_seconds <= MAX_WINDOW_SECONDS:
            raise InputError(f"window_seconds is {window_seconds}. Give more than 0 and at most {MAX_WINDOW_SECONDS}.")
        self.frontend = frontend
        self.backbone = backbone
        self.training = backbone.training

        self.labels = checked_labels(labels)
        self.multi_label = multi_label
        self.regression = regression
        self.alphabet = alphabet
        self.on_frames = on_frames

        self.sample_rate = sample_rate
        self.min_samples: int = getattr(frontend, "min_samples", 1)
        self.max_samples: int | None = getattr(frontend, "max_samples", None)
        self.window_seconds = window_seconds
        self.metadata = dict(metadata or {})
        self.training_spectra: dict[str, Tensor] | None = None
        """Statistics of the training data, which `adapt` compares a new recorder with."""

    @property
    def readout(self) -> Task:
        """The task that says what the logits mean."""
        return readout_of(self.labels, multi_label=self.multi_label, regression=self.regression, alphabet=self.alphabet)

    @property
    def task(self) -> str:
        """One of "single_label", "multi_label", "regression", "transcript" and "embedding"."""
        return self.readout.kind

    @property
    def recorders(self) -> list[str]:
        """The names of the dials that `adapt` has added."""
        if not controls.is_wrapped(self.backbone):
            return []
        return controls.controller_of(self.backbone).dials("adapted")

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
        """Write everything that `from_pretrained` needs, including the backbone's weights and the present ω."""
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
        """Add the dial `name` for a new recorder, and set it to 1. This is the function `adapt` as a method.

        Args:
            paths: That recorder's audio files, folders, tables or `Segment`s. A minute of varied sounds is enough.
            name: The new dial's name.
            labels: A column's name, "" for none, or for each clip a class, a list of tags, a number or None. By
                default a table's labels are used, where it has some.
            train: The training data. It is needed only if the run was stored without the statistics of its training.
        """
        with needs_extra("train"):
            from .workflows.adapt import adapt

        if isinstance(paths, Iterator):  # as from Path.glob
            paths = list(paths)
        if isinstance(labels, str):
            adapt(self, paths, train, name=name, label=labels or None)
        else:
            adapt(self, paths, train, name=name, labels=labels)

    def set_omega(self, omega: Mapping[str, float] | None = None, /, **named: float) -> None:
        """Turn the named dials, for every thread. The others keep their values."""
        controls.set_omega(self.backbone, omega, **named)

    def get_omega(self) -> dict[str, Any]:
        """Return the ω that applies here, by domain."""
        return controls.get_omega(self.backbone)

    def use_omega(
        self, omega: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor
    ) -> AbstractContextManager[None]:
        """Set ω inside a `with` block, for this thread or task only. A tensor gives each clip its own ω."""
        return controls.use_omega(self.backbone, omega, **named)

    def gate_parameters(self, domain: str | None = None) -> list[nn.Parameter]:
        """Return the parameters of one domain's gates, or of all."""
        return controls.gate_parameters(self.backbone, domain)

    def forward(self, waveforms: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        """Map waveforms `[batch, samples]` to logits `[batch, labels]`, or to embeddings if there are no labels.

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
        logits = []
        embeddings = []
        rows = []
        for group in groups:
            with controls.sub_batch(self.backbone, group.rows):
                output, embedding = embed(self.backbone, group.features, **group.options)
            logits.append(self._logits(output))
            embeddings.append(embedding)
            rows += group.rows
        batch_order = sorted(range(len(rows)), key=rows.__getitem__)
        offer_embedding(torch.cat(embeddings)[batch_order])
        return self.readout.joined(logits)[batch_order]

    def predict(self, paths_or_arrays: Any, *, sample_rate: int | None = None) -> list[Prediction]:
        """Give one `Prediction` for each audio file or array, which may come alone or in a list.

        Arrays and tensors hold one recording each and need their `sample_rate`. Long audio is read window by window,
        and its scores are the windows' mean, weighted by length. A transcript is that of the windows in a row.
        """
        task = self.readout
        if not task.is_predicted:
            raise InputError("This model has no labels to predict. Call it on waveforms to get their embeddings.")
        recorders = [None, *recorder_gates(self)]  # None stands for the training's
        names_recorder = len(recorders) > 1
        read = self._logits_and_shares if names_recorder else self
        predictions = []
        for windows in self._by_window(paths_or_arrays, sample_rate, read):
            logits = [output.double() for output in windows.outputs]
            recorder = None
            if names_recorder:
                joined_logits, shares = torch.stack(logits).split([len(self.labels), len(recorders)], dim=1)
                logits = list(joined_logits)
                recorder = recorders[int((windows.shares @ shares).argmax())]
            predictions.append(replace(task.decode(logits, windows.shares, self.labels), recorder=recorder))
        return predictions

    def _logits_and_shares(self, waveforms: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        """Return each clip's logits, followed by how likely it is from each recorder."""
        logits, shares = with_recorder_shares(self, lambda: self(waveforms, lengths))
        return torch.cat([logits.float(), shares.float()], dim=1)

    def embed(self, paths_or_arrays: Any, *, sample_rate: int | None = None) -> Tensor:
        """Give the embeddings `[recordings, dim]` at the present ω, on the CPU. Audio is read as by `predict`."""
        recordings = self._by_window(paths_or_arrays, sample_rate, self._embeddings)
        if not recordings:
            raise InputError("There are no recordings to embed. Pass at least one.")
        return torch.stack([windows.mean() for windows in recordings]).float()

    def frames(self, paths_or_arrays: Any, *, sample_rate: int | None = None) -> list[Tensor]:
        """Give each recording's cleaned frames `[frames, dim]`, for a run whose gates sit on the frames."""
        if not cleans_frames(self):
            raise InputError("These gates clean the embedding, and not the frames. Train a run with layer=.")
        recordings = self._by_window(paths_or_arrays, sample_rate, self._frames)
        return [torch.cat(windows.outputs) for windows in recordings]

    def _embeddings(self, waveforms: Tensor, lengths: list[int]) -> Iterable[Tensor]:
        if cleans_frames(self):
            return [frames.mean(0) for frames in self._frames(waveforms, lengths)]
        _, embeddings = embed(self, waveforms, lengths)
        return embeddings

    def _frames(self, waveforms: Tensor, lengths: list[int]) -> Iterator[Tensor]:
        """Run one clip at a time, so that none has padding."""
        block = last_gated_block(self)
        for row, length in enumerate(lengths):
            with controls.sub_batch(self.backbone, [row]), tapping(self, [block]) as tapped:
                self(waveforms[row, None, :length])
            yield tapped.frames(block).states[0]

    def _by_window(
        self, paths_or_arrays: Any, sample_rate: int | None, compute: Callable[[Tensor, list[int]], Iterable[Tensor]]
    ) -> list[_Windows]:
        """Cut the recordings into windows, call `compute(waveforms, lengths)` on batches, and sort the outputs back."""
        with needs_extra("train"):
            from .data.windows import as_recordings, window_batches

        recordings = as_recordings(paths_or_arrays)
        self._check_per_sample_omega(len(recordings))
        device = next(self.backbone.parameters()).device
        results = [_Windows() for _ in recordings]
        with torch.no_grad(), evaluating(self):
            for owners, windows in window_batches(recordings, sample_rate, self.sample_rate, self.window_samples):
                lengths = [len(window) for window in windows]
                waveforms = pad_sequence(windows, batch_first=True).to(device)
                with controls.sub_batch(self.backbone, owners):
                    outputs = list(compute(waveforms, lengths))
                for owner, output, length in zip(owners, outputs, lengths, strict=True):
                    results[owner].outputs.append(output.cpu().float())
                    results[owner].lengths.append(length)
        return results

    def _features(self, waveforms: Tensor) -> Tensor:
        samples = waveforms.shape[1]
        check_not_too_long(samples, self.max_samples, self.sample_rate)
        if samples < self.min_samples:
            waveforms = F.pad(waveforms, (0, self.min_samples - samples))
        # Front ends stay in float32 when the model is cast.
        return self.frontend(waveforms).to(next(self.backbone.parameters()).dtype)

    def _feature_groups(self, waveforms: Tensor, lengths: list[int]) -> list[FeatureGroup]:
        """Run the front end once for each length, and group the features into the backbone's calls."""
        rows_by_length = defaultdict(list)
        for row, length in enumerate(lengths):
            rows_by_length[length].append(row)
        if len(rows_by_length) == 1:
            return [FeatureGroup(rows_by_length[lengths[0]], self._features(waveforms[:, : lengths[0]]), {})]

        features_by_row: dict[int, Tensor] = {}
        for length, rows in rows_by_length.items():
            clips = torch.stack([waveforms[row, :length] for row in rows])
            features_by_row.update(zip(rows, self._features(clips), strict=True))
        features = [features_by_row[row] for row in range(len(lengths))]
        return feature_groups(features, getattr(self.backbone, "max_padded_frames", 0))

    def _logits(self, output: Any) -> Tensor:
        if not self.labels and isinstance(output, Mapping) and "last_hidden_state" in output:
            return output["last_hidden_state"].mean(1)  # a bare encoder of transformers, which never gets padding here
        logits = logits_of(output)
        expected_axes = 2 if self.alphabet is None else 3
        if logits is None or logits.ndim != expected_axes:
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
        if not controls.is_wrapped(self.backbone):
            return
        for domain, omega in self.get_omega().items():
            if isinstance(omega, Tensor) and omega.ndim == 1 and len(omega) != clips:
                raise InputError(
                    f"ω for {domain!r} has {len(omega)} values for {clips} clips. Give one number, or one for each."
                )


def _checked_lengths(lengths: Tensor | Sequence[int], waveforms: Tensor) -> list[int]:
    tensor = torch.as_tensor(lengths)
    batch, samples = waveforms.shape
    if tensor.shape != (batch,) or tensor.is_floating_point():
        raise InputError(
            f"lengths must be {batch} whole numbers of samples, one for each clip, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}."
        )
    values = tensor.tolist()
    if min(values) < 1 or max(values) > samples:
        raise InputError(
            f"lengths run from {min(values)} to {max(values)}. Each must be from 1 to {samples}, the batch's width."
        )
    return values
