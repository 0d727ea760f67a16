"""Turn a backbone's name into a front end and a model."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..files import StrPath, expanded
from .backbone import Backbone, checked_labels
from .mel import PaSSTMel
from .passt_weights import CHECKPOINT_SUFFIXES, load_passt


def load_backbone(
    name: StrPath,
    labels: Sequence[str] | None,
    *,
    multi_label: bool = False,
    revision: str | None = None,
    ctc: bool = False,
    regression: bool = False,
) -> Backbone:
    """Load a backbone, in eval mode and not yet wrapped, with a head for `labels` (none if `labels` is None).

    `name` is "passt" (AudioSet weights), "passt-mini" (random weights), a PaSST checkpoint file, or the hub id or
    folder of a transformers audio model. A fine-tuned transformers classifier that knows all of `labels` is kept as
    it is, with its own label order, unless its `problem_type` is another than `multi_label` asks for.
    `revision` is a branch, tag or commit of a model on the hub. With `ctc`, a speech recogniser keeps its own head
    and gives its `alphabet`. With `regression`, `labels` name numbers, and only a regressor of those is kept.
    """
    is_passt = name in ("passt", "passt-mini") or str(name).endswith(CHECKPOINT_SUFFIXES)
    if revision is not None and (is_passt or expanded(name).exists()):
        raise InputError(f"Only a model on the hub has revisions, and {name} is none. Leave the revision out.")
    names = checked_labels(labels)
    if ctc and (names or is_passt):
        raise InputError("Transcripts need a CTC model, such as facebook/wav2vec2-base-960h, and no labels.")
    if is_passt:
        weights = {"passt": "audioset", "passt-mini": None}.get(str(name), name)
        model = load_passt(weights, len(names), size="base" if weights else "mini")
        return Backbone(PaSSTMel(), model, names, head_is_trained=False, pretrained=bool(weights), name=Path(name).name)
    from .transformers_loading import load_transformers_backbone

    task = "regression" if regression else f"{'multi' if multi_label else 'single'}_label_classification"
    return load_transformers_backbone(str(name), names, task, revision=revision, ctc=ctc)
