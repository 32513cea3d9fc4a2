"""These tests run beside the lab, in a network namespace from which nothing else can be reached."""

import os
from pathlib import Path

import domain
import pytest

pytest.register_assert_rewrite("lab")

from lab import DOMAIN, KEY, URL, api, sh  # noqa: E402

START_THE_WORLD = "systemd-run -q -E PYTHONPATH=/src/tests/scenarios python3 -B /src/tests/clients/inside.py"


@pytest.fixture(scope="session", autouse=True)
def _lab():
    # A run that a test starts finds the world up, and one under `./dev beside` finds the domain.
    sh(f"[ -e /run/world-is-up ] || {START_THE_WORLD}")
    if "NODE_EXTRA_CA_CERTS" not in os.environ:
        os.environ.update(domain.set_up(Path.cwd()))
    sh("until [ -e /run/world-is-up ]; do sleep 0.2; done")


@pytest.fixture(autouse=True)
def _leave_nothing_behind():
    yield
    for kind, field, kept in [
        ("sandboxes", "id", []),
        ("volumes", "name", []),
        ("templates", "name", ["base", "code-interpreter-v1"]),
    ]:
        for each in api("GET", f"/v1/{kind}")[1]:
            if "outlives" in each.get("metadata", {}):
                continue
            assert each[field] in kept or api("DELETE", f"/v1/{kind}/{each[field]}")[0] == 204


WAYS = {
    "address": {"E2B_API_URL": URL, "E2B_SANDBOX_URL": URL, "E2B_VOLUME_API_URL": URL},
    "domain": {"E2B_DOMAIN": DOMAIN},
}


@pytest.fixture(autouse=True)
def way(request, monkeypatch):
    """Points the SDKs at the lab: by its domain, unless the test has the parameter `way`."""
    way = getattr(request, "param", "domain")
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    for name, value in {**WAYS[way], "E2B_API_KEY": KEY}.items():
        monkeypatch.setenv(name, value)
    return way


def pytest_configure(config):
    config.addinivalue_line("markers", "both_ways: runs by the lab's address and by its domain")
    config.addinivalue_line("markers", "old_too: also runs with the older Python SDK")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_ways"):
        metafunc.parametrize("way", WAYS, indirect=True)
