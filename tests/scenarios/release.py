"""Switches the host between the released commit and today's build, as a NixOS switch does.

A switch changes the units' programs, the agent in the configuration and the CLI on the path, and restarts the
services. Workers outlive it, so each build meets the other's.
"""

import contextlib
import os
from pathlib import Path

from host import CONFIG, ORIGINAL_CONFIG, configure, get, main_pid, systemctl, until

RELEASE = Path("/images/release")
PROGRAMS = {
    "brood.service": "brood-daemon",
    "brood-zygote.service": "brood-zygote",
    "brood-net.service": "brood-net",
}
PATH_PREFIX = f"{RELEASE}/bin:"
IP_FORWARD = Path("/proc/sys/net/ipv4/ip_forward")


def drop_in_path(unit):
    return Path("/run/systemd/system", f"{unit}.d", "release.conf")


def drop_in(unit):
    """Replaces the unit's commands with the release's own, whose arguments may differ from today's."""
    lines = (RELEASE / "units" / unit).read_text().splitlines()
    commands = [line.replace("/usr/bin/", f"{RELEASE}/bin/") for line in lines if line.startswith("Exec")]
    return "\n".join(["[Service]", "ExecStartPre=", "ExecStart=", "ExecReload=", *commands, ""])


def runs(pid, program):
    """It compares files, since the link's text is wrong for a jailed worker."""
    return Path(f"/proc/{pid}/exe").samefile(program)


def restart_from(folder):
    systemctl("daemon-reload")
    # The zygote exits with its daemon, and the next daemon starts another through its socket.
    systemctl("restart", "brood-net.service", "brood.service")
    get("/v1/host")
    for unit, program in PROGRAMS.items():
        until(lambda unit=unit, program=program: runs(main_pid(unit), folder / program))


def switch_to_release():
    for unit in PROGRAMS:
        drop_in_path(unit).parent.mkdir(exist_ok=True)
        drop_in_path(unit).write_text(drop_in(unit))
    configure(agent=RELEASE / "bin/brood-agent")
    os.environ["PATH"] = PATH_PREFIX + os.environ["PATH"]
    restart_from(RELEASE / "bin")


def switch_to_today():
    for unit in PROGRAMS:
        drop_in_path(unit).unlink()
    ORIGINAL_CONFIG.rename(CONFIG)
    os.environ["PATH"] = os.environ["PATH"].removeprefix(PATH_PREFIX)
    # The upgrade step in CHANGELOG.md for a host that must not route, since the release has turned this on.
    IP_FORWARD.write_text("0")
    restart_from(Path("/usr/bin"))


@contextlib.contextmanager
def released_host():
    """Runs the release for a while, and then updates to today's build."""
    try:
        switch_to_release()
        yield
    finally:
        switch_to_today()


@contextlib.contextmanager
def released_cli():
    """Makes `brood` the release's for a while, as on a client that has not been updated."""
    path = os.environ["PATH"]
    try:
        os.environ["PATH"] = PATH_PREFIX + path
        yield
    finally:
        os.environ["PATH"] = path
