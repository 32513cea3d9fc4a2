"""A spell with no room on the host's disk, in which writes must wait and new work must be refused."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from changes import Remove, plan_fork, plan_pause, plan_resume, plan_save
from checks import TEMPLATE, check_content, check_host
from client import Call, execute
from host import STATE, get, until
from model import KEYS, Model, NoSubject
from operations import append_and_sync, discard_volume, make_volume, start_writer, write_to

FILLER = STATE / "filler"
# Enough that the file system cannot have set the room aside beforehand.
LINES = 12_000
# For the guests' writes to reach the host's disk, under emulation too.
SECONDS = 3


def has_room() -> bool:
    capacity = get("/v1/host")["capacity"]
    return bool(capacity["disk_free_mib"] > 2 * capacity["disk_reserve_mib"])


@contextlib.contextmanager
def no_room() -> Iterator[None]:
    try:
        with open(FILLER, "wb") as file:
            for size in (1 << 30, 1 << 24, 1 << 18, 1 << 12):
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), FILLER.stat().st_size, size)
        assert shutil.disk_usage(STATE).free < 8 << 20
        yield
    finally:
        FILLER.unlink()
    # XFS frees a deleted file's blocks in the background.
    until(has_room)


def calls_that_need_room(model: Model) -> list[Call]:
    key = model.pick(KEYS)
    calls = [
        Call(key, "POST", "sandboxes", {"template": TEMPLATE}),
        Call(key, "POST", "volumes", {"name": "refused", "size_mib": 16}),
    ]
    for plan in (plan_pause, plan_resume, plan_fork, plan_save):
        with contextlib.suppress(NoSubject):
            calls.append(plan(model).call())
    return calls


def fill_disk(model: Model) -> None:
    refused = calls_that_need_room(model)
    bystanders = model.running()[:2]
    mark = model.new_mark()
    # A volume of its own, so that every spell has a writer whatever the population.
    volume = make_volume(model, model.pick(KEYS), "squeezed")
    writer = start_writer(model, volume)

    def write_to_disks() -> None:
        for sandbox in bystanders:
            write_to(model, sandbox, mark)
            execute(model, sandbox.owner, sandbox.id, "sync")

    with ThreadPoolExecutor(2) as threads, no_room():
        for call in refused:
            call.expect_refusal(model, "at_capacity")
        writes = [threads.submit(append_and_sync, model, writer, mark, LINES), threads.submit(write_to_disks)]
        time.sleep(SECONDS)
    for each in writes:
        each.result()

    for sandbox in bystanders:
        check_content(model, sandbox, past_cache=True)
    Remove(writer).carry_out(model)
    discard_volume(model, volume)
    check_host(model)
