"""The machine's condition, as lines of `brood doctor`."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..api.certificates import NOTICE
from .condition import Condition


@dataclass(frozen=True)
class Check:
    name: str
    # Only what keeps the daemon from starting has failed. A new generation is blamed for that, and for no warning.
    status: Literal["passed", "warning", "failed"]
    found: str
    fix: str | None = None


def judge(condition: Condition, now: datetime) -> list[Check]:
    return [*settings(condition), *data(condition), *upkeep(condition, now)]


def settings(condition: Condition) -> Iterator[Check]:
    for mistake in condition.mistakes:
        fix = "correct it, and run `brood-appliance apply` or reboot"
        yield Check("settings", "warning", f"{mistake.place}: {mistake.why}", fix)


def data(condition: Condition) -> Iterator[Check]:
    state = condition.data
    if state.problem:
        yield Check("data", "failed", state.problem, state.fix)
    elif not state.encrypted_device:
        yield Check("encryption", "passed", "the data is not encrypted")
    elif state.has_recovery_key:
        yield Check("encryption", "passed", "the data is encrypted, and its recovery key has been fetched")
    else:
        found = "nobody has the recovery key, so the data would be lost with the TPM"
        yield Check(
            "encryption", "warning", found, "run `ssh root@HOST brood-appliance recovery-key`, and keep it"
        )

    if mirror := condition.mirror:
        found = f"{len(mirror.whole)} of {mirror.disks} disks have the data: {', '.join(mirror.whole)}"
        if not mirror.missing:
            yield Check("mirror", "passed", found)
        elif mirror.is_rebuilding:
            yield Check("mirror", "warning", found, "wait for the copy, which /proc/mdstat shows")
        else:
            yield Check(
                "mirror", "warning", found, "attach a disk, and run `brood-appliance mirror add DISK`"
            )

    for disk, is_failing in condition.disks.items():
        if is_failing:
            yield Check(
                "smart", "warning", f"{disk} says that it is failing", "make a backup, and replace it"
            )


def upkeep(condition: Condition, now: datetime) -> Iterator[Check]:
    if condition.has_fallen_back:
        found = "the newest generation failed its trial, so an older one runs"
        yield Check("generation", "warning", found, "see `journalctl -u brood-health`, and switch again")

    for name, expiry in condition.certificates.items():
        found = f"the {name} certificate is valid until {expiry:%Y-%m-%d}"
        if expiry - now < NOTICE:
            yield Check(
                "certificate", "warning", found, "renew it; `brood-appliance api on` renews the host's own"
            )
        else:
            yield Check("certificate", "passed", found)

    if backup := condition.backup:
        if now - backup.last > backup.max_age:
            found = f"none has succeeded since {backup.last:%Y-%m-%d %H:%M} UTC"
            yield Check("backup", "warning", found, "see `journalctl -u restic-backups-brood`")
        else:
            yield Check("backup", "passed", "none is overdue")
