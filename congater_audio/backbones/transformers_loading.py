"""Loading a transformers audio model as a backbone, and finding the front end of one that is already loaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..alphabet import Alphabet
from ..errors import InputError, explained, needs_extra
from ..files import expanded
from .backbone import Backbone
from .encoder_classifier import EncoderClassifier
from .families import FAMILIES, Family, family_of, ready_to_compile
from .frontend import Frontend
from .head_matching import head_labels
from .transformers_frontends import frontend_for

with needs_extra("train"):
    import transformers

# Signs that give away a vocabulary of phonemes. Some written alphabets borrow up to two of IPA's.
_IPA_SIGNS = set("ʃɹɾʁɐʌɜɒʔɲ")
_MOST_BORROWED_IPA_SIGNS = 2
# A large vocabulary of word pieces may hold all of these pairs by chance. ARPAbet has 39 phonemes.
_ARPABET_SIGNS = {"aa", "dh", "hh", "iy", "jh", "uw"}
_MOST_ARPABET_SYMBOLS = 100


@dataclass(frozen=True)
class _Checkpoint:
    """A model's folder or hub repository. All files come from one `commit`, even if its branch moves meanwhile."""

    source: str
    commit: str | None
    config: Any
    family: Family
    extractor: Any

    @property
    def name(self) -> str:
        """The hub id, or the folder's name alone, since a run may be shared and a path tells of its machine."""
        if self.commit is not None:
            return self.source
        return Path(self.source).resolve().name

    def was_saved_as(self, class_name: str | None) -> bool:
        return class_name in (self.config.architectures or ())


def load_classifier(
    name: str, revision: str | None, labels: list[str], *, multi_label: bool, regression: bool, new_head: bool
) -> Backbone:
    """Load a fine-tuned classifier whole if its head does the task, and otherwise its encoder with a new head."""
    with _quiet_transformers():
        checkpoint = _open_checkpoint(name, revision)
        family = checkpoint.family
        kept_labels = []
        if labels and not new_head and checkpoint.was_saved_as(family.classifier):
            kept_labels = head_labels(checkpoint.config, labels, multi_label=multi_label, regression=regression)
        if kept_labels:
            model = ready_to_compile(_load_weights(checkpoint, family.classifier_class))
        else:
            encoder = _load_weights(checkpoint, family.encoder_class, family.checkpoint_prefix)
            model = EncoderClassifier(encoder, len(labels))
    return Backbone(
        frontend_for(checkpoint.config, checkpoint.extractor, pad_whisper=bool(kept_labels)),
        model.eval(),
        kept_labels or labels,
        head_is_trained=bool(kept_labels),
        pretrained=True,
        name=checkpoint.name,
        revision=checkpoint.commit,
    )


def load_recogniser(name: str, revision: str | None) -> Backbone:
    """Load a CTC speech recogniser with its own head and its alphabet."""
    with _quiet_transformers():
        checkpoint = _open_checkpoint(name, revision)
        alphabet = _load_alphabet(checkpoint)
        model = _load_weights(checkpoint, checkpoint.family.ctc_class)
    return Backbone(
        frontend_for(checkpoint.config, checkpoint.extractor, pad_whisper=False),
        model.eval(),
        labels=[],
        head_is_trained=True,
        pretrained=True,
        name=checkpoint.name,
        revision=checkpoint.commit,
        alphabet=alphabet,
    )


def transformers_frontend_of(model: nn.Module, feature_extractor: Any) -> Frontend:
    """Do the work of `frontend_of` for a transformers model or a transformers feature extractor."""
    modules = list(model.modules())
    config = next((module.config for module in modules if isinstance(module, transformers.PreTrainedModel)), None)
    if feature_extractor is None:
        source = getattr(config, "name_or_path", "")
        if not source:
            raise InputError(
                f"This {type(model).__name__} was not loaded from a folder or a hub id, so it is unknown how audio "
                "becomes its input. Pass feature_extractor=."
            )
        extractor = _load_extractor(config, source, "Pass feature_extractor=.")
    elif isinstance(feature_extractor, str | os.PathLike):
        source = _with_home(os.fspath(feature_extractor))
        extractor = _load_extractor(config, source, "Check the path or the id in feature_extractor=.")
    else:
        extractor = getattr(feature_extractor, "feature_extractor", feature_extractor)  # a processor holds one
    # This package's own classifiers run Whisper's encoder on a clip of any length.
    takes_any_length = any(hasattr(module, "max_padded_frames") for module in modules)
    return frontend_for(config, extractor, pad_whisper=not takes_any_length)


