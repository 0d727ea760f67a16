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
    """Class names in transformers. They are looked up on use, since importing all of them takes seconds."""

    encoder: str
    classifier: str | None
    extractor: str = "Wav2Vec2FeatureExtractor"
    # What precedes the encoder's tensor names in a whole model's checkpoint, where transformers cannot tell.
    checkpoint_prefix: str | None = None

    @property
    def encoder_class(self) -> Any:
        return attrgetter(self.encoder)(transformers)

    @property
    def classifier_class(self) -> Any:
        return getattr(transformers, self.classifier) if self.classifier else None

    @property
    def ctc_class(self) -> Any:
        """Only the kin of wav2vec 2.0 have one."""
        return getattr(transformers, self.encoder.removesuffix("Model") + "ForCTC", None)

    @property
    def extractor_class(self) -> Any:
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
        r"^(?:model\.)?encoder\.",
    ),
    "clap_audio_model": Family("ClapAudioModel", None, "ClapFeatureExtractor", r"^audio_model\."),
}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise InputError(
            f"Models of type {model_type!r} cannot serve as a backbone. The types that can are: {', '.join(FAMILIES)}. "
            "Any other transformer can still be gated with wrap_transformer and trained with fit."
        )
    return FAMILIES[model_type]


def ready_to_compile(classifier: Any) -> Any:
    """wav2vec 2.0's kind of classifier hooks its layers on the first call, under a lock that cannot be compiled."""
    if type(classifier).__name__.endswith("ForSequenceClassification"):
        with suppress(ImportError):  # an internal of transformers; without it, one eager call does the same
            from transformers.utils.output_capturing import maybe_install_capturing_hooks

            maybe_install_capturing_hooks(classifier.base_model)
    return classifier
