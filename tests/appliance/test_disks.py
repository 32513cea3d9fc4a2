"""Which disks are used, and which may be erased."""

from dataclasses import replace

import pytest
from brood_appliance import disks
from brood_appliance.data import choice
from brood_appliance.data.choice import Absent, Existing, Fresh
from brood_appliance.data.state import Location
from brood_appliance.disks import NEW, PLAIN, STORE, UNREADABLE, UNUSED, Disk, Partition
from brood_appliance.installer import choice as installer
from brood_appliance.installer import dialogue
from brood_appliance.installer.choice import Target
from brood_appliance.system import Refusal

IS_BLANK = Disk.is_blank


@pytest.fixture(autouse=True)
def _blank_without_partitions(monkeypatch):
    monkeypatch.setattr(Disk, "is_blank", lambda self: not self.partitions)


def disk(name, *labels, store="ours", mounted=()):
    path = f"/dev/{name}"
    partitions = [
        Partition(
            f"{path}{number}", path, number, 1 << 40, label, f"{name}-{number}", "linux_raid_member", store
        )
        for number, label in enumerate(labels, start=1)
    ]
    return Disk(path, 1 << 40, 512, "model", name.upper(), partitions, list(mounted))


def appliance(name, label, **options):
    return disk(name, "ESP", "primary", label, **options)


def holding(original, content):
    return replace(original, partitions=[replace(it, content=content) for it in original.partitions])


def system(label):
    return appliance("system", label, store="system's", mounted=["/"])


@pytest.fixture
def choose(settings_of):
    return lambda present, content="", location=None: choice.choose(present, location, settings_of(content))


def test_a_new_host_takes_its_own_partition_and_no_other_hosts(choose):
    present = [appliance("a", NEW), appliance("b", PLAIN), disk("c", STORE), system(NEW)]
    assert choose(present) == Fresh(present[-1].partition(3), [])


@pytest.mark.parametrize("label", [PLAIN, STORE])
def test_data_that_exists_is_kept_whatever_the_settings_say(choose, label):
    own = holding(appliance("system", label, mounted=["/"]), "xfs")
    found = choose([own, disk("a")], "data_disk = a\nerase_data_disks = yes\nencrypt = yes\noops")
    assert own.partition(3) in found.partitions


def test_named_disks_become_a_mirror_with_the_systems_own_partition(choose):
    present = [system(NEW), disk("a"), disk("b")]
    found = choose(present, "data_disk = /dev/b\ndata_disk = system\nmirror = yes")
    assert found == Fresh(present[0].partition(3), [present[2]])


def test_named_disks_with_data_are_taken_up_and_never_erased(choose):
    present = [system(NEW), disk("a", STORE), disk("b")]
    found = choose(present, "data_disk = a\ndata_disk = b\nmirror = yes\nerase_data_disks = yes")
    assert found == Existing(present[1].partitions)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("data_disk = photos", "erase_data_disks = yes"),
        ("data_disk = /dev/photos\nerase_data_disks = yes", "can change at each boot"),
        ("data_disk = host\nerase_data_disks = yes", "holds an appliance"),
        ("data_disk = absent", "no disk has that name"),
        ("data_disk = twin", "more than one disk"),
        ("data_disk = blank\ndata_disk = /dev/blank\nmirror = yes", "the same disk"),
        ("data_disk = one\ndata_disk = two\nmirror = yes", "different hosts"),
        ("data_disk = blank\ndata_disk = photos", "not made yet"),
        ("data_disc = blank", "not made yet"),
        ("encrypt = maybe", "not made yet"),
    ],
)
def test_nothing_is_made_in_doubt(choose, content, why):
    others = [disk("photos", "photos"), appliance("host", PLAIN), disk("blank"), disk("twin"), disk("twin")]
    with pytest.raises(Refusal, match=why):
        choose([system(NEW), *others, disk("one", STORE, store="1"), disk("two", STORE, store="2")], content)


