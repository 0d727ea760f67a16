import pytest

from congater_audio.measures import intervals


@pytest.fixture(autouse=True, scope="module")
def rough_intervals():
    """Resampling is most of a toy's sweep, and tests/measures checks the intervals at their full size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "_RESAMPLES", 40)
        yield
