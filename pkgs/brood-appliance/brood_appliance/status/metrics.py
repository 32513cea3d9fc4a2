"""The machine's condition, as a file for the node exporter."""

import json
from collections.abc import Iterator

from .condition import Condition


def samples(condition: Condition) -> Iterator[tuple[str, float]]:
    yield "brood_appliance_fallen_back", condition.has_fallen_back
    for disk, is_failing in condition.disks.items():
        yield f"brood_appliance_disk_failing{{disk={json.dumps(disk)}}}", is_failing
    if condition.mirror:
        yield "brood_appliance_mirror_missing_disks", condition.mirror.missing
    for name, expiry in condition.certificates.items():
        yield f'brood_appliance_certificate_expiry_seconds{{certificate="{name}"}}', expiry.timestamp()
    if condition.backup:
        yield "brood_appliance_backup_last_seconds", condition.backup.last.timestamp()
        yield "brood_appliance_backup_max_age_seconds", condition.backup.max_age.total_seconds()


def render(condition: Condition) -> str:
    return "".join(f"{series} {int(value)}\n" for series, value in samples(condition))
