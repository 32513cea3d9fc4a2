"""Three boots from one data disk, each of which runs one of these tests. /share carries what they know."""

import json
import os
from pathlib import Path

from host import IMAGES, brood, build, inspect, sh, spawn, until

NOTES = Path("/share/notes.json")
COUNTER = "count=0; while :; do count=$((count + 1)); echo $count; sleep 0.2; done"
DIGEST = "md5sum /dev/shm/noise"


def series():
    return ".".join(os.uname().release.split(".")[:2])


def check(sandbox, work):
    """Its memory is as it was, and its counter goes on, with no step skipped or repeated."""
    assert sh(sandbox, DIGEST) == work["digest"]
    before = len(brood("logs", sandbox, work["counter"]).split())
    steps = until(lambda: (now := brood("logs", sandbox, work["counter"]).split())[before + 2 :] and now)
    assert steps == [str(step + 1) for step in range(len(steps))]


def start_and_pause(name):
    """A sandbox that was booted on this kernel, and a template of that name saved from it."""
    build("wide", f"oci:{IMAGES}/tiny", "--vcpus", 2)
    sandbox = brood("create", "wide")
    digest = sh(sandbox, f"head -c 1048576 /dev/urandom >/dev/shm/noise; {DIGEST}")
    work = {"sandbox": sandbox, "template": name, "digest": digest, "counter": spawn(sandbox, COUNTER)}
    check(sandbox, work)
    # The guest would list the CPU's counters here. They are in registers that kernels treat differently.
    assert "cpu" not in sh(sandbox, "ls /sys/bus/event_source/devices").split()
    brood("save", sandbox, name)
    brood("pause", sandbox)
    brood("template", "rm", "wide")
    return work


def resume_and_pause(work):
    brood("resume", work["sandbox"])
    check(work["sandbox"], work)
    brood("pause", work["sandbox"])

    clone = brood("create", work["template"])
    assert (inspect(clone)["source"], inspect(clone)["warning"]) == ("restore", None)
    check(clone, work)
    brood("rm", clone)


def test_pause_on_the_older_kernel():
    assert series() == "6.12"
    NOTES.write_text(json.dumps([start_and_pause("from-older")]))


def test_resume_on_the_newer_kernel():
    assert series() == "6.18"
    (from_older,) = json.loads(NOTES.read_text())
    resume_and_pause(from_older)
    NOTES.write_text(json.dumps([from_older, start_and_pause("from-newer")]))


def test_resume_on_the_older_kernel_again():
    assert series() == "6.12"
    from_older, from_newer = json.loads(NOTES.read_text())
    resume_and_pause(from_older)
    resume_and_pause(from_newer)
