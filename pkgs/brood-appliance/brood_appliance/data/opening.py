"""Brings the data to the point where systemd mounts it, and makes it first if the host is new.

The layers, from the bottom: partitions, perhaps a mirror, perhaps LUKS, and XFS.
"""

import time
from pathlib import Path

from .. import disks, places
from ..disks import NEW, PLAIN, STORE, UNUSED, Partition
from ..settings.merged import Settings
from ..system import Refusal, exclusively, run, write_file
from . import choice, encryption, mirror, state
from .choice import Absent, Existing, Fresh
from .state import State

# Disks behind a controller appear some time after the system's own.
PATIENCE_SECONDS = 30
# What /etc/fstab mounts. data.rules gives this name to the top layer, whichever that is.
MOUNTED_NAME = Path(f"/dev/disk/by-partlabel/{PLAIN}")


def bring_up(settings: Settings, recovery_key: str | None = None) -> None:
    with exclusively("data"):
        if places.DATA.is_mount():
            return
        try:
            found = wait_for_disks(settings)
            partitions = create(found, settings) if isinstance(found, Fresh) else found.partitions
            state.save(open_layers(partitions, recovery_key))
        except Refusal as error:
            state.save(State(problem=error.found, fix=error.fix or "see `journalctl -u brood-data`"))
            raise


def wait_for_disks(settings: Settings) -> Existing | Fresh:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        is_late = time.monotonic() >= deadline
        try:
            found = choice.choose(disks.scan(), state.location(), settings)
            if is_late or isinstance(found, Fresh) or found.is_complete:
                return found
        except Absent:
            if is_late:
                raise
        time.sleep(2)


def create(fresh: Fresh, settings: Settings) -> list[Partition]:
    wanted = settings.get("encrypt")
    if wanted == "yes" and not encryption.has_tpm():
        raise Refusal(
            "encrypt is yes, and this machine has no TPM 2.0", "turn the TPM on in the firmware's setup"
        )
    encrypts = wanted != "no" and encryption.has_tpm()

    # An earlier try may have got half-way.
    encryption.close()
    mirror.stop()
    partitions = [fresh.own] if fresh.own else []
    partitions += [disks.make_data_partition(it) for it in fresh.others]
    run("wipefs", "--all", *(it.path for it in partitions))
    device = partitions[0].path
    if len(partitions) > 1:
        mirror.create(partitions)
        device = mirror.DEVICE
    if encrypts:
        encryption.create(device)
        device = encryption.DEVICE
    # With large sectors, a replacement disk can have either size.
    run("mkfs.xfs", "-q", "-f", "-m", "reflink=1", "-s", "size=4096", device)

    is_plain = fresh.own is not None and device == fresh.own.path
    for partition in partitions:
        disks.relabel(partition, PLAIN if is_plain else STORE)
    return [disks.read_partition(it.path, it.disk, it.bytes) for it in partitions]


def open_layers(partitions: list[Partition], recovery_key: str | None) -> State:
    if partitions[0].label == PLAIN:
        return State()
    device = partitions[0].path
    if partitions[0].content == mirror.CONTENT:
        mirror.assemble(partitions)
        device = mirror.DEVICE
    # Before anything is written, so that a disk that is left out now is known to be behind.
    if health := mirror.health():
        mirror.remember_whole_members(health)
    else:
        state.remember([partitions[0].uuid])
    own = choice.own_partition(disks.scan())
    if own and own.label == NEW:
        disks.relabel(own, UNUSED)

    if disks.probe(device).get("TYPE") != encryption.CONTENT:
        publish(device)
        return State()
    if recovery_key is not None and not encryption.is_open():
        encryption.open_with_recovery_key(device, recovery_key)
    elif not encryption.is_open():
        encryption.open_with_tpm(device)
    publish(encryption.DEVICE)
    return State(encrypted_device=device, has_recovery_key=encryption.has_recovery_key(device))


def publish(device: str) -> None:
    path = Path(device).resolve()
    write_file(places.RUNTIME / f"data-is-{path.name}", "")
    run("udevadm", "trigger", "--settle", path)
    if MOUNTED_NAME.resolve() != path:
        raise Refusal(f"udev has not made {MOUNTED_NAME} a link to {path}")
