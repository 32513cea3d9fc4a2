"""One look at what can go wrong with the machine around the daemon."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from .. import apply, links, places
from ..api import certificates, serving
from ..data import mirror, state
from ..facts import Facts
from ..settings.text import Mistake
from . import smart


@dataclass(frozen=True)
class Backup:
    # Or when backups were turned on, if none has succeeded since.
    last: datetime
    max_age: timedelta


@dataclass(frozen=True)
class Condition:
    mistakes: list[Mistake]
    data: state.State
    mirror: mirror.Health | None
    # Whether each disk is failing.
    disks: dict[str, bool]
    has_fallen_back: bool
    # When each expires, by what it is for.
    certificates: dict[str, datetime]
    backup: Backup | None


def examine(facts: Facts) -> Condition:
    return Condition(
        mistakes=mistakes(),
        data=state.load(),
        mirror=mirror.health(),
        disks=smart.verdicts(),
        has_fallen_back=has_fallen_back(),
        certificates=expiries(facts),
        backup=last_backup(facts),
    )


def mistakes() -> list[Mistake]:
    """Ports are looked for only now, since their drivers may load after the settings are read."""
    report = apply.last_report()
    if not report.ports:
        return report.mistakes
    ports = links.ports()
    names = {name for it in ports for name in (it.name, it.mac_address, *it.other_names)}
    why = f"there is no such port; this machine has {', '.join(f'{it.name} ({it.mac_address})' for it in ports)}"
    return report.mistakes + [Mistake(it.place, why, "port") for it in report.ports if it.value not in names]


def has_fallen_back() -> bool:
    """Whether the generation that the operator chose has used up its tries, and another one runs."""
    chosen = Path("/nix/var/nix/profiles/system").resolve()
    if chosen == Path("/run/current-system").resolve():
        return False
    entries = (places.BOOT / "loader/entries").glob("nixos-*.conf")
    failed = [it for it in entries if re.search(r"\+0+(-\d+)?\.conf$", it.name)]
    return any(f"init={chosen}/init" in it.read_text() for it in failed)


def expiries(facts: Facts) -> dict[str, datetime]:
    paths = {"api": serving.tls_file()} | {name: Path(path) for name, path in facts.certificates.items()}
    found = {}
    for name, path in paths.items():
        try:
            found[name] = certificates.expiry(path.read_text())
        except (OSError, ValueError):
            # The daemon names a certificate that is missing or damaged.
            continue
    return found


def last_backup(facts: Facts) -> Backup | None:
    stamps = [it.stat().st_mtime for it in places.BACKUP_STAMPS.glob("*")]
    if facts.backup_max_hours is None or not stamps:
        return None
    return Backup(datetime.fromtimestamp(max(stamps), UTC), timedelta(hours=facts.backup_max_hours))