def test_a_host_whose_data_is_elsewhere_never_starts_empty(choose):
    with pytest.raises(Refusal, match="on other disks"):
        choose([system(UNUSED)])
    with pytest.raises(Absent):
        choose([system(UNUSED), disk("b")], "data_disk = b", Location(["a-1"]))


def test_a_mirror_starts_without_one_disk_but_not_from_one_that_is_behind(choose):
    present = [system(UNUSED), disk("a", STORE)]
    assert choose(present, location=Location(["a-1", "b-1"])) == Existing(
        present[1].partitions, is_complete=False
    )
    with pytest.raises(Absent):
        choose(present, location=Location(["b-1"]))


def test_a_half_that_has_lost_its_header_is_left_out_and_never_taken_for_the_data(choose):
    damaged, sound = holding(disk("a", STORE), ""), disk("b", STORE)
    location = Location(["a-1", "b-1"])
    assert choose([system(UNUSED), damaged, sound], location=location).partitions == sound.partitions
    with pytest.raises(Refusal, match="damaged"):
        choose([system(UNUSED), damaged], location=location)


def test_after_a_reinstall_half_a_mirror_starts_only_if_it_alone_is_named(choose):
    own = disk("system", STORE, mounted=["/"])
    assert len(choose([own, disk("a", STORE)]).partitions) == 2
    assert choose([own], "data_disk = system") == Existing(own.partitions)
    for content in ("", "data_disk = blank", "data_disk = system\ndata_disk = a\nmirror = yes"):
        with pytest.raises(Absent):
            choose([own, disk("blank")], content)


def test_a_disk_that_gives_read_errors_is_not_blank_and_is_not_erased(choose, settings_of):
    # Its first page cannot be read.
    unreadable = "/proc/self/mem"
    assert not IS_BLANK(replace(disk("a"), path=unreadable))
    assert disks.read_partition(unreadable, "", 0).label == UNREADABLE
    with pytest.raises(Refusal, match="read errors"):
        choose([system(NEW), disk("a", UNREADABLE)], "data_disk = a\nerase_data_disks = yes")
    with pytest.raises(Refusal, match="READ ERRORS"):
        installer.from_settings(settings_of("install_disk = a"), [disk("a", UNREADABLE)])


CANDIDATES = [disk("blank"), disk("photos", "photos"), appliance("host", STORE), disk("store", STORE)]


@pytest.mark.parametrize(
    ("content", "index", "keeps_data"),
    [
        ("install_disk = /dev/blank", 0, False),
        ("install_disk = photos", 1, False),
        ("install_disk = blank\nreinstall = keep-data", 0, False),
        ("install_disk = host\nreinstall = keep-data again", 2, True),
        ("install_disk = host\nreinstall = erase-data", 2, False),
    ],
)
def test_the_installer_takes_the_disk_that_is_named(settings_of, content, index, keeps_data):
    assert installer.from_settings(settings_of(content), CANDIDATES) == Target(CANDIDATES[index], keeps_data)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("install_disk = absent", "no disk has that name"),
        ("install_disk = /dev/photos", "can be another disk"),
        ("install_disk = host", "keep-data or erase-data"),
        ("install_disk = store\nreinstall = keep-data", "set reinstall to erase-data"),
        ("install_disk = blank\nreinstal = keep-data", "have mistakes"),
    ],
)
def test_the_installer_erases_nothing_in_doubt(settings_of, content, why):
    with pytest.raises(Refusal, match=why):
        installer.from_settings(settings_of(content), CANDIDATES)


class Operator:
    def __init__(self, *answers):
        self.answers = iter(answers)

    def say(self, line=""):
        pass

    def ask(self, question):
        return next(self.answers)


@pytest.mark.parametrize(
    ("answers", "target"),
    [
        (["2", "erase"], Target(CANDIDATES[1], False)),
        (["3", "keep"], Target(CANDIDATES[2], True)),
        (["2", "keep"], None),
        (["2", "yes"], None),
        (["0"], None),
        ([""], None),
    ],
)
def test_at_the_console_only_the_whole_word_erases(answers, target):
    assert dialogue.ask_for_target(Operator(*answers), CANDIDATES) == target
