"""What the system's flake declares, as modules/appliance/settings.nix writes it down."""

from dataclasses import dataclass, field

from . import places
from .system import read_json


@dataclass(frozen=True)
class Facts:
    version: str = ""
    # The text of the option `appliance.settings`.
    settings: str = ""
    # The subjects on which the flake has taken over from the settings.
    declared: list[str] = field(default_factory=list)
    # The hashes of the flake's API keys, by name.
    keys: dict[str, str] = field(default_factory=dict)
    # The paths of the flake's certificates, by what each is for.
    certificates: dict[str, str] = field(default_factory=dict)
    # None on a host without backups.
    backup_max_hours: int | None = None


def load() -> Facts:
    return Facts(**read_json(places.FACTS))
