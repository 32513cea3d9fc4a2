"""Takes the place of the scenarios' conftest.py where `base` is declared. That one would change its pool."""

import pytest
from host import brood


def pytest_configure(config):
    config.addinivalue_line("markers", "differs_on_nixos: see conftest.py")


@pytest.fixture
def sandbox():
    sandbox = brood("create", "base")
    yield sandbox
    brood("rm", sandbox)
