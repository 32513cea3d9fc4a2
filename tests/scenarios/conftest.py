"""Scenarios run as root inside the host under test, which has the template `base` with 4 hot members."""

import operator
import shutil
from pathlib import Path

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

# A build of `tiny` boots a guest, which is slow under emulation. So a test hands the template on to the next one
# of its file, if that wants it and it is still as it was built.
HANDS_ON = pytest.StashKey[bool]()
TINY_AS_BUILT = pytest.StashKey[tuple]()


def pytest_configure(config):
    meaning = (
        "it depends on the host's units, libraries, firewall or `base`, so it also runs on emulated NixOS"
    )
    config.addinivalue_line("markers", f"differs_on_nixos: {meaning}")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (item.path, "tiny" in item.fixturenames))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    item.stash[HANDS_ON] = bool(nextitem) and nextitem.path == item.path and "tiny" in nextitem.fixturenames


def condition_of(template):
    """What a test could change: its description, its pool and its files."""
    files = [
        *STATE.glob(f"images/{template['image_id'][7:]}.*"),
        *STATE.glob(f"snapshots/{template['id']}/*"),
    ]
    pools = [each for each in get("/v1/pools") if each["template"] == template["name"]]
    # Not the time of its last change, which a new hard link moves too.
    facts = operator.attrgetter("st_ino", "st_mode", "st_size", "st_mtime_ns")
    return template, pools, {file: facts(file.stat()) for file in files}


@pytest.fixture(autouse=True)
def _leave_nothing_behind(request):
    yield
    for sandbox in get("/v1/sandboxes"):
        assert api("DELETE", f"/v1/sandboxes/{sandbox['id']}")[0] == 204
    for kind in ("volumes", "keys"):
        for each in get(f"/v1/{kind}"):
            assert api("DELETE", f"/v1/{kind}/{each['name']}")[0] == 204
    until(lambda: not any(template["declared"] for template in get("/v1/templates")))
    stash = request.node.stash
    for template in get("/v1/templates"):
        is_handed_on = stash[HANDS_ON] and stash.get(TINY_AS_BUILT, None) == condition_of(template)
        if template["name"] != "base" and not is_handed_on:
            assert api("DELETE", f"/v1/templates/{template['name']}")[0] == 204
    if any((STATE / "steps").iterdir()):
        until(lambda: api("POST", "/v1/gc", {})[0] == 200 and not any((STATE / "steps").iterdir()))
    assert api("PUT", "/v1/pools/base", {"hot": 4, "parked": 0, "max_hot": 0, "max_parked": 0})[0] == 200
    eventually(check_nothing_is_left_over, patience=180)


@pytest.fixture
def readable_folder():
    """For files that the daemon must read, since it cannot see into pytest's folders."""
    folder = Path("/run/brood-test")
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def sandbox():
    return brood("create", "base")


@pytest.fixture
def tiny(request):
    """The template `tiny`, of BusyBox, with no pool."""
    template = build("tiny", f"oci:{IMAGES}/tiny")["template"]
    request.node.stash[TINY_AS_BUILT] = condition_of(template)
    return template
