"""A host that nobody comes back to, as when the operator's machine dies."""

import pytest

LEASE, ACTIVATION, BOOT = 120, 900, 600


def arm(host, run="run"):
    return host.script("arm", run, LEASE, ACTIVATION, BOOT, "switch", host.new, host.old, host.old)


@pytest.fixture
def host(fleet):
    host = fleet.add("a")
    # The guard must do without the new system's programs.
    (host.new / "sw").unlink()
    assert arm(host).returncode == 0
    return host


def test_it_goes_back_a_lease_after_the_last_contact(host):
    host.activate(host.new)
    host.wait(LEASE - 1)
    assert host.script("as", "run", ":").returncode == 0
    host.wait(LEASE - 1)
    assert host.script("facts").returncode == 0
    assert host.events == ["switch new"]
    host.wait(1)
    assert host.rests_on(host.old)
    assert "went back by itself" in host.script("as", "run", "disarm").stderr


def test_a_confirmed_update_stays(host):
    host.activate(host.new)
    assert host.script("as", "run", "disarm").returncode == 0
    host.wait(ACTIVATION)
    assert host.rests_on(host.new)


def test_it_waits_for_a_slow_activation_and_then_a_whole_lease(host):
    host.wait(2 * LEASE)
    host.activate(host.new)
    host.write("run/activating")
    host.wait(2 * LEASE)
    (host.root / "run/activating").unlink()
    host.wait(LEASE - 1)
    assert host.events == ["switch new"]
    host.wait(1)
    assert host.rests_on(host.old)


def test_it_stops_an_activation_that_hangs(host):
    host.activate(host.new)
    host.write("run/activating")
    host.wait(ACTIVATION)
    assert not (host.root / "run/activating").exists()
    assert host.rests_on(host.old)


def test_it_waits_for_a_command_of_the_roll_out(host):
    host.activate(host.new)
    assert host.script("as", "run", "machine", "pass", 2 * LEASE).returncode == 0
    host.wait(1)
    assert host.events == ["switch new"] and host.is_guarded


def test_it_outlives_a_crash(host):
    host.activate(host.new)
    host.run("machine", "boot", check=True)
    host.wait(BOOT - 1)
    assert host.events == ["switch new", "booted new"]
    host.wait(1)
    assert (host.root / "rebooting").exists()
    host.run("machine", "boot", check=True)
    assert host.rests_on(host.old)


def test_it_does_not_undo_what_someone_else_has_activated(fleet, host):
    host.activate(host.new)
    host.activate(other := fleet.system("other"))
    host.wait(ACTIVATION)
    assert host.rests_on(other)


def test_it_goes_back_to_a_system_that_has_lost_its_generation(host):
    host.activate(host.new)
    host.profile.with_name("system-1-link").unlink()
    host.wait(LEASE)
    assert host.rests_on(host.old)


def test_a_second_roll_out_can_neither_replace_nor_confirm_it(host):
    assert "another roll-out" in arm(host, "second").stderr
    assert host.script("as", "second", "disarm").returncode == 1
    assert host.is_guarded
