"""`brood-appliance recovery-key`, `unlock` and `mirror add`."""

import sys
from dataclasses import replace

from .. import disks, places
from ..disks import NEW, STORE, UNUSED, Disk, Partition
from ..settings import text
from ..settings.merged import Settings
from ..system import Refusal, exclusively, run
from . import choice, encryption, mirror, opening, state


def start_brood() -> None:
    """The boot may have given up on the data, and so on the daemon."""
    run("systemctl", "start", "brood-data.service", "brood.service")


def print_recovery_key(replaces: bool) -> None:
    with exclusively("data"):
        current = state.load()
        if current.problem:
            raise Refusal(current.problem, current.fix)
        if not current.encrypted_device:
            raise Refusal("this host's data is not encrypted")
        if current.has_recovery_key and not replaces:
            fix = "--replace makes a new one, and the old one then stops working"
            raise Refusal("the recovery key has been fetched, and the host has no copy", fix)
        print(encryption.make_recovery_key(current.encrypted_device), flush=True)
        state.save(replace(current, has_recovery_key=True))


def unlock(settings: Settings) -> None:
    if places.DATA.is_mount():
        raise Refusal("the data is not locked")
    try:
        key = text.decode(sys.stdin.buffer.read(1024)).strip().lower()
    except ValueError as error:
        raise Refusal(f"the recovery key: {error}") from None
    if not (key and key.isascii()):
        raise Refusal("the recovery key must come on standard input")
    before = state.load()
    try:
        opening.bring_up(settings, key)
    except Refusal:
        # The console goes on saying what is wrong with the host, and not with this try.
        state.save(before)
        raise
    start_brood()


def add_to_mirror(name: str, erases: bool) -> None:
    with exclusively("data"):
        health = mirror.health()
        if health is None:
            raise Refusal("this host's data is not mirrored")
        if not health.missing or health.is_rebuilding:
            raise Refusal("the mirror lacks no disk, or is copying to one already")
        present = disks.scan()
        disk = disks.named(name, present)
        if any(it.path in health.whole for it in disk.partitions):
            raise Refusal(f"{disk.path} is in the mirror already")
        partition = partition_for_mirror(disk, present, disks.probe(health.whole[0])["UUID"], erases)
        mirror.add(partition)
        disks.relabel(partition, STORE)
    print(
        f"The mirror is copying to {partition.path}. `brood doctor` says when it is whole.", file=sys.stderr
    )


def partition_for_mirror(disk: Disk, present: list[Disk], mirror_uuid: str, erases: bool) -> Partition:
    for partition in disk.partitions:
        if partition.content_uuid != mirror_uuid:
            continue
        if mirror.has_run_alone(partition):
            if not erases:
                found = f"{partition.path} has run without the other disk, and may have data that the mirror lacks"
                raise Refusal(found, "to lose that, add --erase")
            # Otherwise only what has changed here would be copied.
            run("wipefs", "--all", partition.path)
        return partition
    if disk == choice.system_disk(present):
        # The last is a half that has lost its header.
        spare = disk.labelled(NEW, UNUSED, STORE) if erases else disk.labelled(NEW, UNUSED)
        if not spare:
            raise Refusal(
                "the system's disk has no spare data partition", "if it has a damaged one, add --erase"
            )
        return spare[0]
    if not (erases or disk.is_blank()):
        raise Refusal(f"{disk.describe()} is not blank", "to lose what it holds, add --erase")
    return disks.make_data_partition(disk)
