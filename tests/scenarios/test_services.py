"""Socket activation, and what outlives the daemon and the zygote."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from host import (
    STATE,
    WORKER_FILES,
    brood,
    full_pool,
    get,
    inspect,
    main_pid,
    member_ids,
    reload,
    settings,
    sh,
    status_of,
    systemctl,
    until,
)


@pytest.mark.differs_on_nixos
def test_a_request_wakes_the_daemon_and_takes_a_member_restored_beforehand(hot_pool):
    waiting = member_ids()
    systemctl("stop", "brood.service", "brood-zygote.service")
    assert main_pid("brood.service") == 0
    assert brood("run", "base", "hostname") in waiting
    assert status_of(main_pid("brood.service"))["Uid"].split()[0] != "0"
    assert status_of(main_pid("brood.service"))["CapPrm"] == "0" * 16


@pytest.mark.differs_on_nixos
def test_only_the_group_reaches_the_api_and_only_the_daemon_the_zygote():
    def connects(path, group):
        probe = f"import socket; socket.socket(socket.AF_UNIX, {path[1]}).connect('/run/brood/{path[0]}')"
        return (
            subprocess.run(["python3", "-c", probe], user="nobody", group=group, extra_groups=[]).returncode
            == 0
        )

    stream, packets = ("api.sock", "socket.SOCK_STREAM"), ("zygote.sock", "socket.SOCK_SEQPACKET")
    assert (connects(stream, "brood"), connects(stream, "nogroup"), connects(packets, "brood")) == (
        True,
        False,
        False,
    )
    assert STATE.stat().st_mode & 0o077 == 0


@pytest.mark.differs_on_nixos
def test_sandboxes_and_members_outlive_the_daemon_and_the_zygote(hot_pool):
    sandbox = brood("create", "-e", "TOKEN=never-on-disk", "base")
    sh(sandbox, "echo kept >/dev/shm/file")
    full_pool()
    before, members = inspect(sandbox), member_ids()
    for pid in [main_pid(unit) for unit in ("brood-zygote.service", "brood.service")]:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not Path(f"/proc/{pid}").exists())

    assert get("/v1/sandboxes") == [before]
    assert sh(sandbox, "echo $TOKEN; cat /dev/shm/file") == "never-on-disk\nkept"
    assert member_ids() >= members
    workers = [before, *full_pool()["members"]]
    assert len({status_of(worker["worker_pid"])["Uid"] for worker in workers}) == 5
    assert not any(b"never-on-disk" in file.read_bytes() for file in STATE.glob("state.db*"))


def test_a_kill_that_the_zygote_dies_with_is_sent_again(hot_pool, sandbox):
    full_pool()
    worker, zygote = inspect(sandbox)["worker_pid"], main_pid("brood-zygote.service")
    os.kill(zygote, signal.SIGSTOP)
    brood("rm", sandbox)
    assert get("/v1/sandboxes") == []
    os.kill(zygote, signal.SIGKILL)
    until(lambda: not Path(f"/proc/{worker}").exists())


def test_a_kill_that_both_die_with_is_sent_by_the_next_daemon(hot_pool):
    workers = {member["id"]: member["worker_pid"] for member in full_pool()["members"]}
    daemon, zygote = main_pid("brood.service"), main_pid("brood-zygote.service")
    os.kill(zygote, signal.SIGSTOP)
    used = brood("run", "base", "hostname")
    until(lambda: not (WORKER_FILES / f"{used}.sock").exists())
    for pid in (daemon, zygote):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not Path(f"/proc/{workers[used]}").exists())
    assert inspect(used)["end_cause"] == "exited"


@pytest.mark.differs_on_nixos
def test_stopping_the_workers_unit_ends_every_vm_and_the_host_recovers(hot_pool, sandbox):
    systemctl("stop", "brood-workers.service")
    assert until(lambda: inspect(sandbox)["state"] == "ended")
    assert brood("run", "base", "echo", "again") == "again"


def test_the_zygote_takes_a_new_address_layout_without_dropping_anything(sandbox):
    def layout():
        with open(f"/proc/{main_pid('brood-zygote.service')}/maps") as maps:
            return [line for line in maps if "[stack]" in line]

    with settings():
        get("/v1/host")
        pid, first = main_pid("brood-zygote.service"), layout()
        reload(blank_workers=65)
        until(lambda: len(get("/v1/host")["blank_workers"]) == 65)
        until(lambda: layout() not in (first, []))
        assert brood("run", "--source", "restore", "base", "echo", "forked") == "forked"
        assert (main_pid("brood-zygote.service"), sh(sandbox, "echo alive")) == (pid, "alive")
