"""The families of transformers audio models that can serve as a backbone, and the classes of each."""

from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ..errors import InputError, needs_extra

with needs_extra("train"):
    import transformers


@dataclass(frozen=True)
class Family:
    """The names of one family's classes in transformers. They are looked up on use, since importing all takes seconds.

    Attributes:
        encoder: The bare encoder.
        classifier: The encoder with transformers' own head, or None if the family has no such class.
        extractor: The feature extractor.
        checkpoint_prefix: A pattern for what precedes the encoder's tensor names in the checkpoint of a whole model.
            It is needed only where transformers cannot tell.
    """

    encoder: str
    classifier: str | None
    extractor: str = "Wav2Vec2FeatureExtractor"
    checkpoint_prefix: str | None = None

    @property
    def encoder_class(self) -> Any:
        """The class of the bare encoder."""
        return attrgetter(self.encoder)(transformers)

    @property
    def classifier_class(self) -> Any:
        """The class of the classifier, or None."""
        if self.classifier is None:
            return None
        return getattr(transformers, self.classifier)

    @property
    def ctc_class(self) -> Any:
        """The class of the speech recogniser, or None. Only the relatives of wav2vec 2.0 have one."""
        return getattr(transformers, self.encoder.removesuffix("Model") + "ForCTC", None)

    @property
    def extractor_class(self) -> Any:
        """The class of the feature extractor."""
        return getattr(transformers, self.extractor)


FAMILIES = {
    "audio-spectrogram-transformer": Family("ASTModel", "ASTForAudioClassification", "ASTFeatureExtractor"),
    "wav2vec2": Family("Wav2Vec2Model", "Wav2Vec2ForSequenceClassification"),
    "hubert": Family("HubertModel", "HubertForSequenceClassification"),
    "wavlm": Family("WavLMModel", "WavLMForSequenceClassification"),
    "data2vec-audio": Family("Data2VecAudioModel", "Data2VecAudioForSequenceClassification"),
    "wav2vec2-conformer": Family("Wav2Vec2ConformerModel", "Wav2Vec2ConformerForSequenceClassification"),
    "wav2vec2-bert": Family(
        "Wav2Vec2BertModel", "Wav2Vec2BertForSequenceClassification", "SeamlessM4TFeatureExtractor"
    ),
    "whisper": Family(
        "models.whisper.modeling_whisper.WhisperEncoder",
        "WhisperForAudioClassification",
        "WhisperFeatureExtractor",
        checkpoint_prefix=r"^(?:model\.)?encoder\.",
    ),
    "clap_audio_model": Family("ClapAudioModel", None, "ClapFeatureExtractor", checkpoint_prefix=r"^audio_model\."),
}


def family_of(model_type: str) -> Family:
    """Return the family for the `model_type` of a transformers configuration, or refuse one that has none."""
    if model_type not in FAMILIES:
        raise InputError(
            f"Models of type {model_type!r} cannot serve as a backbone. The types that can are: {', '.join(FAMILIES)}. "
            "Any other transformer can still be gated with wrap_transformer and trained with fit."
        )
    return FAMILIES[model_type]


def ready_to_compile(classifier: Any) -> Any:
    """Install the hooks that a classifier like wav2vec 2.0's would install on its first call, and return it.

    transformers installs them under a lock, which `torch.compile` cannot trace.
    """
    if type(classifier).__name__.endswith("ForSequenceClassification"):
        with suppress(ImportError):  # an internal of transformers; without it, one eager call does the same
            from transformers.utils.output_capturing import maybe_install_capturing_hooks

            maybe_install_capturing_hooks(classifier.base_model)
    return classifier
