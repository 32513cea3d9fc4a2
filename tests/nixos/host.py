"""Goes before each test script, after runner.nix has set EMULATED."""

import json
import shlex
import time
from contextlib import contextmanager

# It only ends a test that would otherwise hang.
PATIENCE = 1800 if EMULATED else 600


def boot(*machines):
    """The driver allows a boot 300 s, which is too little under emulation."""
    for machine in machines:
        machine.start()
    for machine in machines:
        wait_for_console(machine, "Started backdoor.service")
        machine.wait_for_unit("multi-user.target")


def wait_for_console(machine, text):
    """The driver's own wait reads one line a second, and keeps a core busy."""
    eventually(lambda: text in machine.get_console_log(), f"the console shows {text!r}")


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(2 if EMULATED else 0.5)


class Host:
    """A host with brood. `succeed` runs a shell command there as root, and returns its output."""

    def __init__(self, succeed):
        self.succeed = succeed

    def sh(self, command):
        # The driver's shell reads its commands from the same standard input.
        return self.succeed(f"{{ {command}; }} </dev/null").strip()

    def brood(self, arguments):
        return json.loads(self.sh(f"brood {arguments} --json"))

    def scenarios(self, *files):
        paths = " ".join(f"scenarios/{file}" for file in files or [""])
        selection = "-m differs_on_nixos" if EMULATED else ""
        # `base` is a small one here. The test `image` runs that file against the appliance's own.
        selection += " --ignore scenarios/test_base.py"
        self.sh(f"brood-with-base python3 -m pytest -p no:cacheprovider -v {selection} {paths} >&2")

    def pid(self, unit):
        return int(self.sh(f"systemctl show --value -p MainPID {unit}"))

    def templates(self):
        return {each["name"]: each for each in self.brood("template ls")}

    def full_pool(self, template, hot, parked=0):
        """Waits for that many members, none of them from before an update, and returns their ids."""
        ids = set()

        def is_full():
            for pool in self.brood("pool ls"):
                current = not any(member["outdated"] for member in pool["members"])
                if current and (pool["template"], pool["hot"], pool["parked"]) == (template, hot, parked):
                    ids.update(member["id"] for member in pool["members"])
                    return True
            return False

        eventually(is_full, f"{template} has {hot} hot and {parked} parked members")
        return ids

    def switch(self, specialisation=None):
        """To a specialisation, or back to the system that was booted."""
        below = f"specialisation/{specialisation}/" if specialisation else ""
        self.sh(f"/run/booted-system/{below}bin/switch-to-configuration test >&2")

    def start(self, unit, script):
        """Runs a script in the background, with its output in /run/UNIT.out."""
        self.sh(
            f"systemd-run --unit={unit} --remain-after-exit --setenv=PATH --expand-environment=no"
            f" -p StandardOutput=truncate:/run/{unit}.out -p StandardError=journal"
            f" /bin/sh -ec {shlex.quote(script)}"
        )
        eventually(lambda: self.sh(f"cat /run/{unit}.out || true"), f"{unit} prints something")

    def finish(self, unit):
        """The lines that it printed, once it has succeeded."""

        def state():
            return self.sh(f"systemctl show --value -p SubState {unit}")

        eventually(lambda: state() != "running", f"{unit} ends")
        assert state() == "exited", self.sh(f"journalctl -u {unit}")
        self.sh(f"systemctl stop {unit}")
        return self.sh(f"cat /run/{unit}.out && rm /run/{unit}.out").splitlines()

    @contextmanager
    def repeating(self, unit, command):
        """Repeats a command that must never fail. Afterwards the list holds all that it printed."""
        lines = []
        self.start(unit, f"until [ -e /run/{unit}.stop ]; do {command}; done; rm /run/{unit}.stop")
        yield lines
        self.sh(f"touch /run/{unit}.stop")
        lines += self.finish(unit)

    @contextmanager
    def undisturbed(self, template):
        """Requests keep arriving and a command keeps running meanwhile, and none may notice."""
        sandbox = self.sh(f"brood create {template}")
        waiter = "echo before; until [ -e /go ]; do sleep 0.2; done; echo after"
        self.start("waiter", f"brood exec {sandbox} -- sh -c {shlex.quote(waiter)}")
        with self.repeating("requests", f"brood run {template} -- echo served") as answers:
            yield sandbox
        assert set(answers) == {"served"}, answers
        self.sh(f"brood exec {sandbox} -- touch /go")
        assert self.finish("waiter") == ["before", "after"]
        self.sh(f"brood rm {sandbox}")
