"""Scenarios run as root inside the host under test, which has the template `base`.

Each begins on a host with no sandbox and no pool member, and must leave nothing behind that the API does not list.
"""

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
    full_pool,
    get,
    until,
)
from release import RELEASE  # noqa: E402
from world import World  # noqa: E402

# A build of `tiny` boots a guest, which is slow under emulation. So the tests that use it run in a row, and each hands
# it on to the next if it is still as it was built.
HANDS_ON = pytest.StashKey[bool]()
TINY_AS_BUILT = pytest.StashKey[tuple]()


def pytest_configure(config):
    meaning = (
        "it depends on the host's units, libraries, firewall or `base`, so it also runs on emulated NixOS"
    )
    config.addinivalue_line("markers", f"differs_on_nixos: {meaning}")
    config.addinivalue_line("markers", "needs_release: it runs the released commit")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ("tiny" in item.fixturenames, item.path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_release") and not RELEASE.exists():
        pytest.skip("it needs the release: ./dev lab --release")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    item.stash[HANDS_ON] = bool(nextitem) and "tiny" in nextitem.fixturenames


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


def resize_base_pool(hot):
    assert api("PUT", "/v1/pools/base", {"hot": hot, "parked": 0, "max_hot": 0, "max_parked": 0})[0] == 200


def remove_all(kind, field):
    for each in get(f"/v1/{kind}"):
        assert api("DELETE", f"/v1/{kind}/{each[field]}")[0] == 204


def remove_templates(stash):
    until(lambda: not any(template["declared"] for template in get("/v1/templates")))
    for template in get("/v1/templates"):
        if template["name"] == "base":
            continue
        is_handed_on = stash[HANDS_ON] and stash.get(TINY_AS_BUILT, None) == condition_of(template)
        if not is_handed_on:
            assert api("DELETE", f"/v1/templates/{template['name']}")[0] == 204


def empty_the_step_cache():
    if any((STATE / "steps").iterdir()):
        until(lambda: api("POST", "/v1/gc", {})[0] == 200 and not any((STATE / "steps").iterdir()))


def renew_the_base_snapshot():
    """A change of the kernel or the agent costs `base` its snapshot. A pool has the daemon make another."""
    if not get("/v1/templates/base")["snapshot"]:
        resize_base_pool(hot=1)
        until(lambda: get("/v1/templates/base")["snapshot"])
        resize_base_pool(hot=0)


@pytest.fixture(scope="session", autouse=True)
def _begin_with_an_empty_pool():
    resize_base_pool(hot=0)
    full_pool()


@pytest.fixture(autouse=True)
def _leave_nothing_behind(request):
    yield
    resize_base_pool(hot=0)
    remove_all("sandboxes", "id")
    remove_all("volumes", "name")
    remove_all("keys", "name")
    remove_templates(request.node.stash)
    empty_the_step_cache()
    renew_the_base_snapshot()
    eventually(check_nothing_is_left_over, patience=180)


@pytest.fixture
def hot_pool():
    """Gives `base` a full pool of 4 hot members. Without it, a sandbox of `base` is restored from the snapshot."""
    resize_base_pool(hot=4)
    full_pool()


@pytest.fixture(scope="module")
def _running_world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("world")) as world:
        world.start()
        yield world


@pytest.fixture
def world(_running_world):
    """The outside world of world.py. One serves a whole file, but it remembers nothing of earlier tests."""
    _running_world.forget()
    return _running_world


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
    status, template = api("GET", "/v1/templates/tiny")
    if status == 404:
        template = build("tiny", f"oci:{IMAGES}/tiny")["template"]
    request.node.stash[TINY_AS_BUILT] = condition_of(template)
    return template
