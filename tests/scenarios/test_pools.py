"""The ladder and the pool rules."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from host import (
    IMAGES,
    STATE,
    attempt,
    brood,
    build,
    check_nothing_is_left_over,
    eventually,
    full_pool,
    get,
    inspect,
    settings,
    sh,
    status_of,
    until,
)

PHASES = ("orchestration_ms", "vmm_setup_ms", "start_ms", "guest_ready_ms")


def test_50_concurrent_runs_against_a_pool_of_4_succeed_and_leave_nothing(hot_pool):
    assert full_pool()["hot"] == 4
    # Each is promised 1 GiB, and uses little of that.
    with settings(memory_overcommit=32), ThreadPoolExecutor(50) as clients:
        results = list(
            clients.map(lambda n: attempt("run", "base", "sh", "-c", f"echo {n} $HOSTNAME"), range(50))
        )
    assert [(result.returncode, result.stderr) for result in results] == [(0, b"")] * 50
    numbers, hostnames = zip(*(result.stdout.split() for result in results), strict=True)
    assert (list(map(int, numbers)), len(set(hostnames))) == (list(range(50)), 50)
    assert get("/v1/sandboxes") == []
    eventually(check_nothing_is_left_over)


@pytest.mark.parametrize(
    ("rung", "spent"),
    [("hot", [0, 3]), ("parked", [0, 2, 3]), ("restore", [0, 1, 2, 3]), ("cold", [0, 1, 2, 3])],
)
def test_timings_have_the_same_phases_on_every_rung(rung, spent):
    if rung in ("hot", "parked"):
        brood("pool", "set", "base", f"--{rung}", 1)
        full_pool()
    began = time.monotonic()
    sandbox = brood("create", "base", "--source", rung)
    waited_ms = (time.monotonic() - began) * 1000
    described = inspect(sandbox)
    timings = described["timings"]
    assert (described["source"], described["state"], described["template"]) == (rung, "running", "base")
    assert [index for index, phase in enumerate(PHASES) if timings[phase] > 0] == spent
    assert sum(timings[phase] for phase in PHASES) == pytest.approx(timings["total_ms"])
    assert timings["total_ms"] < waited_ms


def test_a_parked_member_is_out_of_its_guest_and_passes_probes():
    with settings(probe_interval="300ms"):
        brood("pool", "set", "base", "--parked", 1)
        (member,) = full_pool()["members"]
        tasks = Path(f"/proc/{member['worker_pid']}/task")
        (vcpu,) = (comm.parent for comm in tasks.glob("*/comm") if comm.read_text() == "vcpu0\n")

        def switches():
            return int(status_of(member["worker_pid"], vcpu.name)["voluntary_ctxt_switches"])

        before = switches()
        until(lambda: switches() > before + 10)
        futex = "202"
        until(lambda: (vcpu / "syscall").read_text().split()[0] == futex)
        assert brood("run", "base", "hostname") == member["id"]


def test_a_rebuilt_template_gets_new_members_and_a_removed_one_none(tiny):
    brood("pool", "set", "tiny", "--hot", 1)
    full_pool("tiny")
    old = brood("create", "tiny")
    build("tiny", f"oci:{IMAGES}/tiny", "-e", "VERSION=2")
    full_pool("tiny")
    assert brood("run", "--source", "hot", "tiny", "sh", "-c", "echo $VERSION") == "2"
    brood("template", "rm", "tiny")
    assert [each["template"] for each in get("/v1/pools")] == ["base"]
    until(lambda: os.listdir(STATE / "snapshots") == [get("/v1/templates/base")["id"]])
    assert sh(old, "echo 3 >/proc/sys/vm/drop_caches; echo ${VERSION:-1}; ls /bin/vi") == "1\n/bin/vi"
    # A pause would need its image, so that stays until now.
    brood("rm", old)
    eventually(check_nothing_is_left_over)
