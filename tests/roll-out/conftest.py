"""A fleet of folders. The roll-out and its host.sh run for real, over the programs in stand-ins/."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "pkgs/brood-roll-out"
STAND_INS = Path(__file__).with_name("stand-ins")
OPERATOR_PROGRAMS = ["nix", "nix-copy-closure", "nixos-rebuild", "ssh"]
HOST_PROGRAMS = ["brood", "machine", "nix-env", "sudo", "sync", "systemctl", "systemd-run"]
# The PATH has nothing else, so no test can reach a real ssh or systemd.
REAL_PROGRAMS = "bash cat cp cut env flock ln mkdir readlink rm sed sha256sum sort tail tee timeout touch tr"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class Host:
    def __init__(self, fleet, name, old, new):
        self.fleet, self.name, self.old, self.new = fleet, name, old, new
        self.root = fleet.folder / "hosts" / name
        self.profile = self.root / "nix/var/nix/profiles/system"
        self.write("name", name)
        self.write("proc/uptime", "1000.00 0.00\n")
        self.write("proc/sys/kernel/random/boot_id", "first")
        (self.root / "run/timers").mkdir(parents=True)
        for path in ["run/booted-system", "run/current-system", "boot-entry", f"{self.profile}-1-link"]:
            link(self.root / path, old)
        link(self.profile, "system-1-link")

    def write(self, path, text=""):
        write(self.root / path, text)

    def run(self, *command, **options):
        environment = self.fleet.environment | {"BROOD_ROLL_OUT_ROOT": str(self.root)}
        environment["PATH"] = f"{self.fleet.folder}/host-bin:{environment['PATH']}"
        command = list(map(str, command))
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, **options)

    def script(self, *arguments):
        return self.run("bash", "-s", *arguments, input=(SOURCE / "brood_roll_out/host.sh").read_text())

    def activate(self, system, how="switch"):
        self.run("nix-env", "--profile", self.profile, "--set", system, check=True)
        self.run(system / "bin/switch-to-configuration", how, check=True)

    def wait(self, seconds):
        self.run("machine", "pass", seconds, check=True)

    @property
    def events(self):
        prefix = f"{self.name} "
        return [event.removeprefix(prefix) for event in self.fleet.events if event.startswith(prefix)]

    @property
    def is_guarded(self):
        places = ["run/timers/*", "etc/systemd/system.control/**/brood*", "nix/var/nix/gcroots/*"]
        return any(any(self.root.glob(place)) for place in places)

    def rests_on(self, system):
        """It runs the system, would boot it, and has nothing of a roll-out left on it."""
        paths = [self.root / "run/current-system", self.profile, self.root / "boot-entry"]
        return {path.resolve() for path in paths} == {system} and not self.is_guarded


class Fleet:
    def __init__(self, folder, programs):
        self.folder = folder
        self.names = []
        link(folder / "host-bin", programs / "host")
        link(folder / "sw/bin", programs / "previous")
        write(folder / "events")
        self.environment = {
            "FLEET": str(folder),
            "PATH": f"{programs}/operator",
            "PYTHONPATH": str(SOURCE),
            "PYTHONPYCACHEPREFIX": str(programs / "cache"),
            "TMPDIR": str(folder),
        }

    def system(self, name, faults=(), files=None, **parts):
        """`parts` names the kernel, initrd or kernel_modules that it has instead of the usual ones."""
        system = self.folder / "store" / name
        for part in ["kernel", "initrd", "kernel_modules"]:
            target = self.folder / "store" / f"{part}-{parts.get(part, 'usual')}"
            write(target)
            link(system / part.replace("_", "-"), target)
        for path, text in ({"kernel-params": "quiet"} | (files or {})).items():
            write(system / path, text)
        for fault in faults:
            write(system / "faults" / fault)
        link(system / "bin/switch-to-configuration", STAND_INS / "host.sh")
        link(system / "sw", self.folder / "sw")
        return system

    def declare(self, name, answer):
        self.names.append(name)
        write(self.folder / "flake/answer", json.dumps(sorted(self.names)))
        write(self.folder / f"flake/answer.{name}.config", json.dumps(answer))

    def add(self, name, *faults, old=None, declared=None, **changes):
        """A host whose next system has these faults and changes. `old` describes the one that it runs."""
        previous = self.system(f"{name}-old", **(old or {}))
        host = Host(self, name, previous, self.system(f"{name}-new", faults, **changes))
        usual = {"isHost": True, "isGateway": False, "address": None, "templates": ["base", "python"]}
        answer = usual | {"derivation": f"{host.new}.drv"} | (declared or {})
        self.declare(name, answer)
        link(self.folder / "addresses" / (answer["address"] or name), host.root)
        return host

    def roll(self, *arguments, status=0, stdin=subprocess.DEVNULL):
        """Returns all that it printed, with single spaces."""
        result = subprocess.run(
            [sys.executable, "-S", "-m", "brood_roll_out", *arguments],
            env=self.environment,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert result.returncode == status and "Traceback" not in result.stdout, result.stdout
        return "\n".join(" ".join(line.split()) for line in result.stdout.splitlines())

    @property
    def events(self):
        return (self.folder / "events").read_text().splitlines()


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for name in REAL_PROGRAMS.split():
        for place in ["operator", "previous"]:
            link(folder / place / name, shutil.which(name))
    for name in OPERATOR_PROGRAMS:
        link(folder / "operator" / name, STAND_INS / "operator.sh")
    for name in HOST_PROGRAMS:
        for place in ["host", "previous"]:
            link(folder / place / name, STAND_INS / "host.sh")
    return folder


@pytest.fixture
def fleet(tmp_path, programs):
    return Fleet(tmp_path, programs)
