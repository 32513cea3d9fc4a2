"""Copies the appliance's image to a disk partition by partition, which suits sectors of any size."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from .. import disks, places
from ..data import state as data_state
from ..disks import Disk, Partition
from ..settings import sources, text
from ..system import Refusal, attempt, mounted, run, write_file
from .choice import Target

# On the boot partition. It has a line for each request in the settings that has been carried out on this disk.
RECEIPTS = "loader/brood-installed-by"
# Other files of the operator's that go along with the settings.
KEY_FILES = ("authorized_keys", "authorized_keys.txt")


@dataclass(frozen=True)
class Materials:
    image: Path
    # For systemd-repart.
    layout: Path
    # The folder with the operator's settings file.
    setup: Path
    # What the host is to find in its own state folder.
    state: Path


@dataclass(frozen=True)
class Extent:
    offset: int
    bytes: int


def extents(image: Path) -> list[Extent]:
    table = json.loads(run("sfdisk", "--json", image))["partitiontable"]
    sector = table["sectorsize"]
    return [Extent(it["start"] * sector, it["size"] * sector) for it in table["partitions"]]


def install(target: Target, materials: Materials, receipt: str) -> bytes | None:
    """Returns the settings file without its secrets, which the host now has."""
    image_boot, image_root = extents(materials.image)
    # An installer elsewhere may still have an earlier request to erase this disk.
    receipts = {*receipts_on(target.disk), receipt}
    disk = target.disk if target.keeps_data else disks.repartition(target.disk, materials.layout)
    boot, root = sorted(disk.partitions, key=lambda it: it.number)[:2]
    if root.bytes < image_root.bytes:
        raise Refusal(f"{root.path} is too small for this system")
    location = read_data_location(root) if target.keeps_data else None

    # The boot partition is emptied first and filled last, so that half a system is never booted.
    format_boot(boot, disk)
    extent = [f"skip={image_root.offset}", f"count={image_root.bytes}", "iflag=skip_bytes,count_bytes"]
    run("dd", f"if={materials.image}", f"of={root.path}", *extent, "bs=4M", "conv=fsync")

    file = materials.setup / places.SETTINGS_NAME
    with mounted(root.path, "ext4", "rw") as folder:
        state = folder / places.STATE.relative_to("/")
        shutil.copytree(materials.state, state, dirs_exist_ok=True)
        settings = sources.without_secrets(text.read_bytes(file), state) if file.exists() else None
        if location:
            write_file(state / data_state.location_file().name, location, mode=0o600)

    options = f"ro,loop,offset={image_boot.offset},sizelimit={image_boot.bytes}"
    with mounted(materials.image, "vfat", options) as original, mounted(boot.path, "vfat", "rw") as folder:
        run("cp", "--recursive", f"{original}/.", folder)
        if settings is not None:
            write_file(folder / places.SETTINGS_NAME, settings)
        for name in KEY_FILES:
            if (materials.setup / name).exists():
                shutil.copyfile(materials.setup / name, folder / name)
        # This also puts the disk first in the firmware's boot order.
        run("bootctl", "install", f"--esp-path={folder}", "--graceful", "--efi-boot-option-description=brood")
        write_file(folder / RECEIPTS, "\n".join(sorted(receipts)))
    return settings


def format_boot(partition: Partition, disk: Disk) -> None:
    run("wipefs", "--all", partition.path)
    # With larger clusters, the partition would have too few for FAT32, and firmware would not read it.
    sectors_per_cluster = max(1, 4096 // disk.sector_bytes)
    run("mkfs.vfat", "-F", "32", "-s", str(sectors_per_cluster), "-n", "ESP", partition.path)


def read_data_location(root: Partition) -> str | None:
    """The old system knew which disks have the latest data. If it is too damaged to say, the settings have to."""
    stored = attempt("debugfs", "-R", f"cat {data_state.location_file()}", root.path).stdout
    try:
        json.loads(stored)
    except ValueError:
        return None
    return stored


def receipts_on(disk: Disk) -> list[str]:
    boot = disk.partition(1)
    if boot is None or boot.content != "vfat":
        return []
    # mtools reads what it can of a damaged file system, which must not keep a reinstall from mending that.
    return attempt("mtype", "-i", boot.path, f"::/{RECEIPTS}").stdout.splitlines()
