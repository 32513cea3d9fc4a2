"""A switch under load to the same source on another libc and guest kernel, and back.

It is done as a NixOS switch does it: new unit, new config, one restart. No format or protocol differs between the two
builds. test_release.py has the update from the released commit.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from host import (
    NEXT,
    api,
    background,
    brood,
    configure,
    full_pool,
    get,
    inspect,
    kernel_of,
    main_pid,
    pool,
    repeatedly,
    settings,
    sh,
    spawn,
    systemctl,
    units,
    until,
)


def program(pid):
    return Path(f"/proc/{pid}/exe").stat().st_size


@contextlib.contextmanager
def next_build():
    def start(unit):
        (line,) = (it for it in systemctl("cat", unit).splitlines() if it.startswith("ExecStart="))
        path, arguments = line.split(" ", 1)
        return f"[Service]\nExecStart=\nExecStart={NEXT}/bin/{Path(path).name} {arguments}\n"

    with units({f"{unit}.d/next.conf": start(unit) for unit in ("brood.service", "brood-zygote.service")}):
        configure(kernel=NEXT / "vmlinux")
        systemctl("restart", "brood.service")
        yield
    configure()
    systemctl("restart", "brood.service")


def await_rollover(zygote_size):
    for name in ("base", "tiny"):
        until(lambda name=name: not any(member["outdated"] for member in pool(name)["members"]))
    assert {program(member["worker_pid"]) for member in full_pool("tiny")["members"]} == {zygote_size}


def test_an_update_and_a_rollback_under_load_lose_nothing(hot_pool, tiny):
    def run():
        assert brood("run", "base", "echo", "served") == "served"

    def execute():
        assert sh(old, "cat /dev/shm/file") == "kept"

    def converse(line):
        talk.stdin.write(line)
        talk.stdin.flush()
        assert talk.stdout.readline() == line

    def wake_and_pause(line):
        brood("resume", sleeper)
        api("POST", f"/v1/sandboxes/{sleeper}/commands/{number}/stdin?close=false", f"{line}\n".encode())
        until(lambda: brood("logs", sleeper, number).endswith(line))
        brood("pause", sleeper)

    with settings():
        brood("pool", "set", "tiny", "--hot", 1, "--parked", 1)
        full_pool("tiny")
        old, first = brood("create", "base"), program(main_pid("brood-zygote.service"))
        first_kernel = kernel_of(old)
        sh(old, "echo kept >/dev/shm/file")
        before, sleeper = inspect(old), brood("create", "tiny")
        number = spawn(sleeper, "while read line; do echo $line; done", "-i")
        brood("pause", sleeper)
        with (
            background("run", "-i", "base", "cat", stdin=subprocess.PIPE) as talk,
            repeatedly(run, execute) as load,
            repeatedly(lambda: len(pool("tiny")["members"])) as idle,
        ):
            converse(b"before\n")
            with next_build():
                converse(b"updated\n")
                await_rollover((NEXT / "bin/brood-zygote").stat().st_size)
                assert os.readlink(f"/proc/{main_pid('brood.service')}/exe") == str(
                    NEXT.resolve() / "bin/brood-daemon"
                )
                wake_and_pause("updated")
                new = brood("create", "base")
                next_kernel = kernel_of(new)
                assert kernel_of(old) == first_kernel != next_kernel
                load.advance(4)
            converse(b"rolled back\n")
            await_rollover(first)
            wake_and_pause("rolled back")
            brood("rm", sleeper)
            latest = brood("create", "base")
            assert (kernel_of(new), kernel_of(latest)) == (next_kernel, first_kernel)
            load.advance(4)
        assert (talk.returncode, min(idle.results), inspect(old)) == (0, 2, before)
        until(lambda: {each["id"] for each in get("/v1/sandboxes")} == {old, new, latest})
