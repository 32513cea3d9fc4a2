"""A RAID 1 of Linux's md."""

import re
from dataclasses import dataclass
from pathlib import Path

from .. import disks
from ..disks import Partition
from ..system import attempt, run
from . import state

CONTENT = "linux_raid_member"
# People number their own arrays up from 0, and mdadm numbers others down from 127.
DEVICE = "/dev/md64"
SYSFS = Path("/sys/block/md64/md")
# Disks of one nominal size differ a little, and a replacement must not be too small by that.
SLACK_BYTES = 256 << 20


@dataclass(frozen=True)
class Health:
    disks: int
    # The devices that have all of the data.
    whole: list[str]
    is_rebuilding: bool

    @property
    def missing(self) -> int:
        return self.disks - len(self.whole)


def health() -> Health | None:
    """None unless a mirror runs."""
    if not (SYSFS / "sync_action").exists():
        return None
    whole = []
    for member in sorted(SYSFS.glob("dev-*")):
        flags = (member / "state").read_text().strip().split(",")
        if "in_sync" in flags and "faulty" not in flags:
            whole.append(f"/dev/{member.name.removeprefix('dev-')}")
    is_rebuilding = (SYSFS / "sync_action").read_text().strip() == "recover"
    return Health(int((SYSFS / "raid_disks").read_text().split()[0]), whole, is_rebuilding)


def create(partitions: list[Partition]) -> None:
    run("modprobe", "raid1")
    kib = (min(it.bytes for it in partitions) - SLACK_BYTES) >> 20 << 10
    layout = ["--level=1", f"--raid-devices={len(partitions)}", f"--size={kib}", "--metadata=1.2"]
    # With the bitmap, a power cut needs no full copy. Nor does a new mirror, since nothing reads what was never written.
    copying = ["--bitmap=internal", "--assume-clean"]
    name = ["--homehost=brood", "--name=brood-data"]
    run("mdadm", "--create", DEVICE, "--run", *layout, *copying, *name, *(it.path for it in partitions))


def assemble(partitions: list[Partition]) -> None:
    if health() is None:
        run("modprobe", "raid1")
        # An earlier try may have left it half put together.
        stop()
        run("mdadm", "--assemble", DEVICE, "--run", *(it.path for it in partitions))


def stop() -> None:
    if SYSFS.exists():
        run("mdadm", "--stop", DEVICE)


def has_run_alone(partition: Partition) -> bool:
    """Then it may have writes that the running mirror has never seen, and that its bitmap does not know of."""
    # Its header has a letter for each disk that it last knew, and a dot for one that was missing.
    slots = re.search(r"Array State : (\S+)", run("mdadm", "--examine", partition.path))
    return slots is None or "." in slots[1]


def add(partition: Partition) -> None:
    for gone in ("failed", "detached"):
        attempt("mdadm", DEVICE, "--remove", gone)
    run("mdadm", DEVICE, "--add", partition.path)


def remember_whole_members(mirror: Health) -> None:
    """A disk that has fallen behind must never start alone: it would bring back old data as if it were new."""
    guids = [disks.probe(device).get("PART_ENTRY_UUID") for device in mirror.whole]
    if readable := [it for it in guids if it]:
        state.remember(readable)
