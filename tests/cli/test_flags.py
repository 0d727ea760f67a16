"""The command line names flags where Python's messages name arguments."""

import pytest

from congater_audio.cli.flags import with_flags


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Name it with path_column=, or give label=None.", "Name it with --path-column, or give --no-labels."),
        ("Give regression=True or multi_label=False.", "Give --regression or --single-label."),
        ("Cut it with bins={'age': 5}.", "Cut it with --bins age=5."),
        ("Give kinds={'year': 'numbers'} (check domains=)", "Give --kind year=numbers (check --domain)"),
        ("No row has split='fold 1' or subgroup=.", "No row has split='fold 1' or subgroup=."),
    ],
)
def test_arguments_become_flags_and_quoted_data_stays(message, shown):
    assert with_flags(message) == shown
