"""The boot after before.py, from the same data disk. The lab has two NUMA nodes."""

import json
import os
import re
from pathlib import Path

from host import (
    IMAGES,
    brood,
    build,
    check_nothing_is_left_over,
    eventually,
    failure,
    full_pool,
    get,
    inspect,
    sh,
    status_of,
    until,
)

BEFORE = json.loads(Path("/share/before.json").read_text())


def test_the_sandboxes_on_record_are_marked_as_lost():
    assert (get("/v1/host")["id"], brood("ls", "-q").split()) == (
        BEFORE["host"],
        [BEFORE["paused"][0], BEFORE["woken"]],
    )
    for name, sandbox in zip(("base", "tiny"), BEFORE["running"], strict=True):
        lost = inspect(sandbox)
        assert (lost["state"], lost["end_cause"], lost["metadata"]) == (
            "lost",
            "host_restarted",
            {"name": name},
        )
        assert "the host restarted" in failure("exec", sandbox, "true")
        brood("rm", sandbox)
    assert inspect(BEFORE["ended"])["end_cause"] == "timed_out"


def test_a_paused_sandbox_counts_on_from_where_it_was():
    sandbox, counter = BEFORE["paused"]
    brood("resume", sandbox)
    before = len(brood("logs", sandbox, counter).split())
    steps = until(lambda: (now := brood("logs", sandbox, counter).split())[before + 2 :] and now)
    assert steps == [str(step + 1) for step in range(len(steps))]
    brood("kill", sandbox, counter)
    sh(sandbox, "echo after >/kept/mark")
    brood("rm", sandbox)
    assert brood("run", "-v", "kept:/kept:ro", "tiny", "ls", "/kept").split() == ["count", "mark"]


def test_a_sandbox_that_was_woken_is_back_at_its_last_pause():
    sandbox = BEFORE["woken"]
    assert "because the host restarted" in failure("exec", sandbox, "true")
    brood("resume", sandbox)
    assert sh(sandbox, "cat /dev/shm/file") == "paused"
    brood("rm", sandbox)


def test_templates_and_pools_work_from_the_snapshots_that_they_had():
    assert get("/v1/templates/tiny") == BEFORE["template"]
    assert (full_pool("tiny")["hot"], full_pool("tiny")["parked"]) == (1, 1)
    for rung in ("hot", "parked", "restore", "cold"):
        assert brood("run", "--source", rung, "tiny", "sh", "-c", "echo $KEPT") == "yes"
    assert not Path("/var/lib/brood/damaged").exists()


def test_the_interrupted_build_left_nothing_half_made():
    eventually(check_nothing_is_left_over)
    build("half", f"oci:{IMAGES}/layered")
    assert brood("run", "half", "cat", "/t/secret") == "classified"


def test_a_vms_threads_and_memory_share_a_node_and_both_nodes_are_used():
    nodes = set()
    for member in full_pool()["members"] + full_pool("tiny")["members"]:
        pid = member["worker_pid"]
        # Each node has the one CPU of its number.
        (node,) = {status_of(pid, task)["Cpus_allowed_list"] for task in os.listdir(f"/proc/{pid}/task")}
        assert f" prefer:{node} " in Path(f"/proc/{pid}/numa_maps").read_text()
        nodes.add(node)
    assert nodes == {"0", "1"}

    sandbox = brood("create", "tiny", "--source", "cold")
    sh(sandbox, "dd if=/dev/zero of=/dev/shm/file bs=1M count=16 2>/dev/null")
    pid = inspect(sandbox)["worker_pid"]
    mappings = Path(f"/proc/{pid}/numa_maps").read_text().splitlines()
    guest = max(mappings, key=lambda line: sum(map(int, re.findall(r"anon=(\d+)", line))))
    assert re.findall(r" N(\d)=", guest) == [status_of(pid)["Cpus_allowed_list"]]


def test_a_vm_too_wide_for_a_node_runs_on_both():
    build("wide", f"oci:{IMAGES}/tiny", "--vcpus", 2)
    assert status_of(inspect(brood("create", "wide"))["worker_pid"])["Cpus_allowed_list"] == "0-1"
