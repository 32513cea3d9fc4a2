"""What is known of the data: where it lies, which lasts, and how it was opened, which holds for this boot."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from .. import places
from ..system import read_json, write_file


@dataclass(frozen=True)
class Location:
    """Labels alone would not do, since another host's disks have the same ones."""

    # The GUIDs of the partitions that have the latest data. One that has dropped out of a mirror is not among them.
    partitions: list[str]


@dataclass(frozen=True)
class State:
    # What keeps the data from being mounted, and what to do about it.
    problem: str = ""
    fix: str = ""
    # The device that has the LUKS header, if the data is encrypted.
    encrypted_device: str = ""
    has_recovery_key: bool = False


def location_file() -> Path:
    return places.STATE / "data.json"


def location() -> Location | None:
    stored = read_json(location_file())
    return Location(stored["partitions"]) if stored else None


def remember(partitions: list[str]) -> None:
    write_file(location_file(), json.dumps(asdict(Location(sorted(partitions)))), mode=0o600)


def load() -> State:
    return State(**read_json(places.RUNTIME / "data.json") or {})


def save(state: State) -> None:
    write_file(places.RUNTIME / "data.json", json.dumps(asdict(state)))
