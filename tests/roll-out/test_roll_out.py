"""Whole roll-outs, and what each host has been through afterwards."""

import pytest

GATEWAY = {"isHost": False, "isGateway": True, "templates": []}


def test_each_host_passes_before_the_next_and_only_a_reboot_drains(fleet):
    hosts = [fleet.add("a", declared=GATEWAY), fleet.add("b"), fleet.add("c", kernel="next")]
    output = fleet.roll("--yes")
    assert fleet.events == [
        *["c copy", "c boot new", "c drain", "c booted new", "c sandbox base"],
        *["b copy", "b switch new", "b sandbox base"],
        *["a copy", "a switch new", "a haproxy"],
    ]
    assert all(host.rests_on(host.new) for host in hosts)
    assert output.index("root@a switch") < output.index("c: copying")

    before = fleet.events
    assert fleet.roll("--yes").count("up to date") == 3
    assert fleet.events == before


def test_addresses_and_names_reach_the_host_as_given_over_unshared_connections(fleet):
    fleet.add("a", declared={"address": "2001:db8::1"})
    fleet.add("b", declared={"address": "b.internal"})
    (fleet.folder / "addresses/b.internal").rename(fleet.folder / "addresses/b.example")
    fleet.environment["NIX_SSHOPTS"] = "-oControlPath=shared -p 2222"
    fleet.roll("--yes", "--target", "b=ops@b.example", "--template", "it's $HOME")

    assert {"a sandbox it's $HOME", "b sandbox it's $HOME"} <= set(fleet.events)
    connections = (fleet.folder / "connections").read_text().splitlines()
    assert all("-oControlPath=none -oControlPath=shared -p 2222" in line for line in connections)
    assert {line.split()[-1] for line in connections} == {
        "root@2001:db8::1",
        "root@[2001:db8::1]",
        "ops@b.example",
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("activation", "the following units failed"),
        ("daemon", "the daemon does not answer"),
        ("template", "python: no such image"),
        ("cold", "not ready within 1 s (see --health-timeout): pools are filling"),
        ("doctor", "cannot open /dev/kvm"),
        ("sandbox", "the guest did not boot"),
        ("no-templates", "it has no template base"),
        ("unreachable", "it has left the new system by itself"),
    ],
)
def test_a_canary_that_fails_goes_back_and_no_other_host_is_touched(fleet, fault, message):
    canary, other = fleet.add("a", fault), fleet.add("b")
    output = fleet.roll("--yes", *["--health-timeout=1s"] * (fault == "cold"), status=1)
    assert message in output and "Rolled back: a." in output
    assert canary.events == ["copy", "switch new", "switch old", "sandbox base"]
    assert canary.rests_on(canary.old)
    assert [path.name for path in canary.profile.parent.glob("*-link")] == ["system-1-link"]
    assert other.events == []


def test_a_host_goes_back_to_a_system_that_lacks_the_template_of_the_check(fleet):
    host = fleet.add("a", "sandbox")
    (host.old / "faults").mkdir()
    (host.old / "faults/no-templates").touch()
    assert "Rolled back: a." in fleet.roll("--yes", status=1)
    assert host.events == ["copy", "switch new", "switch old"]


def test_a_later_failure_takes_back_the_updated_hosts_too_latest_first(fleet):
    hosts = [fleet.add("a", kernel="next"), fleet.add("b"), fleet.add("c", "haproxy", declared=GATEWAY)]
    assert "Rolled back: c, b, a." in fleet.roll("--yes", status=1)
    assert fleet.events[fleet.events.index("c switch old") :] == [
        *["c switch old", "c haproxy"],
        *["b switch old", "b sandbox base"],
        *["a drain", "a boot old", "a booted old", "a sandbox base"],
    ]
    assert all(host.rests_on(host.old) for host in hosts)


def test_a_batch_is_seen_through_and_updated_hosts_can_be_kept(fleet):
    a, b, c, d = fleet.add("a"), fleet.add("b", "sandbox"), fleet.add("c"), fleet.add("d")
    output = fleet.roll("--yes", "--batch=2", "--keep-updated", status=1)
    assert "Rolled back: b.\nStill updated: a, c." in output
    assert a.rests_on(a.new) and b.rests_on(b.old) and c.rests_on(c.new)
    assert d.events == []


