"""Faults in members, and faults under steady load, in which no create may fail and no earlier command may stop."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

from host import (
    STATE,
    attempt,
    background,
    brood,
    check_nothing_is_left_over,
    events,
    eventually,
    failure,
    free_disk,
    full_pool,
    get,
    main_pid,
    member_ids,
    repeatedly,
    settings,
    sh,
    until,
)

# It stops one thread of another process, and stays until that is gone.
FREEZE = """
import ctypes, os, sys
SEIZE, INTERRUPT, ALL, thread = 0x4206, 0x4207, 0x40000000, int(sys.argv[1])
assert [ctypes.CDLL(None).ptrace(call, thread, None, None) for call in (SEIZE, INTERRUPT)] == [0, 0]
while os.WIFSTOPPED(os.waitpid(thread, ALL)[1]):
    print(flush=True)
"""


@contextlib.contextmanager
def steady_load(refusal=None):
    def served(*arguments):
        result = attempt(*arguments)
        assert result.returncode == 0 or (refusal and refusal in result.stderr.decode()), result.stderr
        return result.stdout.decode().strip()

    def run():
        assert served("run", "base", "echo", "served") in ("served", "" if refusal else "served")

    def create():
        if sandbox := served("create", "base"):
            brood("rm", sandbox)

    with settings(probe_interval="1s", probe_timeout="10s", reattach_timeout="20s"):
        old = brood("create", "base")
        count = "i=0; until [ -e /dev/shm/stop ]; do echo $((i += 1)); sleep 0.5; done; echo end"
        with background("exec", old, "sh", "-c", count) as counter:
            assert counter.stdout.readline() == b"1\n"
            try:
                with repeatedly(run, create) as load:
                    load.advance(2)
                    yield load
                    load.advance(4)
            finally:
                sh(old, "touch /dev/shm/stop")
            *numbers, last = counter.stdout.read().split()
        assert (counter.returncode, last, list(map(int, numbers))) == (
            0,
            b"end",
            list(range(2, len(numbers) + 2)),
        )
        until(lambda: [each["id"] for each in get("/v1/sandboxes")] == [old])
        eventually(check_nothing_is_left_over)


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)


def crash_the_kernel(pid):
    """Wipes the guest's kernel, which is loaded at 16 MiB, with its interrupt and page tables."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    addresses, _, offset, *_ = next(line.split() for line in maps if line.endswith("/memory"))
    with open(f"/proc/{pid}/mem", "wb", buffering=0) as memory, contextlib.suppress(OSError):
        memory.seek(int(addresses.split("-")[0], 16) - int(offset, 16) + (16 << 20))
        memory.write(bytes(20 << 20))


def hang_the_agent(pid):
    (vcpu,) = (
        it.parent.name for it in Path(f"/proc/{pid}/task").glob("*/comm") if it.read_text() == "vcpu0\n"
    )
    assert subprocess.Popen(["python3", "-c", FREEZE, vcpu], stdout=subprocess.PIPE).stdout.readline()


def test_the_probe_finds_broken_members_and_names_their_cause():
    faults = {kill: "died", stop: "unresponsive", crash_the_kernel: "died", hang_the_agent: "unresponsive"}
    brood("pool", "set", "base", "--hot", 4)
    members = full_pool()["members"]
    with settings(probe_interval="1s", probe_timeout="10s"), events() as expect:
        victims = {}
        for fault, member in zip(faults, members, strict=True):
            fault(member["worker_pid"])
            victims[member["id"]] = faults[fault]
        reaped = [expect(kind="member_reaped", template="base") for _ in faults]
    assert {event["id"]: event["cause"] for event in reaped} == victims
    assert not member_ids() & victims.keys()


def test_a_member_ends_itself_when_its_snapshot_is_overwritten(tiny):
    brood("pool", "set", "tiny", "--hot", 1)
    (member,) = full_pool("tiny")["members"]
    with settings(probe_interval="1s"), events() as expect:
        # Past all that a running guest uses, so that only the seal can tell.
        with open(STATE / "snapshots" / tiny["id"] / "memory", "r+b") as memory:
            memory.seek(100 << 20)
            memory.write(b"corrupt")
        assert "overwritten" in expect(kind="member_reaped", id=member["id"])["message"]


def test_a_full_disk_is_refused_plainly_and_loses_nothing(hot_pool):
    with steady_load(refusal="disk is full") as load:
        doomed = brood("create", "base")
        with free_disk():
            assert shutil.disk_usage(STATE).free < 8 << 20
            assert "disk is full" in failure("run", "base", "true")
            kill(main_pid("brood.service"))
            load.advance(2)
            assert sh(doomed, "echo alive") == "alive"
            brood("rm", doomed)
        until(lambda: attempt("run", "base", "true").returncode == 0)
    # The daemon has restarted since.
    assert "there is no sandbox" in failure("inspect", doomed)


def test_kill_9_of_the_daemon_and_the_zygote_at_random_moments(hot_pool):
    moments = random.Random(5)
    with steady_load() as load:
        for unit in ["brood.service", "brood-zygote.service"] * 5:
            load.advance(1)
            time.sleep(moments.uniform(0, 2))
            kill(until(lambda unit=unit: main_pid(unit)))
