import pytest


@pytest.fixture(autouse=True)
def _always(preflight_in_process):
    pass