@pytest.mark.parametrize(
    ("fault", "then"),
    [
        ("sandbox", ["booted new", "boot old", "booted old"]),
        ("unreachable", ["booted new", "boot old", "booted old"]),
        ("panic", ["booted old", "boot old"]),
    ],
)
def test_a_failure_after_a_reboot_ends_on_the_old_kernel(fleet, fault, then):
    host = fleet.add("a", fault, kernel="next")
    assert "Rolled back: a." in fleet.roll("--yes", "--boot-timeout=3m", status=1)
    assert host.events == ["copy", "boot new", "drain", *then, "sandbox base"]
    assert host.rests_on(host.old)


def test_a_kernel_that_was_switched_to_by_hand_is_not_the_way_back(fleet):
    host = fleet.add("a", "sandbox", kernel="next")
    host.activate(host.new)
    assert "Rolled back: a." in fleet.roll("--yes", status=1)
    assert host.events[-3:] == ["boot old", "booted old", "sandbox base"]
    assert host.rests_on(host.old)


def test_a_host_that_cannot_drain_is_not_rebooted(fleet):
    host = fleet.add("a", old={"faults": ["busy"]}, kernel="next")
    assert "could not be paused" in fleet.roll("--yes", status=1)
    assert host.events == ["copy", "boot new", "drain", "boot old", "undrain", "sandbox base"]
    assert host.rests_on(host.old)


def test_nor_is_it_rebooted_to_take_back_an_update_that_works(fleet):
    host = fleet.add("a", "busy", kernel="next")
    fleet.add("b", "sandbox")
    assert "a needs your attention: `brood drain` failed" in fleet.roll("--yes", status=1)
    assert host.events[-2:] == ["drain", "undrain"]
    assert host.rests_on(host.new)


def test_an_operators_drain_is_never_ended(fleet):
    before, during = fleet.add("a", kernel="next"), fleet.add("b", kernel="next")
    before.write("run/draining")
    during.write("on-copy", 'touch "$BROOD_ROLL_OUT_ROOT/run/draining"')
    assert "the canary, a, is draining" in fleet.roll("--yes", "--canary=a", status=1)
    output = fleet.roll("--yes")
    assert "a root@a left alone" in output and "b: left alone" in output
    assert fleet.events == ["b copy"]


def test_a_host_that_changed_since_the_plan_is_left_as_it_is(fleet):
    host, other = fleet.add("a"), fleet.system("a-other")
    host.write("on-copy", f"'{other}/bin/switch-to-configuration' switch")
    assert "changed since the plan" in fleet.roll("--yes", status=1)
    assert host.events == ["copy", "switch other"]


def test_no_switch_is_made_without_a_guard(fleet):
    host = fleet.add("a")
    host.write("no-timers")
    assert "arming its guard failed" in fleet.roll("--yes", status=1)
    assert host.events == ["copy"]
    assert host.rests_on(host.old)


def test_an_update_can_cure_a_daemon_that_does_not_answer(fleet):
    host = fleet.add("a", old={"faults": ["daemon"]})
    fleet.roll("--yes")
    assert host.rests_on(host.new)


@pytest.mark.parametrize(("fault", "message"), [("activation", "activating"), ("sandbox", "it is back on")])
def test_a_rollback_that_fails_is_not_called_one(fleet, fault, message):
    fleet.add("a", "doctor", old={"faults": [fault]})
    output = fleet.roll("--yes", status=1)
    assert f"a needs your attention: {message}" in output
    assert "Rolled back" not in output


def test_a_host_that_never_answers_again_is_named_and_the_others_still_go_back(fleet):
    first, lost = fleet.add("a"), fleet.add("b", "unplug")
    output = fleet.roll("--yes", "--revert-after=1s", "--switch-timeout=4s", status=1)
    assert "Rolled back: a.\nb needs your attention: it did not answer" in output
    assert first.rests_on(first.old) and lost.rests_on(lost.old)
