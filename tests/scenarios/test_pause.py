"""Pausing, resuming, forking and saving. tests/power has the reboot, and test_updates.py the update."""

import json
import os
import signal
import time
import zlib

import pytest
from host import (
    STATE,
    api,
    background,
    brood,
    events,
    failure,
    full_pool,
    get,
    inspect,
    main_pid,
    reload,
    settings,
    sh,
    spawn,
    systemctl,
    until,
)

COUNTER = "count=0; while :; do count=$((count + 1)); echo $count; sleep 0.2; done"


def counted(sandbox, number):
    """Waits for the counter to take a step, and checks that it has skipped and repeated none."""
    before = len(brood("logs", sandbox, number).split())
    steps = until(lambda: (now := brood("logs", sandbox, number).split())[before:] and now)
    assert steps == [str(step + 1) for step in range(len(steps))]
    return len(steps)


@pytest.fixture
def counting(tiny):
    sandbox = brood("create", "tiny", "-e", "OWN=value", "-m", "job=1")
    sh(sandbox, "echo before >/file; echo '192.0.2.1 mine' >>/etc/hosts")
    return sandbox, spawn(sandbox, COUNTER)


def edit_header(sandbox, change):
    (path,) = STATE.glob(f"saved/{sandbox}-*/state")
    version, header, payload = path.read_bytes()[:-4].split(b"\n", 2)
    body = b"\n".join([version, json.dumps(change(json.loads(header))).encode(), payload])
    path.write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))


def test_processes_files_and_env_go_on_after_the_template_and_every_service_have_gone(counting):
    sandbox, number = counting
    before = counted(sandbox, number)
    with background(
        "exec", sandbox, "sh", "-c", "echo early; until [ -e /go ]; do sleep 0.2; done; echo late"
    ) as client:
        assert client.stdout.readline() == b"early\n"
        with events() as next_event:
            brood("pause", sandbox, sandbox)
            next_event(kind="sandbox_paused", id=sandbox)
        assert b"goes on in the background" in client.stderr.read()
    paused = inspect(sandbox)
    assert (paused["state"], paused["worker_pid"], get("/v1/host")["capacity"]["sandboxes"]) == (
        "paused",
        None,
        0,
    )
    assert "brood resume" in failure("exec", sandbox, "true")
    brood("template", "rm", "tiny")
    systemctl("stop", "brood-workers.service", "brood-net.service")
    brood("resume", sandbox, sandbox)
    assert counted(sandbox, number) > before
    assert sh(sandbox, "touch /go; cat /file; echo $OWN; hostname").split() == ["before", "value", sandbox]
    assert abs(int(sh(sandbox, "date +%s")) - time.time()) < 30
    assert brood("attach", sandbox, int(number) + 1).split() == ["early", "late"]
    brood("pause", sandbox)
    brood("resume", sandbox)
    counted(sandbox, number)


def test_another_kernel_and_vmm_restore_it_and_a_lesser_cpu_offers_its_disk(counting):
    sandbox, number = counting
    brood("pause", sandbox)
    edit_header(sandbox, lambda it: it | {"vmm": "0.0.1", "host_kernel": "5.17", "cpu_model": "older"})
    brood("resume", sandbox)
    counted(sandbox, number)
    sh(sandbox, "echo unsynced >>/file")
    brood("pause", sandbox)
    edit_header(sandbox, lambda it: it | {"cpu_features": {"7.0.ebx": 0xFFFFFFFF}})
    refusal = failure("resume", sandbox)
    assert "another CPU" in refusal and f"brood resume --boot {sandbox}" in refusal
    assert inspect(sandbox)["state"] == "paused"
    brood("resume", "--boot", sandbox)
    assert sh(sandbox, "cat /file; echo $OWN").split() == ["before", "unsynced", "value"]
    assert get(f"/v1/sandboxes/{sandbox}/commands") == []


