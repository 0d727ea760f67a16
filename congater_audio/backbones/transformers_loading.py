"""Load a transformers audio model as a backbone: a fine-tuned classifier whole, anything else as an encoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..alphabet import Alphabet
from ..errors import InputError, explained, needs_extra
from ..files import expanded
from .backbone import Backbone
from .encoder_classifier import EncoderClassifier
from .families import Family, family_of, ready_to_compile
from .transformers_frontends import frontend_for

with needs_extra("train"):
    import transformers

_SAVE_TOO = "Save the model's {} into the same folder with its save_pretrained."
_IPA_SIGNS, _ARPABET_SIGNS = set("ʃɹɾʁɐʌɜɒʔɲ"), {"aa", "dh", "hh", "iy", "jh", "uw"}


def load_transformers_backbone(name: str, labels: list[str], task: str, *, revision: str | None, ctc: bool) -> Backbone:
    source = str(expanded(name)) if name.startswith("~") else name
    with _quiet_transformers():
        config, commit = _load_config(source, revision)
        family = family_of(config.model_type)
        problem = f"{source} has no readable preprocessor_config.json, so its preprocessing is unknown"
        with explained(problem, _SAVE_TOO.format("feature extractor")):
            extractor = family.extractor_class.from_pretrained(source, revision=commit)
        own_labels = _labels_of_usable_head(config, family, labels, task)
        frontend = frontend_for(config, extractor, pad_whisper=bool(own_labels))
        _switch_off_pretraining_noise(config)
        alphabet = _load_alphabet(source, commit, config, family) if ctc else None
        load = partial(_load_weights, source, commit, config)
        if ctc or own_labels:
            model = ready_to_compile(load(family.ctc_class if ctc else family.classifier_class))
        else:
            model = EncoderClassifier(load(family.encoder_class, family.checkpoint_prefix), len(labels))
    shown = source if commit else Path(source).resolve().name  # a run may be shared, and a path tells of its machine
    return Backbone(
        frontend, model.eval(), own_labels or labels, ctc or bool(own_labels), True, shown, commit, alphabet
    )


def _load_config(source: str, revision: str | None) -> tuple[Any, str | None]:
    """With the commit, if it is on the hub. All files come from that one, even if its branch moves meanwhile."""
    commit, advice = None, "Name passt, passt-mini, or the hub id or folder of a transformers audio model."
    with explained(f"{source!r} is not a backbone that could be loaded", advice):
        if not Path(source).exists():  # the cache keeps a file in a folder named after its commit
            commit = Path(str(transformers.utils.cached_file(source, "config.json", revision=revision))).parent.name
        config = transformers.AutoConfig.from_pretrained(source, revision=commit, trust_remote_code=False)
    return config.audio_config if config.model_type == "clap" else config, commit


def _load_alphabet(source: str, commit: str | None, config: Any, family: Family) -> Alphabet:
    if family.ctc_class is None or family.ctc_class.__name__ not in (config.architectures or ()):
        raise InputError(
            f"{source} has no CTC head, so its transcripts cannot be scored. Choose a model such as "
            "facebook/wav2vec2-base-960h, or gate this one with --no-labels instead of --text."
        )
    with explained(f"{source} has no readable vocab.json, so its symbols are unknown", _SAVE_TOO.format("tokenizer")):
        tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(source, revision=commit or "main")
    spelling = dict.fromkeys(tokenizer.all_special_tokens, "") | {tokenizer.word_delimiter_token: " "}
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    if "phonemizer_lang" in tokenizer.init_kwargs or _are_phonemes(tokens):
        raise InputError(
            f"{source} writes phonemes, which cannot be scored against written transcripts. Choose a model that "
            "writes letters, or gate this one with --no-labels instead of --text."
        )
    return Alphabet(tuple(spelling.get(token, token) for token in tokens), tokenizer.pad_token_id)


def _are_phonemes(tokens: list[str]) -> bool:
    """IPA or ARPAbet. Some alphabets borrow one or two of these signs, and word pieces may spell any pair."""
    spelt = {token.lower().rstrip("012") for token in tokens}
    return len(spelt & _IPA_SIGNS) > 2 or (spelt >= _ARPABET_SIGNS and len(spelt) < 100)


def _labels_of_usable_head(config: Any, family: Family, wanted: list[str], task: str) -> list[str]:
    """The checkpoint's labels, in its head's order, if that head does the wanted task; otherwise nothing."""
    if not wanted or family.classifier not in (config.architectures or ()):
        return []
    own = [str(label) for _, label in sorted(config.id2label.items())]
    if task == "regression":  # a class of the same name is another thing
        return own if (config.problem_type, own) == (task, wanted) else []
    return own if config.problem_type in (None, task) and set(wanted) <= set(own) else []


def _switch_off_pretraining_noise(config: Any) -> None:
    """Neither acts in eval mode. In training, time masks fail on short clips and LayerDrop starves gates."""
    for setting in ("mask_time_prob", "mask_feature_prob", "layerdrop", "encoder_layerdrop"):
        if hasattr(config, setting):
            setattr(config, setting, 0.0)


def _load_weights(source: str, commit: str | None, config: Any, model_class: Any, prefix: str | None = None) -> Any:
    with explained(f"The weights of {source} could not be loaded", "Download or save the model again."):
        model, report = model_class.from_pretrained(
            source,
            revision=commit,
            config=config,
            dtype="float32",
            key_mapping={prefix: ""} if prefix else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they reach the report, and the message below
        )
    absent = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if absent:
        raise InputError(
            f"{source} lacks {len(absent)} of the tensors that its config.json calls for ({', '.join(absent[:3])}). "
            "Download or save the model again."
        )
    return model


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide the report on the decoder and head that are left out on purpose."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
