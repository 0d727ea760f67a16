"""Rewriting the arguments that Python's messages name as the flags that set them."""

import re

# These values have a flag of their own.
_FLAG_OF_VALUE = {
    "label=None": "--no-labels",
    "multi_label=False": "--single-label",
}
_RENAMED = {"domains": "domain", "augment_domains": "augment-domain", "kinds": "kind"}
_ARGUMENTS = (
    *_RENAMED,
    "augment",
    "backbone",
    "bins",
    "class_weights",
    "conditional",
    "group",
    "keep",
    "label",
    "layer",
    "multi_label",
    "new_head",
    "one_recorder",
    "overwrite",
    "path_column",
    "pattern",
    "regression",
    "seconds",
    "split",
    "split_column",
    "text",
    "train",
)
# An argument stands alone (`group=`), is switched on (`regression=True`), or has one entry (`bins={'age': 5}`).
# With any other value, as in `split='fold 1'`, it quotes the user's data and stays as it is.
_ARGUMENT = re.compile(
    rf"(?<![\w'-])(?P<name>{'|'.join(_ARGUMENTS)})="
    r"(?:None|False|True|\{'(?P<key>[^']*)': '?(?P<value>\w+)'?\}|(?=[\s.,;)]|$))"
)
# These two are shown with a column's name as their value.
_ARGUMENT_WITH_NAME = re.compile(r"\b(?P<name>augment_domain|split_column)=(?=['\"])")


def with_flags(message: str) -> str:
    """Return a message with `group=` as `--group`, `bins={'age': 5}` as `--bins age=5`, and so on."""
    message = _ARGUMENT_WITH_NAME.sub(lambda argument: _flag(argument["name"]) + " ", message)
    return _ARGUMENT.sub(_as_flag, message)


def _as_flag(argument: re.Match[str]) -> str:
    if argument[0].endswith(("=None", "=False")):
        return _FLAG_OF_VALUE.get(argument[0], argument[0])
    flag = _flag(argument["name"])
    if argument["key"] is None:
        return flag
    return f"{flag} {argument['key']}={argument['value']}"


def _flag(argument_name: str) -> str:
    return "--" + _RENAMED.get(argument_name, argument_name.replace("_", "-"))
