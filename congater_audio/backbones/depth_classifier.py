"""A linear task head that reads several depths of an encoder."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor, nn

from ..errors import InputError
from ..gates.base import exactly
from ..hooks.depths import DepthReader, Recording
from ..hooks.discovery import block_width, discover_blocks
from ..wrapper.controls import is_wrapped
from .encoder_classifier import CLAP, EncoderClassifier
from .passt import PaSST


class DepthClassifier(nn.Module):
    """Maps features to logits through the pooled depths of an encoder.

    Each depth is pooled to its mean and standard deviation over time, and the depths are joined in
    order. `reduce` maps them to the embedding, and `head` maps the embedding to the logits. Both are
    linear, and are kept apart so that the dials can act between them. `methods.depths.new_head`
    solves their weights.

    Args:
        trunk: The encoder, without a head. It is called as this model is, and its output is unused.
        depths: The depths to read, in ascending order. Depth 0 is the first block's input, and
            depth i is the output of block i.
        width: The width of the embedding.
        num_classes: The number of logits.
    """

    def __init__(self, trunk: EncoderClassifier | PaSST, depths: Sequence[int], width: int, num_classes: int) -> None:
        super().__init__()
        self.reader = DepthReader(trunk)
        _check_sizes(self.reader, depths, width, num_classes)
        self.trunk = trunk
        self.depths = tuple(depths)
        self.num_classes = num_classes
        widest_block = max(block_width(trunk, path) for path in discover_blocks(trunk))
        features_per_depth = 2 * widest_block  # means and deviations; zeros fill up a narrower block's
        self.reduce = nn.Linear(len(depths) * features_per_depth, width)
        self.head = nn.Linear(width, num_classes)
        self.reader.watch_with_hooks()

    @classmethod
    def from_classifier(cls, classifier: nn.Module, depths: Sequence[int], width: int) -> Self:
        """Take over the encoder of a classifier from `load_backbone`, which cannot be used afterwards.

        The old head and the blocks above the highest depth are dropped, though CLAP keeps all its
        blocks. The first block always stays, because a model needs one to be wrapped. `reduce` and
        `head` start at random.
        """
        if not isinstance(classifier, EncoderClassifier | PaSST) or is_wrapped(classifier):
            raise InputError(
                f"A DepthClassifier cannot be made from this {type(classifier).__name__}. "
                "Give a model from load_backbone that has a new head and no gates."
            )
        num_classes = classifier.num_classes
        _check_sizes(DepthReader(classifier), depths, width, num_classes)
        block_count = max(1, *depths)
        if isinstance(classifier, PaSST):
            classifier.keep_trunk(block_count)
            trunk: EncoderClassifier | PaSST = classifier
        else:
            trunk = _transformers_trunk(classifier, block_count)
        model = cls(trunk, depths, width, num_classes)
        return model.to(next(trunk.parameters()).device).train(classifier.training)

    @property
    def wants_features(self) -> bool:
        """Whether it takes spectrograms, as opposed to waveforms."""
        return self.trunk.wants_features

    @property
    def max_padded_frames(self) -> int:
        """The length to which clips may be padded, or 0 if the encoder cannot mask padding."""
        return self.trunk.max_padded_frames

    def forward(self, features: Tensor, *, real_frames: Tensor | None = None) -> Tensor:
        with Recording(self.reader, self.depths) as recording:
            self.trunk(features, real_frames=real_frames)  # its blocks report to the recording
        pooled = recording.stacked().flatten(1)
        # The biases cancel the features' large means, and half precision would lose the small rest.
        with exactly(pooled):
            embedding = self.reduce(pooled.to(self.reduce.weight.dtype))
            return self.head(embedding)


def _check_sizes(reader: DepthReader, depths: Sequence[int], width: int, num_classes: int) -> None:
    reader.check(depths)
    if not depths or list(depths) != sorted(set(depths)):
        raise InputError(f"depths is {list(depths)}. Give at least one, each once and in ascending order.")
    if width < 1 or num_classes < 1:
        raise InputError(f"width is {width} and num_classes is {num_classes}. Both must be at least 1.")


def _transformers_trunk(classifier: EncoderClassifier, block_count: int) -> EncoderClassifier:
    """Cut the encoder behind `block_count` blocks, and change its configuration to match."""
    encoder = classifier.encoder
    if classifier.model_type != CLAP:  # CLAP's blocks come in stages that its output depends on
        first_block_path = discover_blocks(encoder)[0]
        blocks = encoder.get_submodule(first_block_path.rpartition(".")[0])
        del blocks[block_count:]
        encoder.config.num_hidden_layers = block_count
    if getattr(encoder.config, "add_adapter", False):  # it lies above all blocks
        encoder.adapter = None
        encoder.config.add_adapter = False
    return EncoderClassifier(encoder, num_classes=0)
