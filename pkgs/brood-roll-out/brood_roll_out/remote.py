"""Reaching a host: ssh, which runs host.sh there, and Nix's tools."""

import os
import shlex
from pathlib import Path

from .commands import CommandFailed, Failure, run

SCRIPT = Path(__file__).with_name("host.sh").read_text()
COPY_SECONDS = 2 * 3600

Facts = dict[str, str]


class Unreachable(Failure):
    pass


def ssh_options() -> list[str]:
    """ssh keeps the first value that it is given, so the operator can override all but the first two."""
    # A shared connection would outlive a broken sshd or firewall, and so prove nothing.
    fixed = ["-oControlMaster=no", "-oControlPath=none"]
    defaults = ["-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=10"]
    return [*fixed, *shlex.split(os.environ.get("NIX_SSHOPTS", "")), *defaults]


def parse_facts(text: str) -> Facts:
    return dict(line.split("=", 1) for line in text.splitlines() if "=" in line)


def describe(system: str) -> Facts:
    """Describes a system in this machine's store, as a host describes its own."""
    return parse_facts(run(f"reading {system}", ["bash", "-s", "describe", system], 60, stdin=SCRIPT))


class Remote:
    def __init__(self, target: str) -> None:
        user, _, address = target.partition("@")
        address = address.strip("[]")
        self.needs_sudo = user != "root"
        self.for_ssh = f"{user}@{address}"
        # Nix puts it into a URL.
        self.for_nix = f"{user}@[{address}]" if ":" in address else self.for_ssh

    def call(self, what: str, *arguments: str, seconds: float = 90) -> str:
        """Runs host.sh over a new connection."""
        sudo = ["sudo", "--non-interactive"] if self.needs_sudo else []
        line = shlex.join([*sudo, "bash", "-s", *arguments])
        try:
            return run(what, ["ssh", *ssh_options(), "--", self.for_ssh, line], seconds, stdin=SCRIPT)
        except CommandFailed as error:
            if error.status == 255:
                raise Unreachable(f"no contact with {self.for_ssh}: {error}") from None
            raise

    def facts(self) -> Facts:
        return parse_facts(self.call("reading its state", "facts"))

    def progress(self) -> Facts:
        """The few facts that an update changes."""
        return parse_facts(self.call("reading its state", "progress"))

    def copy(self, system: str) -> None:
        self.nix_tool(["nix-copy-closure", "--to", self.for_nix, system], COPY_SECONDS)

    def rebuild(self, action: str, system: str, seconds: float) -> None:
        # By its path, so that the host gets what was planned even if the flake has been edited since.
        command = ["nixos-rebuild", action, "--no-reexec", "--store-path", system]
        sudo = ["--sudo"] if self.needs_sudo else []
        self.nix_tool([*command, "--target-host", self.for_nix, *sudo], seconds)

    def nix_tool(self, command: list[str], seconds: float) -> None:
        run(command[0], command, seconds, env=os.environ | {"NIX_SSHOPTS": shlex.join(ssh_options())})
