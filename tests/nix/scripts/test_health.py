"""The check of a new generation, against a `brood` that gives prepared answers."""

import json
import os
from pathlib import Path

import pytest

# Each answer is a file, and a command whose file is missing fails. NAME.next replaces it after one use.
# With NAME.switches, the host is switched while that command runs.
BROOD = """#!/bin/sh
cd "$BROOD_HEALTH_ROOT"
[ "$1" != run ] || set -- sandbox
[ "$1" != template ] || set -- templates
[ ! -e "$1.switches" ] || rm run/current-system
[ ! -e "$1.next" ] || trap "mv $1.next $1" EXIT
cat "$1" 2>/dev/null
"""
SYSTEMCTL = """#!/bin/sh
echo systemctl "$@"
"""
LARGER_THAN_ANY_DISK = 1 << 40
OUT_OF_MEMORY = "this host is out of memory"
AT_ITS_LIMIT = "this host has its limit of"


def doctor(*failed):
    names = ("cpu", "kvm", "config", "disk")
    return [{"name": it, "status": "failed" if it in failed else "passed", "found": "so"} for it in names]


def host(errors=(), applying=False, reserve=0, state="ready", why_not_ready=None, sandboxes=0):
    return {
        "config_errors": errors,
        "applying": applying,
        "state": state,
        "why_not_ready": why_not_ready,
        "capacity": {"disk_reserve_mib": reserve, "sandboxes": sandboxes},
    }


@pytest.fixture
def check(script, tmp_path):
    for name, text in {"brood": BROOD, "systemctl": SYSTEMCTL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "run-system").mkdir()
    (tmp_path / "root/run").mkdir(parents=True)
    for name in ("booted-system", "current-system"):
        (tmp_path / "root/run" / name).symlink_to(tmp_path / "run-system")

    def run(*, seconds=0, template="base", **changes):
        answers = {
            "host": host(),
            "doctor": doctor(),
            "templates": [{"name": "base"}],
            "sandbox": "",
        } | changes
        for name, answer in answers.items():
            if answer is not None:
                (tmp_path / "root" / name.replace("_", ".")).write_text(json.dumps(answer))
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "BROOD_HEALTH_ROOT": str(tmp_path / "root"),
        }
        arguments = (str(seconds), tmp_path, template, "remote")
        return script("modules/appliance/health.sh", *arguments, env=environment)

    return run


@pytest.mark.parametrize(
    "answers",
    [
        {},
        {"template": "", "sandbox": None},
        {"host": host(applying=True)},
        {"host": host(["the template remote: no route"]), "doctor": doctor("config")},
        {"template": "remote", "sandbox": None},
    ],
)
def test_a_good_generation_passes_whatever_the_registries_do(check, answers):
    result = check(**answers)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("answers", "fault"),
    [
        ({"host": None}, "the daemon does not answer"),
        ({"doctor": None}, "brood doctor gave no answer"),
        ({"doctor": doctor("kvm")}, "kvm: so"),
        ({"host": host(["the template remote2: bad layer"])}, "the template remote2: bad layer"),
        ({"sandbox": None}, "the template base cannot run /bin/sh"),
        # It has no room although it is empty.
        (
            {"sandbox": None, "host": host(why_not_ready=OUT_OF_MEMORY)},
            "the template base cannot run /bin/sh",
        ),
    ],
)
def test_a_bad_generation_fails_with_the_reason(check, answers, fault):
    result = check(**answers)
    assert (result.returncode, result.stdout.strip()) == (1, fault)


def test_a_fault_that_passes_within_the_time_is_forgiven(check):
    result = check(seconds=30, doctor=doctor("kvm"), doctor_next=doctor())
    assert (result.returncode, result.stdout.strip()) == (0, "kvm: so")


@pytest.mark.parametrize(
    ("hindered", "condition"),
    [
        ({"host": host(reserve=LARGER_THAN_ANY_DISK)}, "has room"),
        ({"host": host(state="draining")}, "the drain is cancelled"),
        ({"host": host(state="warming", why_not_ready=AT_ITS_LIMIT, sandboxes=9)}, "room for another"),
        ({"host": host([f"the template base: {OUT_OF_MEMORY}"], sandboxes=9)}, "room for another"),
        # There is room for a smaller template only.
        ({"host": host(sandboxes=9), "sandbox": OUT_OF_MEMORY}, "room for another"),
    ],
)
def test_there_is_no_verdict_while_the_host_has_no_room(check, tmp_path, hindered, condition):
    result = check(**hindered, host_next=host())
    waited, reloaded = result.stdout.splitlines()
    assert waited.startswith("there is no verdict until") and waited.endswith(condition)
    assert (result.returncode, reloaded) == (0, "systemctl reload brood.service")
    assert not (tmp_path / "root/run/brood-health-postponed").exists()


def test_the_daemon_refuses_in_the_words_that_the_check_looks_for():
    source = (Path(__file__).parents[3] / "pkgs/brood/crates/core/src/host/capacity.rs").read_text()
    assert OUT_OF_MEMORY in source and AT_ITS_LIMIT in source


def test_a_switch_during_the_last_look_prevents_the_reboot(check):
    result = check(doctor=doctor("kvm"), doctor_switches=True)
    assert (result.returncode, "has been switched" in result.stdout) == (0, True)


def test_a_host_that_has_been_switched_is_not_judged(check, tmp_path):
    (tmp_path / "root/run/current-system").unlink()
    result = check(host=None)
    assert (result.returncode, "has been switched" in result.stdout) == (0, True)
