"""Which disk the settings say to install on, and whether that is safe. It changes nothing."""

from dataclasses import dataclass

from .. import disks
from ..disks import NEW, PLAIN, STORE, UNREADABLE, UNUSED, Disk
from ..settings.merged import Settings
from ..system import Refusal


@dataclass(frozen=True)
class Target:
    disk: Disk
    keeps_data: bool


def has_data(disk: Disk) -> bool:
    return bool(disk.labelled(PLAIN, STORE, UNUSED, UNREADABLE))


def can_keep_data(disk: Disk) -> bool:
    """A disk that has only data has no room for a system beside it."""
    numbers = [it.number for it in disk.labelled(PLAIN, STORE, UNUSED)]
    return numbers == [3] and disk.partition(1) is not None and disk.partition(2) is not None


def contents(disk: Disk) -> str:
    if can_keep_data(disk):
        return "holds an appliance"
    if disk.labelled(UNREADABLE):
        return "gives READ ERRORS"
    if has_data(disk):
        return "holds an appliance's data"
    if disk.labelled(NEW) and len(disk.partitions) == 3:
        return "holds an appliance with no data"
    return "blank" if disk.is_blank() else "NOT BLANK"


def from_settings(settings: Settings, candidates: list[Disk]) -> Target:
    (entry,) = settings.named("install_disk")
    if settings.mistakes:
        raise Refusal("the settings have mistakes, so nothing is installed unattended")
    try:
        disk = disks.named(entry.value, candidates)
    except Refusal as error:
        raise Refusal(f"{entry.place}: {error.found}") from None
    if not (disks.is_lasting_name(entry.value) or len(candidates) == 1 or disk.is_blank()):
        found = f"{entry.place}: that path can be another disk at each boot, and this one is not blank"
        raise Refusal(found, "name it by its serial number")

    # A word after it only tells one reinstall from the next.
    reinstall = (settings.get("reinstall") or "").partition(" ")[0]
    if not has_data(disk) or reinstall == "erase-data":
        return Target(disk, keeps_data=False)
    if reinstall == "keep-data" and can_keep_data(disk):
        return Target(disk, keeps_data=True)
    choices = "keep-data or erase-data" if can_keep_data(disk) else "erase-data"
    raise Refusal(f"{disk.path} {contents(disk)}", f"to install there, set reinstall to {choices}")
