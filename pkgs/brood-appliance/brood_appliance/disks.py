"""The machine's disks, and which of them a setting names."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .system import Refusal, attempt, run

# The labels of a data partition. It gets its lasting one only when it is complete, so nothing but NEW is ever formatted.
NEW = "brood-new"
# XFS straight on the system's disk.
PLAIN = "brood-data"
# Encrypted, or mirrored, or on another disk.
STORE = "brood-store"
# The system disk's own, on a host whose data is elsewhere.
UNUSED = "brood-unused"
# Not a label on any disk. It stands for that of a partition that gives errors, which may have any of the others.
UNREADABLE = "unreadable"
# Signatures lie this near to either end of a device.
EDGE_BYTES = 4 << 20


@dataclass(frozen=True)
class Partition:
    path: str
    disk: str
    number: int
    bytes: int
    label: str
    uuid: str
    # What it holds, such as "xfs", and the UUID of that.
    content: str
    content_uuid: str


@dataclass(frozen=True)
class Disk:
    path: str
    bytes: int
    sector_bytes: int
    model: str
    serial: str
    partitions: list[Partition]
    mount_points: list[str]

    def partition(self, number: int) -> Partition | None:
        return next((it for it in self.partitions if it.number == number), None)

    def labelled(self, *labels: str) -> list[Partition]:
        return [it for it in self.partitions if it.label in labels]

    def is_blank(self) -> bool:
        """A lone partition that was never completed counts as nothing."""
        if [it.label for it in self.partitions] == [NEW]:
            return True
        try:
            with edges_read(self.path):
                return not run("wipefs", "--no-act", "--noheadings", self.path).strip()
        except OSError:
            return False

    def describe(self) -> str:
        return f"{self.path}, {self.bytes / 1e9:.0f} GB, {self.model or 'no model'}, serial {self.serial or 'unknown'}"


def scan() -> list[Disk]:
    attempt("udevadm", "settle", "--timeout=15")
    columns = "PATH,TYPE,SIZE,LOG-SEC,RO,MODEL,SERIAL,MOUNTPOINTS"
    listed = json.loads(run("lsblk", "--json", "--tree", "--bytes", "--output", columns))["blockdevices"]
    usable = [it for it in listed if it["type"] == "disk" and it["size"] and not it["ro"]]
    return [read_disk(it) for it in usable if not it["path"].startswith("/dev/zram")]


def read_disk(listed: Any) -> Disk:
    children = [it for it in listed.get("children", []) if it["type"] == "part"]
    return Disk(
        path=listed["path"],
        bytes=listed["size"],
        sector_bytes=listed["log-sec"],
        model=(listed["model"] or "").strip(),
        serial=(listed["serial"] or "").strip(),
        partitions=[read_partition(it["path"], listed["path"], it["size"]) for it in children],
        mount_points=mount_points(listed),
    )


def mount_points(listed: Any) -> list[str]:
    below = [point for child in listed.get("children", []) for point in mount_points(child)]
    return [point for point in listed["mountpoints"] if point] + below


def read_partition(path: str, disk: str, size: int) -> Partition:
    found = probe(path)
    return Partition(
        path=path,
        disk=disk,
        number=int(found.get("PART_ENTRY_NUMBER", 0)),
        bytes=size,
        label=found.get("PART_ENTRY_NAME", "") if found else UNREADABLE,
        uuid=found.get("PART_ENTRY_UUID", ""),
        content=found.get("TYPE", ""),
        content_uuid=found.get("UUID", ""),
    )


def probe(device: str) -> dict[str, str]:
    """Reads the device itself, since udev's record of it may be from before a change. It gives nothing on an error."""
    try:
        with edges_read(device):
            lines = attempt("blkid", "--probe", "--output", "export", device).stdout.splitlines()
    except OSError:
        return {}
    return dict(line.split("=", 1) for line in lines if "=" in line)


@contextmanager
def edges_read(device: str) -> Iterator[None]:
    """blkid and wipefs take a read error for a blank. This raises it, and otherwise keeps those blocks in the cache."""
    with open(device, "rb") as file:
        file.read(EDGE_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - EDGE_BYTES))
        file.read(EDGE_BYTES)
        yield


def named(name: str, disks: list[Disk]) -> Disk:
    if name.startswith("/"):
        found = [it for it in disks if it.path == str(Path(name).resolve())]
    else:
        found = [it for it in disks if it.serial.lower() == name.lower()]
    if len(found) == 1:
        return found[0]
    present = "; ".join(it.describe() for it in disks)
    amount = "more than one disk" if found else "no disk"
    raise Refusal(f"{amount} has that name", f"name one of these by its serial number or path: {present}")


def is_lasting_name(name: str) -> bool:
    """The kernel numbers disks in the order in which they answer, so /dev/sdb may be another at each boot."""
    return not re.fullmatch(r"/+dev/+[^/]+", name)


def repartition(disk: Disk, definitions: Path) -> Disk:
    """Erases the disk. systemd-repart refuses one that is too small before it writes anything."""
    if disk.mount_points:
        raise Refusal(f"{disk.path} is in use, at {disk.mount_points[0]}")
    options = ["--empty=force", "--dry-run=no", "--seed=random", f"--definitions={definitions}"]
    run("systemd-repart", *options, disk.path)
    return named(disk.path, scan())


def make_data_partition(disk: Disk) -> Partition:
    """Erases the disk."""
    with tempfile.TemporaryDirectory(dir="/run") as folder:
        Path(folder, "data.conf").write_text(
            f"[Partition]\nType=linux-generic\nLabel={NEW}\nSizeMinBytes=4G\n"
        )
        return repartition(disk, Path(folder)).partitions[0]


def relabel(partition: Partition, label: str) -> None:
    # The disk may be in use, and the kernel needs no word of a label.
    options = ["--quiet", "--no-reread", "--no-tell-kernel", "--lock"]
    run("sfdisk", *options, "--part-label", partition.disk, str(partition.number), label)
    run("udevadm", "trigger", "--settle", partition.path)
