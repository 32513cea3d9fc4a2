"""A plugin for pytest: which of E2B's own tests the stage `e2b` leaves out, and which it expects to fail."""

import pytest

# These contact the internet, which a lab does not have.
LEFT_OUT = {
    "test_internet_access.py::test_internet_access_default",
    "test_internet_access.py::test_internet_access_disabled",
    "test_internet_access.py::test_internet_access_enabled",
    "test_network.py::test_allow_specific_ip_with_deny_all",
    "test_network.py::test_allow_takes_precedence_over_deny",
    "test_network.py::test_deny_all_traffic",
    "test_network.py::test_deny_specific_ip",
    "test_network.py::test_firewall_transform_injects_headers",
    "test_network.py::test_update_network_applies_restrictions",
    "test_network.py::test_update_network_clears_existing_rules",
}

# The stage fails if one of these passes, so that the list stays true.
EXPECTED_FAILURES = {
    "test_create.py::test_mcp_gateway_start_failure_kills_created_sandbox": "brood refuses `mcp` at the create",
}


def name_of(test: pytest.Item) -> str:
    return f"{test.path.name}::{test.name}"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[test for test in items if name_of(test) in LEFT_OUT])
    items[:] = [test for test in items if name_of(test) not in LEFT_OUT]
    for test in items:
        if reason := EXPECTED_FAILURES.get(name_of(test)):
            test.add_marker(pytest.mark.xfail(reason=reason, strict=True))
