"""Each fault gives an error that names its cause. conftest.py then checks that nothing is left."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from host import (
    IMAGES,
    STATE,
    api,
    attempt,
    brood,
    failure,
    full_pool,
    get,
    inspect,
    pool,
    restarted_with,
    systemctl,
    until,
)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def without_blank_workers(**changes):
    return restarted_with(blank_workers=0, **changes)


def test_unknown_names():
    for command in (("run", "nope", "true"), ("create", "nope"), ("pool", "set", "nope", "--hot", 1)):
        assert 'there is no template "nope"' in failure(*command)
    for command in ("inspect", "logs", "rm"):
        assert 'there is no sandbox "../x y?"' in failure(command, "../x y?")
    assert brood("rm", "-f", "absent") == ""
    assert "is not the name of an image" in failure("run", "./python:3.12", "true")
    assert "cannot open the image" in failure("run", "oci:/absent", "true")
    assert "cannot reach the daemon at /absent" in failure("--socket", "/absent", "ls")


def test_a_missing_command(tiny):
    assert "no command was given" in failure("run", "tiny")
    assert "absent: command not found" in failure("run", "tiny", "absent", status=127)


@pytest.mark.parametrize(
    ("transport", "name"),
    [
        ("oci", "tiny"),
        ("oci-archive", "tiny.oci.tar"),
        ("docker-archive", "tiny.docker.tar"),
        ("docker-archive", "tiny.docker.tar.gz"),
    ],
)
def test_a_truncated_image(tmp_path, transport, name):
    damaged = Path((shutil.copytree if transport == "oci" else shutil.copy)(IMAGES / name, tmp_path / name))
    truncate(max(damaged.glob("blobs/*/*"), key=os.path.getsize) if transport == "oci" else damaged)
    assert "truncated" in failure("template", "build", "damaged", "--image", f"{transport}:{damaged}")
    assert [template["name"] for template in get("/v1/templates")] == ["base"]


def test_a_worker_names_a_truncated_state_file(tiny):
    truncate(STATE / "snapshots" / tiny["id"] / "state")
    result = attempt("run", "tiny", "echo", "served")
    assert (result.returncode, result.stdout) == (0, b"served\n")
    for cause in (b"booted cold", b"snapshot is unusable", b"truncated", b"state"):
        assert cause in result.stderr


def test_a_snapshot_whose_guest_crashes_is_rebuilt(tiny):
    memory = STATE / "snapshots" / tiny["id"] / "memory"
    size = memory.stat().st_size
    os.truncate(memory, 0)
    os.truncate(memory, size)
    # As when a disk rots, which changes no file's time.
    os.utime(memory, (0, 0))
    assert b"snapshot is unusable" in attempt("run", "tiny", "true").stderr
    until(lambda: get("/v1/templates/tiny")["snapshot"])
    assert brood("run", "--source", "restore", "tiny", "echo", "again") == "again"


def test_a_snapshot_truncated_under_a_sandbox(tiny):
    sandbox = brood("create", "tiny")
    os.truncate(STATE / "snapshots" / tiny["id"] / "memory", 0)
    assert "snapshot is truncated" in failure("exec", sandbox, "true")


def test_a_kernel_that_panics_during_a_command(sandbox):
    crash = ("sh", "-c", "echo c >/proc/sysrq-trigger")
    cause = "the guest kernel panicked: sysrq triggered crash"
    assert cause in failure("run", "base", *crash)
    assert cause in failure("exec", sandbox, *crash)
    systemctl("restart", "brood.service")
    ended = inspect(sandbox)
    assert (ended["state"], ended["end_reason"], ended["worker_pid"]) == ("ended", cause, None)
    assert "Kernel panic" in brood("logs", sandbox)
    assert cause in failure("exec", sandbox, "true")


def test_a_kernel_that_panics_while_it_boots():
    # As PID 1, this program exits.
    with without_blank_workers(agent=f"{IMAGES}/hello"):
        cause = "the guest kernel panicked: Attempted to kill init"
        assert cause in failure("run", "base", "true")
        assert cause in failure("template", "build", "tiny", "--image", f"oci:{IMAGES}/tiny")
        brood("pool", "set", "base", "--hot", 1)
        assert cause in until(lambda: pool()["last_error"])
        assert [template["name"] for template in get("/v1/templates")] == ["base"]


def test_a_hostile_kernel_can_only_end_itself():
    with without_blank_workers(kernel=f"{IMAGES}/hostile-kernel"):
        assert failure("run", "base", "true").endswith(": the guest reset itself\n")


def test_a_kernel_that_is_not_one_or_is_missing():
    with without_blank_workers(kernel=f"{IMAGES}/tiny.oci.tar"):
        assert "not a whole, uncompressed ELF vmlinux" in failure("run", "base", "true")
    with restarted_with(kernel="/absent"):
        assert "the daemon cannot start: cannot read the guest kernel /absent" in failure(
            "run", "base", "true"
        )


def test_a_timeout_holds_when_the_guest_has_stopped(sandbox):
    os.kill(inspect(sandbox)["worker_pid"], signal.SIGSTOP)
    assert "the guest does not answer" in failure("exec", "--timeout", "1", sandbox, "true")


def test_a_host_without_usable_kvm():
    with without_blank_workers():
        hidden = Path("/dev/kvm").rename("/dev/kvm.hidden")
        try:
            cause = "this host has no usable KVM: cannot open /dev/kvm"
            assert cause in failure("run", "base", "true")
            assert cause in failure("template", "build", "tiny", "--image", f"oci:{IMAGES}/tiny")
            status, error = api("POST", "/v1/sandboxes", {"template": "base"})
            assert (status, error["code"]) == (503, "kvm_unusable")
            brood("pool", "set", "base", "--hot", 1)
            assert cause in until(lambda: json.loads(brood("pool", "ls", "--json"))[0]["last_error"])
        finally:
            hidden.rename("/dev/kvm")
        full_pool()
