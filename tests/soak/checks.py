"""Reads things back, and compares them with the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from client import Call, execute, read_file
from host import check_nothing_is_left_over, eventually, get
from model import KEYS, Model, Sandbox, Template, Volume, text_of

TEMPLATE = "tiny"
DISK_FILE = "/file"
MEMORY_FILE = "/dev/shm/file"
VOLUME_FOLDER = "/volume"
VOLUME_FILE = f"{VOLUME_FOLDER}/log"


def mark_in(text: str | None, where: str) -> int | None:
    """Which write a file holds. It must hold the whole of it."""
    if text is None:
        return None
    words = text.split(maxsplit=2)
    assert len(words) == 3 and words[1].isdigit(), f"{where} holds no write: {text[:80]!r}"
    mark = int(words[1])
    assert text == text_of(mark), f"{where} holds a damaged copy of write {mark}"
    return mark


def check_content(model: Model, sandbox: Sandbox, *, past_cache: bool, booted: bool = False) -> None:
    """Finds which of its possible contents a running sandbox has, and forgets the others."""
    if past_cache and all(each.disk for each in sandbox.contents):
        # A restored guest's page cache would hide a disk of zeros.
        direct = ("dd", f"if={DISK_FILE}", "iflag=direct", "bs=64k")
        disk_text: str | None = execute(model, sandbox.owner, sandbox.id, *direct)
    else:
        disk_text = read_file(model, sandbox.owner, sandbox.id, DISK_FILE)
    memory_text = read_file(model, sandbox.owner, sandbox.id, MEMORY_FILE)
    disk = mark_in(disk_text, f"the disk of {sandbox.id}")
    memory = mark_in(memory_text, f"the memory of {sandbox.id}")
    matches = [
        each for each in sandbox.contents if (each.disk, None if booted else each.memory) == (disk, memory)
    ]
    assert matches, f"write {disk} is on the disk and write {memory} in the memory of {sandbox}"
    sandbox.contents = matches


@contextlib.contextmanager
def visitor(model: Model, key: str, body: dict[str, Any]) -> Iterator[str]:
    """A sandbox that exists only to read something, and so has none of it in its page cache."""
    id = Call(key, "POST", "sandboxes", body).demand(model)["id"]
    yield id
    Call(key, "DELETE", f"sandboxes/{id}").demand(model)


def check_volume(model: Model, volume: Volume) -> None:
    mount = {"volume": volume.name, "path": VOLUME_FOLDER, "read_only": True}
    with visitor(model, volume.owner, {"template": TEMPLATE, "volumes": [mount]}) as reader:
        check_volume_from(model, volume, reader)


def check_volume_from(model: Model, volume: Volume, sandbox: str) -> None:
    found = read_file(model, volume.owner, sandbox, VOLUME_FILE) or ""
    expected = volume.text()
    assert found == expected, f"{sandbox} reads {len(found)} bytes, not the {len(expected)} of {volume}"


def check_template(model: Model, template: Template) -> None:
    with visitor(model, template.owner, {"template": template.name}) as id:
        check_content(model, Sandbox(id, template.owner, [template.content]), past_cache=True)


def check_listings(model: Model, key: str) -> None:
    """The key sees all that it owns, in the right state, and nothing of another key's."""
    owned = model.owned_by(key)
    listed = {each["id"]: each for each in Call(key, "GET", "sandboxes").demand(model)}
    states = {id: each["state"] for id, each in listed.items()}
    assert states == {each.id: "paused" if each.paused else "running" for each in owned}, (states, owned)
    if not model.runs_release:
        interrupted = {id for id, each in listed.items() if each.get("interrupted")}
        assert interrupted == {each.id for each in owned if each.interrupted}, (interrupted, owned)

    templates = {each["name"] for each in Call(key, "GET", "templates").demand(model)}
    saved = {each.name for each in model.templates.values() if each.owner == key}
    assert templates == saved | {"base", TEMPLATE}, f"{key} sees the templates {templates}, and saved {saved}"

    volumes = {each["name"] for each in Call(key, "GET", "volumes").demand(model)}
    made = {each.name for each in model.volumes.values() if each.owner == key}
    assert volumes == made, f"{key} sees the volumes {volumes}, and made {made}"


def check_host(model: Model) -> None:
    for key in KEYS:
        check_listings(model, key)
    for sandbox in model.running():
        check_content(model, sandbox, past_cache=False)
    if not model.runs_release:
        eventually(check_nothing_is_left_over)
        unclaimed = get("/v1/unclaimed")
        assert unclaimed == [], f"the database does not know {unclaimed}"
