"""Leaving out slow work that has tests of its own."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

from congater_audio.evaluation.report import Report
from congater_audio.measures import intervals


def few_resamples():
    return mock.patch.object(intervals, "_RESAMPLES", 3)


@contextmanager
def rough_reports():
    """Also without figures."""
    with few_resamples(), mock.patch.object(Report, "_images", lambda *_: defaultdict(bytes)):
        yield
