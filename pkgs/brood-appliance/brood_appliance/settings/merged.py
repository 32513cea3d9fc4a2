"""The settings in force, out of what each source says."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from .text import Entry, Mistake
from .values import RULES

MAX_ENTRIES = 500
NETWORK = ("port", "bond", "vlan", "mtu", "address", "gateway")
DATA = ("data_disk", "mirror", "erase_data_disks")
# Half of one of these from one source, and half from another, would be what nobody wrote.
SUBJECTS = (NETWORK, DATA, ("certificate", "private_key"), ("install_disk", "reinstall"))
# These add up over the sources.
KEYS = ("ssh_key", "api_key")

Source = Iterable[Entry | Mistake]


@dataclass
class Settings:
    entries: list[Entry] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)

    def named(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.name == name]

    def all(self, name: str) -> list[str]:
        return [entry.value for entry in self.named(name)]

    def get(self, name: str) -> str | None:
        return next(iter(self.all(name)), None)

    def reject(self, entry: Entry, why: str) -> None:
        self.entries.remove(entry)
        self.mistakes.append(Mistake(entry.place, why, entry.name))

    def doubts(self, *names: str) -> list[Mistake]:
        """The mistakes that are in those settings, or may have been meant as one of them."""
        return [it for it in self.mistakes if it.name is None or it.name in names]


def merge(sources: Iterable[Source]) -> Settings:
    """On each subject, the first source that speaks of it wins."""
    settings = Settings()
    for source in sources:
        taken = {name for entry in settings.entries for name in subject_of(entry.name)} - set(KEYS)
        checked = check_source(source)
        settings.mistakes += checked.mistakes
        settings.entries += [entry for entry in checked.entries if entry.name not in taken]
    check_together(settings)
    return settings


def subject_of(name: str) -> tuple[str, ...]:
    return next((subject for subject in SUBJECTS if name in subject), (name,))


def check_source(source: Source) -> Settings:
    checked = Settings()
    for count, found in enumerate(split_lists(source)):
        if count == MAX_ENTRIES:
            checked.mistakes.append(Mistake(found.place, f"a source has at most {MAX_ENTRIES} settings"))
            break
        if isinstance(found, Entry):
            found = check_entry(found, is_repeated=bool(checked.named(found.name)))
        if isinstance(found, Entry):
            checked.entries.append(found)
        else:
            checked.mistakes.append(found)
    return checked


def split_lists(source: Source) -> Iterator[Entry | Mistake]:
    for found in source:
        if isinstance(found, Entry) and found.name in RULES and RULES[found.name].is_list:
            yield from (replace(found, value=word) for word in re.findall(r"[^\s,]+", found.value))
        else:
            yield found


def check_entry(entry: Entry, is_repeated: bool) -> Entry | Mistake:
    rule = RULES.get(entry.name)
    if rule is None:
        similar = difflib.get_close_matches(entry.name, RULES, n=1)
        hint = f"; did you mean {similar[0]}?" if similar else ""
        return Mistake(entry.place, f"there is no such setting{hint}")
    if is_repeated and not rule.repeats:
        return Mistake(entry.place, f"{entry.name} is already set further up", entry.name)
    try:
        return replace(entry, value=rule.check(entry.value))
    except ValueError:
        return Mistake(entry.place, f"{entry.name} must be {rule.expected}", entry.name)


def check_together(settings: Settings) -> None:
    ports = settings.named("port")
    if not settings.get("bond"):
        for extra in ports[1:]:
            settings.reject(extra, "several ports need a bond")
        if not ports:
            for vlan in settings.named("vlan"):
                settings.reject(vlan, "a vlan needs a port or a bond")

    if not settings.get("address"):
        for gateway in settings.named("gateway"):
            settings.reject(gateway, "a gateway needs an address")

    if not settings.get("api"):
        for domain in settings.named("api_domain"):
            settings.reject(domain, "a domain needs api = on")

    disks = settings.named("data_disk")
    if settings.get("mirror") != "yes":
        for extra in disks[1:]:
            settings.reject(extra, "several data disks need mirror = yes")
    elif len(disks) < 2:
        settings.reject(settings.named("mirror")[0], "a mirror needs two data_disk lines or more")

    seen: set[str] = set()
    for key in settings.named("api_key"):
        name_and_hash = key.value.split()[:2]
        if not seen.isdisjoint(name_and_hash):
            settings.reject(key, "another api_key has this name or this hash")
        seen.update(name_and_hash)