def test_a_save_that_fails_or_loses_its_daemon_leaves_the_sandbox_running(counting):
    sandbox, number = counting
    with settings():
        reload(disk_reserve_mib=get("/v1/host")["capacity"]["disk_free_mib"] - 100)
        assert "disk is full" in failure("pause", sandbox)
    pid, daemon = inspect(sandbox)["worker_pid"], main_pid("brood.service")
    # The worker hears that it is to save only when its daemon can do no more about it.
    os.kill(pid, signal.SIGSTOP)
    with background("fork", sandbox) as client:
        until(lambda: list(STATE.glob("tmp/*/disk")))
        os.kill(daemon, signal.SIGSTOP)
        os.kill(pid, signal.SIGCONT)
        until(lambda: any(path.stat().st_size for path in STATE.glob("tmp/*/disk")))
        client.kill()
        os.kill(daemon, signal.SIGKILL)
    counted(sandbox, number)
    assert (sh(sandbox, "echo after >/file; cat /file"), brood("ls", "-q")) == ("after", sandbox)


def test_forks_diverge_without_touching_each_other_or_the_parent(counting):
    parent, number = counting
    before = counted(parent, number)
    family = [parent, *brood("fork", "-n", 2, "-m", "role=child", parent).split()]
    for sandbox in family:
        sh(sandbox, "hostname | tee -a /file >/dev/shm/name")
    brood("kill", family[1], number)
    facts = "cat /file /dev/shm/name; echo $OWN; grep -c -e mine -e $(hostname) /etc/hosts"
    for sandbox in family:
        assert sh(sandbox, facts).split() == ["before", sandbox, sandbox, "value", "2"]
        assert f"inet {inspect(sandbox)['address']}/32" in sh(sandbox, "ip -4 address show eth0")
    assert len({inspect(sandbox)["address"] for sandbox in family}) == 3
    assert len({sh(sandbox, "cat /proc/sys/kernel/random/uuid") for sandbox in family}) == 3
    child = inspect(family[2])
    assert (child["parent"], child["metadata"]) == (parent, {"job": "1", "role": "child"})
    assert counted(parent, number) > before
    brood("pause", family[2])
    grandchild = brood("fork", family[2])
    brood("rm", *family)
    assert counted(grandchild, number) > before
    assert api("POST", f"/v1/sandboxes/{grandchild}/fork", {"count": 65})[0] == 400


def test_a_pause_writes_what_changed_and_a_long_line_of_forks_has_every_byte(tiny):
    parent = brood("create", "tiny")
    sh(parent, "head -c 8388608 /dev/urandom >/dev/shm/0; md5sum /dev/shm/0 >/sums")
    brood("rm", brood("fork", parent))
    brood("pause", parent)
    (folder,) = STATE.glob(f"saved/{parent}-*")
    assert (folder / "memory.base").samefile(STATE / "snapshots" / tiny["id"] / "memory")
    first, second = (path.stat().st_size for path in sorted(folder.glob("memory.diff-*")))
    assert 8 << 20 < first < 16 << 20 and second < 4 << 20
    brood("template", "rm", "tiny")
    brood("resume", parent)

    for generation in range(1, 10):
        name = f"/dev/shm/{generation}"
        sh(parent, f"head -c 4194304 /dev/urandom >{name}; md5sum {name} >>/sums")
        child = brood("fork", parent)
        brood("rm", parent)
        parent = child
    brood("pause", parent)
    assert len(list(STATE.glob(f"saved/{parent}-*/memory.diff-*"))) == 8
    brood("resume", parent)
    assert sh(parent, "md5sum -c /sums").count("OK") == 10


def test_a_saved_sandbox_is_a_template_that_starts_with_its_processes(counting):
    sandbox, number = counting
    before = counted(sandbox, number)
    brood("save", sandbox, "saved")
    brood("rm", sandbox)
    brood("template", "rm", "tiny")
    systemctl("restart", "brood.service")
    brood("pool", "set", "saved", "--parked", 1)
    full_pool("saved")
    for rung in ("parked", "restore"):
        clone = brood("create", "saved", "--source", rung)
        assert counted(clone, number) > before
        assert sh(clone, "cat /file; echo changed >/file; hostname; echo $OWN").split() == ["before", clone]
    assert brood("run", "--source", "cold", "saved", "cat", "/file") == "before"
    assert "size cannot change" in failure("create", "saved", "--memory", 512)


def test_a_guest_has_the_size_that_its_create_asks_for(tiny):
    sandbox = brood("create", "tiny", "--vcpus", 2, "--memory", 128)
    assert sh(sandbox, "nproc") == "2"
    assert 90_000 < int(sh(sandbox, "grep MemTotal /proc/meminfo").split()[1]) < 131_072
