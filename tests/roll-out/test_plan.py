"""What the roll-out says that it will do, and what it refuses before it changes anything."""

import os
import shutil

import pytest

GATEWAY = {"isHost": False, "isGateway": True, "templates": []}
UNITS = "etc/systemd/system"


def workers(build, rest=""):
    text = f"# {build}\nExecStart=/nix/store/{build * 32}-brood-{build}/bin/brood-zygote hold\n{rest}"
    return {f"{UNITS}/brood-workers.service": text}


def test_it_says_which_hosts_need_a_reboot_and_why(fleet):
    socket = {f"{UNITS}/brood.socket": "SocketMode=0660"}
    override = {f"{UNITS}/brood.socket.d/overrides.conf": "Backlog=9"}
    inhibited = {"switch-inhibitors": '{\n"dbus": "broker"\n}'}
    # Each host's old files, what its new system has, and what it needs.
    cases = {
        "a": ({}, {"kernel": "next"}, "reboot (kernel)"),
        "b": ({}, {"initrd": "next", "kernel_modules": "next"}, "reboot (initrd, kernel-modules)"),
        "c": ({}, {"files": {"kernel-params": "quiet nosmt"}}, "reboot (kernel-params)"),
        "d": (socket, {"files": socket | override}, "reboot (brood.socket)"),
        "e": (workers("a"), {"files": workers("b", "TasksMax=9")}, "reboot (brood-workers.service)"),
        "f": (workers("a"), {"files": workers("b")}, "switch"),
        "g": ({}, {"files": socket | inhibited}, "switch"),
        "h": ({"switch-inhibitors": '{"dbus": "dbus"}'}, {"files": inhibited}, "reboot (dbus)"),
    }
    for name, (old, new, _) in cases.items():
        fleet.add(name, old={"files": old}, **new)

    lines = fleet.roll("--dry-run").splitlines()
    for name, (_, _, needs) in cases.items():
        assert any(line.endswith(f" {name} root@{name} {needs}") for line in lines), name
    assert fleet.events == []


def test_a_host_is_up_to_date_only_if_it_has_booted_its_kernel_and_would_boot_it_again(fleet):
    done, unbooted, tested = fleet.add("a"), fleet.add("b", kernel="next"), fleet.add("c")
    done.activate(done.new)
    unbooted.activate(unbooted.new)
    tested.run(tested.new / "bin/switch-to-configuration", "switch", check=True)
    assert "canary b root@b reboot (kernel)\n2 c root@c switch\n- a root@a up to date" in fleet.roll(
        "--dry-run"
    )


def test_the_canary_goes_alone_and_gateways_go_last_and_alone(fleet):
    fleet.add("a", declared=GATEWAY, kernel="next")
    fleet.add("b", declared={"isGateway": True})
    for name in "cdef":
        fleet.add(name)
    fleet.declare("laptop", None)

    def turns(*flags):
        rows = fleet.roll("--dry-run", "--batch=2", *flags).partition("NEEDS\n")[2].splitlines()
        return ", ".join(" ".join(row.split()[:2]) for row in rows)

    assert turns() == "canary c, 2 d, 2 e, 3 f, 4 a, 5 b"
    assert turns("f", "--canary=e", "e", "a") == "canary e, 2 f, 3 a"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["z"], 1, "has no z; it has a, bare, laptop"),
        (["--target", "z=root@z"], 1, "has no z"),
        (["laptop"], 1, "neither a brood host nor a gateway"),
        (["bare"], 1, "name one with --template"),
        (["a", "--canary", "bare"], 1, "not among the machines to update"),
        (["a"], 1, "pass --yes"),
        (["--flake", ".#a"], 1, "give the flake alone"),
        (["--target", "a=-v"], 2, "is not NAME=USER@ADDRESS"),
        (["--batch", "0"], 2, "from 1 up"),
        (["--drain-timeout", "10"], 2, "such as 90s"),
    ],
)
def test_a_mistake_is_named(fleet, arguments, status, message):
    fleet.add("a")
    fleet.add("bare", declared={"templates": []})
    fleet.declare("laptop", None)
    assert message in fleet.roll(*arguments, status=status)
    assert fleet.events == []


def test_it_asks_on_a_terminal(fleet):
    host = fleet.add("a")
    ours, theirs = os.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs) as terminal:
        keyboard.write(b"\n")
        assert "a root@a switch\n\nGo ahead?" in fleet.roll(stdin=terminal, status=1)
        assert fleet.events == []
        keyboard.write(b"y\n")
        fleet.roll(stdin=terminal)
    assert host.rests_on(host.new)


def test_no_host_changes_unless_every_system_builds(fleet):
    fleet.add("a")
    shutil.rmtree(fleet.add("b").new)
    assert "building b failed" in fleet.roll("--yes", status=1)
    assert fleet.events == []


def test_no_host_changes_unless_every_host_answers_and_is_free(fleet):
    fleet.add("a")
    fleet.add("b").write("unplugged")
    fleet.add("c").write("var/lib/brood-roll-out/run", "other")
    output = fleet.roll("--yes", status=1)
    assert "b: no contact with root@b" in output
    assert "c: another roll-out guards it" in output
    assert fleet.events == []
