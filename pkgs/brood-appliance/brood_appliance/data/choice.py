"""Decides which partitions hold the data, or which disks are to. It changes nothing."""

from dataclasses import dataclass

from .. import disks
from ..disks import NEW, PLAIN, STORE, UNREADABLE, UNUSED, Disk, Partition
from ..settings.merged import DATA, Settings
from ..system import Refusal
from . import encryption, mirror, state
from .state import Location

APPLY = "then run `brood-appliance apply`"


@dataclass(frozen=True)
class Existing:
    partitions: list[Partition]
    # Whether to wait a little for more.
    is_complete: bool = True


@dataclass(frozen=True)
class Fresh:
    """All of these may be erased."""

    # The system disk's own data partition, if it is to be used.
    own: Partition | None
    others: list[Disk]


class Absent(Refusal):
    """A disk that may yet appear."""


def system_disk(present: list[Disk]) -> Disk | None:
    return next((it for it in present if "/" in it.mount_points), None)


def own_partition(present: list[Disk]) -> Partition | None:
    system = system_disk(present)
    return next(iter(system.labelled(NEW, PLAIN, STORE, UNUSED)), None) if system else None


def choose(present: list[Disk], location: Location | None, settings: Settings) -> Existing | Fresh:
    own = own_partition(present)
    partitions = [it for disk in present for it in disk.partitions]
    if own and own.label == PLAIN:
        return Existing([own])
    if location:
        return remembered(location, partitions)
    if own and own.label == STORE:
        return after_reinstall(own, present, settings)

    system = system_disk(present)
    if system and system.labelled(UNREADABLE):
        raise Absent("the system's disk gives read errors", "check its cable, or replace it")

    # What follows cannot be undone, so it waits for settings that leave no doubt.
    if doubts := settings.doubts(*DATA, "encrypt"):
        found = f"the data partition is not made yet, since its settings may be meant in {doubts[0].place}"
        raise Refusal(found, f"correct that line, and {APPLY}")
    if settings.get("data_disk"):
        return among_named(present, own, settings)
    if own is None:
        raise Refusal("the system's disk is too small for a data partition", f"set data_disk, and {APPLY}")
    if own.label == UNUSED:
        raise Refusal("this host's data is on other disks", f"name them with data_disk, and {APPLY}")
    return Fresh(own, [])


def after_reinstall(own: Partition, present: list[Disk], settings: Settings) -> Existing:
    """Nothing says any more which half of a mirror is the latest, so one half starts alone only if it is named."""
    if own.content != mirror.CONTENT:
        return Existing(intact([own]))
    members = [it for disk in present for it in disk.partitions if it.content_uuid == own.content_uuid]
    if len(members) > 1:
        return Existing(members)
    named = among_named(present, own, settings) if settings.get("data_disk") else None
    if named != Existing([own]):
        fix = f"attach it, or name only the system's disk in data_disk, and {APPLY}"
        raise Absent("the other half of the mirror is missing, and may have later data", fix)
    return Existing([own])


def intact(partitions: list[Partition]) -> list[Partition]:
    """Leaves out a half of a mirror that has lost its header."""
    members = [it for it in partitions if it.content == mirror.CONTENT]
    if members:
        return members
    if len(partitions) == 1 and partitions[0].content in ("xfs", encryption.CONTENT):
        return partitions
    paths = ", ".join(it.path for it in partitions)
    raise Refusal(f"the data's header on {paths} is damaged", "repair it, or restore a backup on a new disk")


def remembered(location: Location, partitions: list[Partition]) -> Existing:
    found = [it for it in partitions if it.uuid in location.partitions]
    if not found:
        fix = f"attach it. To go on with an older copy or a new disk, delete {state.location_file()}, set data_disk"
        raise Absent("the disk that has the latest data is missing", f"{fix}, and {APPLY}")
    if len({it.uuid for it in found}) < len(found):
        raise Refusal("a data disk and a copy of it are both attached", "detach the copy")
    return Existing(intact(found), is_complete=len(found) == len(location.partitions))


def among_named(present: list[Disk], own: Partition | None, settings: Settings) -> Existing | Fresh:
    chosen: list[Disk] = []
    for entry in settings.named("data_disk"):
        try:
            disk = disks.named(entry.value, present)
        except Refusal as error:
            raise Absent(f"{entry.place}: {error.found}", error.fix) from None
        if disk in chosen:
            raise Refusal(f"{entry.place}: an earlier line names the same disk", f"correct that, and {APPLY}")
        chosen.append(disk)

    stored = [it for disk in chosen for it in disk.labelled(STORE)]
    if len({it.content_uuid for it in stored if it.content_uuid}) > 1:
        raise Refusal("the data disks hold the data of different hosts", f"name those of one, and {APPLY}")
    if stored:
        return Existing(intact(stored))

    system = system_disk(present)
    for entry, disk in zip(settings.named("data_disk"), chosen, strict=True):
        if disk == system and own is None:
            raise Refusal(f"{entry.place}: the system's disk is too small for a data partition")
        if disk != system and (objection := objection_to_erasing(disk, entry.value, settings)):
            fix = f"{objection}, and {APPLY}"
            raise Refusal(f"{entry.place}: {disk.describe()} is not blank", fix)
    return Fresh(own if system in chosen else None, [it for it in chosen if it != system])


def objection_to_erasing(disk: Disk, name: str, settings: Settings) -> str | None:
    if disk.is_blank():
        return None
    if disk.labelled(UNREADABLE):
        return "it gives read errors, so check its cable or replace it"
    if disk.labelled(PLAIN, UNUSED) or disk.mount_points:
        return "it is in use or holds an appliance, so erase it yourself with `wipefs --all`"
    if settings.get("erase_data_disks") != "yes":
        return "to lose what it holds, set erase_data_disks = yes"
    if not disks.is_lasting_name(name):
        return "name it by its serial number, since that path can change at each boot"
    return None
