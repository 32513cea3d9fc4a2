"""What one sandbox may use, and what the host admits. Rates are checked from above only: a slow machine passes."""

import json
import os
import subprocess
import time
from pathlib import Path

from host import (
    CGROUPS,
    IMAGES,
    attempt,
    brood,
    build,
    cgroup_of,
    get,
    inspect,
    reload,
    request,
    settings,
    sh,
    until,
)

MIB = 1 << 20


def stats(sandbox):
    return json.loads(brood("stats", sandbox, "--json"))


def spent(sandbox, script):
    """What the script used, and how many seconds it took."""
    began, before = time.monotonic(), stats(sandbox)
    sh(sandbox, script)
    return {key: value - before[key] for key, value in stats(sandbox).items()}, time.monotonic() - began


def test_cpu(tiny):
    sandbox = brood("create", "--cpus", "0.3", "tiny")
    used, seconds = spent(sandbox, "timeout 3 sh -c 'while :; do :; done' 2>/dev/null; true")
    assert 0 < used["cpu_ms"] / 1000 < 0.3 * seconds + 0.2
    assert "nr_throttled 0\n" not in (cgroup_of(sandbox) / "cpu.stat").read_text()


def test_processes(tiny):
    sandbox = brood("create", "--pids-limit", 5, "tiny")
    result = attempt("exec", sandbox, "sh", "-c", "for i in 1 2 3 4 5 6 7; do sleep 999 & echo $i; done")
    assert (result.stdout.split(), b"can't fork" in result.stderr) == ([b"1", b"2", b"3", b"4"], True)


def test_disk_rate_and_requests(tiny):
    write = "dd if=/dev/zero of=/file conv=fsync 2>/dev/null"
    used, seconds = spent(
        brood("create", "--disk-rate", "1M", "tiny"), f"{write} bs=1M count=6; {write} bs=1 count=1"
    )
    assert (used["disk_written_bytes"] >= 6 * MIB, seconds > 5.5) == (True, True)
    used, seconds = spent(brood("create", "--disk-iops", 10, "tiny"), f"{write} bs=4k count=40 oflag=direct")
    assert 40 <= used["disk_requests"] <= 10 * seconds + 3


def test_console(tiny):
    sandbox = brood("create", "--console-kib", 1, "tiny")
    sh(sandbox, "seq 1000 >/dev/console")
    until(lambda: brood("logs", sandbox).endswith("1000"))
    assert len(attempt("logs", sandbox).stdout) == 1024


def test_a_full_guest_that_writes_hard_stays_within_its_share_and_gives_back_what_it_frees():
    build("small", f"oci:{IMAGES}/tiny", "--memory", 96)
    sandbox = brood("create", "small")
    cgroup = cgroup_of(sandbox)
    sh(
        sandbox,
        "mount -o remount,size=60M /dev/shm; dd if=/dev/zero of=/dev/shm/file bs=1M count=56 2>/dev/null",
    )
    assert stats(sandbox)["memory_bytes"] > 56 * MIB
    sh(sandbox, "dd if=/dev/zero of=/file bs=1M count=120 conv=fsync 2>/dev/null")
    assert int((cgroup / "memory.max").read_text()) == (96 + 1 + 24 + 256) * MIB
    assert stats(sandbox)["memory_bytes"] < 120 * MIB
    assert "oom_kill 0" in (cgroup / "memory.events").read_text()
    sh(sandbox, "rm /dev/shm/file /file")
    until(lambda: stats(sandbox)["memory_bytes"] < 32 * MIB)
    script = "dd if=/dev/zero of=/dev/shm/file bs=1M count=20 2>/dev/null; tr -d '\\0' </dev/shm/file | wc -c"
    assert sh(sandbox, script) == "0"


def refusal():
    with request("POST", "/v1/sandboxes", {"template": "base"}) as response:
        error = json.load(response)
        assert (response.status, response.headers["Retry-After"], error["code"]) == (429, "1", "at_capacity")
        return error["message"]


def test_memory_that_others_use_counts_too():
    with settings(memory_overcommit=100):
        available = get("/v1/host")["capacity"]["memory_available_mib"]
        reload(memory_overcommit=100, memory_reserve_mib=available - 700)
        hog = "import sys; held = b'x' * (900 << 20); print(flush=True); sys.stdin.read()"
        with subprocess.Popen(["python3", "-c", hog], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            assert "above its memory_reserve_mib" in refusal()
        assert brood("run", "base", "echo", "room") == "room"


def test_workers_have_a_common_ceiling_and_are_the_oom_killers_first_choice(sandbox):
    assert Path(f"/proc/{inspect(sandbox)['worker_pid']}/oom_score_adj").read_text() == "900\n"
    assert int((CGROUPS / "memory.max").read_text()) < os.sysconf("SC_PHYS_PAGES") * 4096
