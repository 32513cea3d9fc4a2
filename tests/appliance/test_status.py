from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from brood_appliance.data.mirror import Health
from brood_appliance.data.state import State
from brood_appliance.settings.text import Mistake
from brood_appliance.status import checks, screen
from brood_appliance.status.checks import Check
from brood_appliance.status.condition import Backup, Condition
from brood_appliance.status.summary import Summary

NOW = datetime(2030, 1, 1, tzinfo=UTC)
DAY = timedelta(days=1)
SOUND = Condition(
    mistakes=[],
    data=State(encrypted_device="/dev/md64", has_recovery_key=True),
    mirror=Health(2, ["/dev/a", "/dev/b"], False),
    disks={"/dev/a": False},
    has_fallen_back=False,
    certificates={"api": NOW + 22 * DAY},
    backup=Backup(NOW - DAY, 2 * DAY),
)


@pytest.mark.parametrize(
    ("change", "name", "status"),
    [
        ({"mistakes": [Mistake("line 1", "why")]}, "settings", "warning"),
        ({"data": State(problem="locked", fix="unlock")}, "data", "failed"),
        ({"data": State(encrypted_device="/dev/md64")}, "encryption", "warning"),
        ({"mirror": Health(2, ["/dev/a"], True)}, "mirror", "warning"),
        ({"disks": {"/dev/a": True}}, "smart", "warning"),
        ({"has_fallen_back": True}, "generation", "warning"),
        ({"certificates": {"api": NOW + 20 * DAY}}, "certificate", "warning"),
        ({"backup": Backup(NOW - 3 * DAY, 2 * DAY)}, "backup", "warning"),
    ],
)
def test_each_fault_is_the_only_one_named_and_has_a_fix(change, name, status):
    (fault,) = (it for it in checks.judge(replace(SOUND, **change), NOW) if it.status != "passed")
    assert (fault.name, fault.status, bool(fault.fix)) == (name, status, True)


def test_the_screen_fits_and_shows_others_text_as_text():
    problems = [Check("config", "warning", "\x1b[2J\n" + "x" * 9000, "fix")] * 9
    pools = [f"pool {number}" for number in range(99)]
    summary = Summary("name", "1", "ready", ["192.0.2.7"], "key", "off", "plain", problems, "idle", pools)
    lines = screen.render(summary, height=25)
    assert len(lines) == 25 and "Needs attention:" in lines
    assert all(line.isprintable() and len(line) < 80 for line in lines)
