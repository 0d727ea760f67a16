import pytest

from tests.haste import few_resamples


@pytest.fixture(autouse=True)
def quick_intervals():
    with few_resamples():
        yield
