"""The jail, as root sees it from outside."""

import collections
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from host import (
    api,
    brood,
    cgroup_of,
    full_pool,
    get,
    inspect,
    main_pid,
    restarted_with,
    status_of,
    until,
)

NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "uts")
SHARED = ("/null", ".erofs", "/memory")


def open_things(pid):
    """What each descriptor points to, and something that tells it from all others on the host."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        target, info = os.readlink(fd), Path(f"/proc/{pid}/fdinfo/{fd.name}").read_text()
        if "eventfd" in target:
            yield target, re.search(r"eventfd-id:\s*\d+", info)[0]
        elif target.endswith("/tun"):
            yield target, re.search(r"iff:\s*\S+", info)[0]
        elif target.startswith(("anon_inode:kvm-", "anon_inode:[eventpoll]")):
            yield target, (pid, fd.name)
        else:
            yield target, (fd.stat().st_dev, fd.stat().st_ino)


def check_jail(worker, zygote):
    pid = worker["worker_pid"]
    for task in os.listdir(f"/proc/{pid}/task"):
        status = status_of(pid, task)
        # Newer kernels show a thread of KVM's own in the process.
        if status["Name"].startswith("kvm-"):
            continue
        assert [status[f"Cap{kind}"] for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")] == ["0" * 16] * 5
        assert (status["NoNewPrivs"], status["Seccomp"], status["Groups"]) == ("1", "2", "")
        assert int(status["Seccomp_filters"]) == int(status_of(zygote)["Seccomp_filters"]) + 1
        assert (
            set(status["Uid"].split() + status["Gid"].split()) == {status_of(pid)["Uid"].split()[0]} != {"0"}
        )
    assert (os.listdir(f"/proc/{pid}/root"), Path(f"/proc/{pid}/environ").read_bytes()) == ([], b"")
    assert (cgroup_of(worker["id"]) / "cgroup.procs").read_text().split() == [str(pid)]

    things = list(open_things(pid))
    # A file's folder is lost with the mount namespace of the daemon that opened it.
    kinds = collections.Counter(
        re.sub(r".*/|[0-9a-f]{64}|:\[\d+\]|#\d+ ", "", target) for target, _ in things
    )
    del kinds["anon_inode:[eventfd]"]
    disks = {"restore": [], "hot": [".erofs", "(deleted)", "memory"], None: [".erofs", "(deleted)", "memory"]}
    machine = ["anon_inode:kvm-vm", "anon_inode:kvm-vcpu:0", "anon_inode:[eventpoll]"]
    own = [f"{worker['id']}.end", *machine, "pagemap", "socket", "socket", "tun"]
    assert kinds == collections.Counter(["null"] * 3 + own + disks[worker.get("tier")])
    return {identity for target, identity in things if not target.endswith(SHARED)}


def test_each_worker_is_in_a_jail_of_its_own_also_after_50_concurrent_spawns(hot_pool, tiny):
    with ThreadPoolExecutor(50) as clients:
        answers = list(clients.map(lambda _: api("POST", "/v1/sandboxes", {"template": "tiny"}), range(50)))
    assert [status for status, _ in answers] == [201] * 50
    # One blank worker waits for each size of VM.
    sizes = {(it["vcpus"], it["memory_mib"]) for it in get("/v1/templates")}
    until(lambda: len(get("/v1/host")["blank_workers"]) == len(sizes))
    workers = [*get("/v1/sandboxes"), *full_pool()["members"], *get("/v1/host")["blank_workers"]]
    zygote, pids = main_pid("brood-zygote.service"), [worker["worker_pid"] for worker in workers]
    private = [identity for worker in workers for identity in check_jail(worker, zygote)]
    assert len(set(private)) == len(private)
    assert len({status_of(pid)["Uid"] for pid in pids}) == len(pids) == 50 + 4 + len(sizes)
    for kind in NAMESPACES:
        theirs = {os.readlink(f"/proc/{pid}/ns/{kind}") for pid in pids}
        assert len(theirs - {os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (1, zygote)}) == len(pids)


@pytest.mark.differs_on_nixos
def test_a_forbidden_system_call_ends_the_worker_and_is_named(sandbox):
    brood("exec", sandbox, "sh", "-c", "echo last words >/dev/console")
    until(lambda: "last words" in brood("logs", sandbox))
    # strace turns the worker's next `recvmsg` into a `getppid`, which is not on its list.
    pid = inspect(sandbox)["worker_pid"]
    tamper = ["strace", "-p", str(pid), "-o", "/dev/null", "-e", "inject=recvmsg:retval=0:syscall=getppid"]
    with subprocess.Popen(tamper, stderr=subprocess.PIPE) as tracer:
        assert b"attached" in tracer.stderr.readline()
        api("POST", f"/v1/sandboxes/{sandbox}/exec", {"argv": ["true"]})
    assert until(lambda: inspect(sandbox)["end_reason"]) == "seccomp stopped the worker at system call 110"
    assert (inspect(sandbox)["end_cause"], inspect(sandbox)["console_tail"]) == ("seccomp", "last words\r\n")


def test_every_thread_keeps_to_the_cpus_given_to_workers():
    with restarted_with(worker_cpus="0", blank_workers=0):
        pid = inspect(brood("create", "base", "--source", "restore"))["worker_pid"]
        statuses = [status_of(pid, task) for task in os.listdir(f"/proc/{pid}/task")]
        assert {it["Cpus_allowed_list"] for it in statuses if not it["Name"].startswith("kvm-")} == {"0"}