def _with_home(name: str) -> str:
    """Expand `~` and nothing else. On Windows a `Path` would turn the slash of a hub id around."""
    return str(expanded(name)) if name.startswith("~") else name


def _open_checkpoint(name: str, revision: str | None) -> _Checkpoint:
    source = _with_home(name)
    commit = None
    advice = "Name passt, passt-mini, or the hub id or folder of a transformers audio model."
    with explained(f"{source!r} is not a backbone that could be loaded", advice):
        if not Path(source).exists():
            config_file = transformers.utils.cached_file(source, "config.json", revision=revision)
            commit = Path(str(config_file)).parent.name  # the cache names a file's folder after its commit
        config = transformers.AutoConfig.from_pretrained(source, revision=commit, trust_remote_code=False)
    if config.model_type == "clap":
        config = config.audio_config
    family = family_of(config.model_type)
    advice = "Save the model's feature extractor into the same folder with its save_pretrained."
    extractor = _load_extractor(config, source, advice, commit)
    _switch_off_pretraining_noise(config)
    return _Checkpoint(source, commit, config, family, extractor)


def _load_extractor(config: Any, source: str, advice: str, commit: str | None = None) -> Any:
    family = FAMILIES.get(getattr(config, "model_type", ""))
    with explained(f"{source} has no readable preprocessor_config.json, so its preprocessing is unknown", advice):
        if family is None:
            return transformers.AutoFeatureExtractor.from_pretrained(source, revision=commit, trust_remote_code=False)
        return family.extractor_class.from_pretrained(source, revision=commit)


def _switch_off_pretraining_noise(config: Any) -> None:
    """Masks and LayerDrop act only in training. There, time masks fail on short clips and LayerDrop starves gates."""
    for setting in ("mask_time_prob", "mask_feature_prob", "layerdrop", "encoder_layerdrop"):
        if hasattr(config, setting):
            setattr(config, setting, 0.0)


def _load_alphabet(checkpoint: _Checkpoint) -> Alphabet:
    source = checkpoint.source
    ctc_class = checkpoint.family.ctc_class
    if ctc_class is None or not checkpoint.was_saved_as(ctc_class.__name__):
        raise InputError(
            f"{source} has no CTC head, so its transcripts cannot be scored. Choose a model such as "
            "facebook/wav2vec2-base-960h, or gate this one without transcripts and labels."
        )
    advice = "Save the model's tokenizer into the same folder with its save_pretrained."
    with explained(f"{source} has no readable vocab.json, so its symbols are unknown", advice):
        tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(source, revision=checkpoint.commit or "main")
    tokens = tokenizer.convert_ids_to_tokens(list(range(checkpoint.config.vocab_size)))
    if "phonemizer_lang" in tokenizer.init_kwargs or _are_phonemes(tokens):
        raise InputError(
            f"{source} writes phonemes, which cannot be scored against written transcripts. Choose a model that "
            "writes letters, or gate this one without transcripts and labels."
        )
    special_texts = dict.fromkeys(tokenizer.all_special_tokens, "")
    special_texts[tokenizer.word_delimiter_token] = " "
    symbols = tuple(special_texts.get(token, token) for token in tokens)
    return Alphabet(symbols, blank=tokenizer.pad_token_id)


def _are_phonemes(tokens: list[str]) -> bool:
    symbols = {token.lower().rstrip("012") for token in tokens}  # ARPAbet marks stress with a digit
    is_ipa = len(symbols & _IPA_SIGNS) > _MOST_BORROWED_IPA_SIGNS
    is_arpabet = symbols >= _ARPABET_SIGNS and len(symbols) < _MOST_ARPABET_SYMBOLS
    return is_ipa or is_arpabet


def _load_weights(checkpoint: _Checkpoint, model_class: Any, prefix: str | None = None) -> Any:
    """Load `model_class` in float32. `prefix` is a pattern to strip from the checkpoint's tensor names."""
    advice = "Download or save the model again."
    with explained(f"The weights of {checkpoint.source} could not be loaded", advice):
        model, report = model_class.from_pretrained(
            checkpoint.source,
            revision=checkpoint.commit,
            config=checkpoint.config,
            dtype="float32",
            key_mapping={prefix: ""} if prefix else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they reach the report, and the message below
        )
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    absent = sorted({*report["missing_keys"], *misshapen})
    if absent:
        raise InputError(
            f"{checkpoint.source} lacks {len(absent)} of the tensors that its config.json calls for "
            f"({', '.join(absent[:3])}). {advice}"
        )
    return model


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide transformers' report on the decoder and the head, which are left out on purpose."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
