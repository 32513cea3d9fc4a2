"""Which generations count as proven, and which one a host falls back to."""

import hashlib
import re

import pytest


class Host:
    """Does to the profiles and the menu what nixos-rebuild and NixOS's installer do."""

    def __init__(self, script, folder):
        self.script = script
        self.store, self.boot, self.profiles = (folder / name for name in ("store", "boot", "profiles"))
        self.entries = self.boot / "loader/entries"
        for path in (self.store, self.entries, self.profiles):
            path.mkdir(parents=True)
        self.machine_id = ""
        self.limit = 8
        self.running = "first"
        self.install("first")
        self.machine_id = "made at the first boot"

    def run(self, action, name, *arguments):
        command = (self.boot, self.profiles, action, self.store / name, *arguments)
        result = self.script("modules/appliance/boot-menu.sh", *command)
        assert (result.returncode, result.stderr) == (0, "")

    def generations(self):
        links = self.profiles.glob("system-*-link")
        return dict(sorted((int(link.name.split("-")[1]), link.readlink()) for link in links))

    def install(self, name):
        (self.store / name).mkdir(exist_ok=True)
        number = max(self.generations(), default=0) + 1
        (self.profiles / f"system-{number}-link").symlink_to(self.store / name)
        self.go_to(number)

    def go_to(self, number, action="switch", with_our_script=True):
        (self.profiles / "system").unlink(missing_ok=True)
        (self.profiles / "system").symlink_to(f"system-{number}-link")
        wanted = [("NixOS", *it) for it in self.generations().items()][-self.limit :]
        for link in self.profiles.glob("system-profiles/fallback-*-link"):
            wanted.append(("NixOS [fallback]", link.name.split("-")[1], link.readlink()))

        kept = set()
        for title, generation, system in wanted:
            text = f"title {title}\nversion {generation}\noptions init={system}/init\n{self.machine_id}"
            stem = f"nixos-{hashlib.sha256(text.encode()).hexdigest()}"
            entry = next(self.entries.glob(f"{stem}*"), self.entries / f"{stem}+2.conf")
            entry.write_text(text)
            kept.add(entry)
        for entry in set(self.entries.iterdir()) - kept:
            entry.unlink()
        (self.boot / "loader/loader.conf").write_text("timeout 3\ndefault nixos-*\n")
        name = self.generations()[number].name
        if with_our_script:
            self.run("installed", name, self.store / self.running, "2")
        if action == "switch":
            self.running = name

    def install_and_pass(self, name):
        self.install(name)
        self.run("passed", name)

    def entries_of(self, name):
        return [it for it in self.entries.iterdir() if f"/{name}/init" in it.read_text()]

    def tries(self, name):
        """Of each of its entries. One that has passed has none."""
        return {it.stem.partition("+")[2] for it in self.entries_of(name)}

    def fallback(self):
        """The loader, the menu and the garbage collector must agree on it."""
        default = re.search("^default (.*)", (self.boot / "loader/loader.conf").read_text(), re.M)[1]
        roots = [it.readlink().name for it in self.profiles.glob("system-profiles/fallback-*-link")]
        if default == "nixos-*":
            assert roots == []
            return None
        (name,) = roots
        assert self.entries / default in self.entries_of(name)
        # The loader's name for an entry has no tries in it.
        assert "+" not in default
        return name


@pytest.fixture
def host(script, tmp_path):
    return Host(script, tmp_path)


def test_the_first_switch_leaves_the_first_generation_proven(host):
    host.run("passed", "first")
    host.install("second")
    assert (host.tries("first"), host.tries("second"), host.fallback()) == ({""}, {"2"}, "first")


def test_a_generation_can_pass_after_its_entry_was_renamed(host):
    host.go_to(1)
    host.run("passed", "first")
    assert (host.tries("first"), host.fallback()) == ({""}, "first")


def test_with_nothing_proven_there_is_no_fallback(host):
    host.install("second")
    assert (host.tries("first"), host.fallback()) == ({"2"}, None)


def test_the_only_proven_generation_outlasts_pruning(host):
    host.limit = 2
    host.run("passed", "first")
    for name in ("second", "third", "fourth"):
        host.install(name)
    (host.profiles / "system-1-link").unlink()
    host.install("fifth")
    assert (host.tries("first"), host.fallback()) == ({""}, "first")

    host.run("passed", "fifth")
    assert (host.tries("first"), host.fallback()) == (set(), "fifth")


def delete_and_roll_back(host):
    """As the roll-out's guard does."""
    (host.profiles / "system-2-link").unlink()
    host.go_to(1)


@pytest.mark.parametrize(
    "go_back",
    [
        lambda host: host.go_to(1),
        lambda host: host.install("first"),
        delete_and_roll_back,
        lambda host: host.go_to(1, with_our_script=False),
    ],
)
def test_a_host_never_falls_back_to_what_the_operator_went_back_from(host, go_back):
    host.run("passed", "first")
    host.install_and_pass("regretted")
    go_back(host)
    host.install("third")
    assert (host.fallback(), host.tries("first")) == ("first", {""})
    assert "" not in host.tries("regretted")


def test_a_check_that_passes_late_does_not_undo_a_rollback(host):
    host.run("passed", "first")
    host.install("regretted")
    host.go_to(1, action="boot")
    host.run("passed", "regretted")
    assert (host.fallback(), host.tries("regretted")) == ("first", {"2"})


def test_going_back_to_an_untried_generation_leaves_the_proven_one_before_it(host):
    host.run("passed", "first")
    host.install("untried")
    host.install_and_pass("regretted")
    host.install_and_pass("regretted-too")
    host.go_to(2)
    assert (host.fallback(), host.tries("regretted"), host.tries("regretted-too")) == ("first", {"2"}, {"2"})


def test_choosing_a_failed_generation_again_gives_it_a_new_trial(host):
    host.run("passed", "first")
    host.install("failed")
    (entry,) = host.entries_of("failed")
    entry.rename(str(entry).replace("+2", "+0-2"))
    host.install("third")
    assert host.tries("failed") == {"0-2"}
    host.go_to(2)
    assert (host.tries("failed"), host.fallback()) == ({"2"}, "first")


def test_a_boot_that_could_not_be_judged_costs_no_try(host):
    host.run("passed", "first")
    host.install("waiting")
    (entry,) = host.entries_of("waiting")
    entry.rename(str(entry).replace("+2", "+0-2"))
    for name in ("first", "waiting"):
        host.run("postponed", name, "2")
    assert (host.tries("first"), host.tries("waiting")) == ({""}, {"2"})


def test_a_host_that_has_only_its_menu_takes_the_fallback_from_there(host):
    host.install("second")
    (entry,) = host.entries_of("second")
    entry.rename(str(entry).replace("+2", ""))
    host.install("third")
    assert host.fallback() == "second"
