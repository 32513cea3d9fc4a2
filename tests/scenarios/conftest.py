"""Scenarios run as root inside the host under test, which has the template `base` with 4 hot members."""

import pytest

pytest.register_assert_rewrite("host")

from host import (  # noqa: E402
    IMAGES,
    STATE,
    api,
    brood,
    build,
    check_nothing_is_left_over,
    eventually,
    get,
    until,
)


@pytest.fixture(autouse=True)
def _leave_nothing_behind():
    yield
    # What a key has in the history would pass to the next key of its name.
    owned = [each for each in get("/v1/sandboxes?all=true") if each["owner"] and each["ended_at"]]
    for sandbox in owned + get("/v1/sandboxes"):
        assert api("DELETE", f"/v1/sandboxes/{sandbox['id']}")[0] == 204
    for kind in ("volumes", "keys"):
        for each in get(f"/v1/{kind}"):
            assert api("DELETE", f"/v1/{kind}/{each['name']}")[0] == 204
    until(lambda: not any(template["declared"] for template in get("/v1/templates")))
    for template in get("/v1/templates"):
        if template["name"] != "base":
            assert api("DELETE", f"/v1/templates/{template['name']}")[0] == 204
    if any((STATE / "steps").iterdir()):
        until(lambda: api("POST", "/v1/gc", {})[0] == 200 and not any((STATE / "steps").iterdir()))
    assert api("PUT", "/v1/pools/base", {"hot": 4, "parked": 0, "max_hot": 0, "max_parked": 0})[0] == 200
    eventually(check_nothing_is_left_over, patience=180)


@pytest.fixture
def sandbox():
    return brood("create", "base")


@pytest.fixture
def tiny():
    """The template `tiny`, of BusyBox, with no pool."""
    return build("tiny", f"oci:{IMAGES}/tiny")["template"]
