import pytest

from tests.gateway.fuzz.mutations import LONG_ROUND


@pytest.hookimpl
def pytest_itemcollected(item):
    if LONG_ROUND:
        item.add_marker(pytest.mark.timeout(0))  # each input has a limit of its own
