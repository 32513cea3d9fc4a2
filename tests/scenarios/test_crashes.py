"""What a sandbox keeps when it or the daemon crashes, and when its timeout strikes. tests/power has the power cut."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from host import (
    STATE,
    brood,
    failure,
    inspect,
    settings,
    sh,
    systemctl,
    until,
)

# It stops one thread of another process, until its own standard input ends.
FREEZE = """
import ctypes, os, sys
SEIZE, INTERRUPT, ALL, thread = 0x4206, 0x4207, 0x40000000, int(sys.argv[1])
assert [ctypes.CDLL(None).ptrace(call, thread, None, None) for call in (SEIZE, INTERRUPT)] == [0, 0]
os.waitpid(thread, ALL)
print(flush=True)
sys.stdin.read()
"""


def vcpu_of(pid):
    (thread,) = (it.parent for it in Path(f"/proc/{pid}/task").glob("*/comm") if it.read_text() == "vcpu0\n")
    return thread


@contextlib.contextmanager
def frozen_vcpu(pid):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["python3", "-c", FREEZE, vcpu_of(pid).name], **pipes) as tracer:
        assert tracer.stdout.readline()
        yield


def crash(sandbox):
    os.kill(inspect(sandbox)["worker_pid"], signal.SIGKILL)
    return until(lambda: (now := inspect(sandbox))["state"] != "running" and now)


def test_a_crash_takes_a_sandbox_back_to_its_last_pause_and_only_a_resume_brings_it_back(tiny):
    sandbox = brood("create", "--wake", "tiny")
    sh(sandbox, "echo paused | tee /file >/dev/shm/file")
    brood("pause", sandbox)
    paused_at = inspect(sandbox)["paused_at"]
    sh(sandbox, "echo later | tee /file >/dev/shm/file")
    brood("network", sandbox, "--no-network")

    interrupted = crash(sandbox)
    assert (interrupted["state"], interrupted["interrupted"], interrupted["paused_at"]) == (
        "paused",
        True,
        paused_at,
    )
    assert "its worker was killed" in interrupted["warning"]
    systemctl("restart", "brood.service")
    for command in (["ps"], ["pause"], ["fork"], ["save", "saved"], ["export", "-"]):
        assert f"back at its pause of {paused_at}" in failure(command[0], sandbox, *command[1:])
    brood("resume", sandbox)
    assert sh(sandbox, "cat /file /dev/shm/file").split() == ["paused", "paused"]
    resumed = inspect(sandbox)
    assert (resumed["interrupted"], resumed["warning"], resumed["wake"]) == (False, None, True)
    assert not resumed["network"]["enabled"]

    # An end that its owner asked for is final.
    brood("extend", sandbox, "1ms")
    until(lambda: inspect(sandbox)["end_cause"] == "timed_out")
    until(lambda: not list(STATE.glob(f"*/{sandbox}-*")))


def test_old_memory_never_runs_over_a_volume_that_has_changed(tiny):
    brood("volume", "create", "data", "--size", 16)
    sandbox = brood("create", "-v", "data:/data", "tiny")
    sh(sandbox, "echo paused | tee /file >/data/file")
    brood("pause", sandbox)
    brood("resume", sandbox)
    sh(sandbox, "echo synced | tee /file >/data/file; sync")
    assert crash(sandbox)["interrupted"]
    assert "a volume of it has changed" in failure("resume", sandbox)
    brood("resume", "--boot", sandbox)
    assert sh(sandbox, "cat /file /data/file").split() == ["paused", "synced"]


def test_a_guest_that_cannot_write_its_disks_out_is_not_paused(tiny):
    sandbox = brood("create", "tiny")
    pid = inspect(sandbox)["worker_pid"]
    with settings(ready_timeout="5s"):
        with frozen_vcpu(pid):
            assert "could not be written out" in failure("pause", sandbox)
        assert sh(sandbox, "echo runs >/file; sync; cat /file") == "runs"


def test_a_timeout_ignores_the_date(tiny):
    def step_the_date(seconds):
        time.clock_settime(time.CLOCK_REALTIME, time.time() + seconds)

    sandbox = brood("create", "--on-timeout", "pause", "--timeout", "30m", "tiny")
    step_the_date(3600)
    try:
        other = brood("create", "--on-timeout", "pause", "--timeout", "3s", "tiny")
    finally:
        step_the_date(-3600)
    until(lambda: inspect(other)["state"] == "paused")
    assert inspect(sandbox)["state"] == "running"
