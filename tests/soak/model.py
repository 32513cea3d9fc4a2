"""What the host has acknowledged, and so must give back. Nothing here talks to the host."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

KEYS = ("ann", "bob", "cat")
# The population is small so that operations meet each other's results often. A fork may go over this.
MAX_SANDBOXES = 8
# Every key has the same short names, and uses each again after a removal.
NAMES = ("one", "two")

T = TypeVar("T")


class NoSubject(Exception):
    """The operation has nothing to work on at present, and has changed nothing."""


def text_of(mark: int, lines: int = 400) -> str:
    """What a write puts in a file: more than one block, with no line like another write's."""
    return "".join(f"write {mark} line {line}\n" for line in range(lines))


@dataclass(frozen=True)
class Content:
    """What one sandbox holds at one moment."""

    # The write that its disk has, and the one that its memory has. A boot empties the memory.
    disk: int | None = None
    memory: int | None = None
    # How many writes its volume had.
    synced: int = 0


class Boot(Enum):
    """Whether a paused sandbox can come back only by `boot`, since its volume is newer than its memory."""

    NEEDLESS = "needless"
    NEEDED = "needed"
    # A fault cut its pause or resume, so the host may or may not be able to rule a change out.
    UNKNOWN = "unknown"


@dataclass
class Sandbox:
    id: str
    owner: str
    # It holds one of these. There are several only between a fault and the next read.
    contents: list[Content]
    # It is that volume's writer.
    volume: str | None = None
    paused: bool = False
    interrupted: bool = False
    boot: Boot = Boot.NEEDLESS
    # After a crash it is paused with one of these, or has ended if it may.
    fallbacks: list[Content] = field(default_factory=list)
    may_end: bool = True

    def keep(self) -> None:
        """Today's daemon has seen it paused, so no crash may take it further back."""
        self.fallbacks = list(self.contents)
        self.may_end = False


@dataclass
class Template:
    name: str
    owner: str
    content: Content


@dataclass
class Volume:
    name: str
    owner: str
    # The mark and the number of lines of each synced write.
    writes: list[tuple[int, int]] = field(default_factory=list)

    def text(self) -> str:
        return "".join(text_of(mark, lines) for mark, lines in self.writes)


@dataclass
class Model:
    dice: random.Random
    secrets: dict[str, str] = field(default_factory=dict)
    sandboxes: dict[str, Sandbox] = field(default_factory=dict)
    # These two go by the full name, NAME@KEY.
    templates: dict[str, Template] = field(default_factory=dict)
    volumes: dict[str, Volume] = field(default_factory=dict)
    runs_release: bool = False
    # While the release runs: the sandboxes and templates that were saved before, and so may have diffs that it refuses.
    beyond_release: set[str] = field(default_factory=set)
    last_mark: int = 0
    # How long the last call of each kind of change took, by which faults are aimed.
    call_seconds: dict[str, float] = field(default_factory=dict)

    def new_mark(self) -> int:
        self.last_mark += 1
        return self.last_mark

    def pick(self, choices: Iterable[T]) -> T:
        if not (listed := list(choices)):
            raise NoSubject
        return self.dice.choice(listed)

    def running(self) -> list[Sandbox]:
        return [each for each in self.sandboxes.values() if not each.paused]

    def paused(self) -> list[Sandbox]:
        return [each for each in self.sandboxes.values() if each.paused]

    def resumable(self) -> list[Sandbox]:
        return [each for each in self.paused() if each.id not in self.beyond_release]

    def usable_templates(self) -> list[Template]:
        return [each for each in self.templates.values() if each.name not in self.beyond_release]

    def copyable(self) -> list[Sandbox]:
        settled = (each for each in [*self.running(), *self.resumable()] if len(each.contents) == 1)
        return [each for each in settled if not each.volume and not each.interrupted]

    def idle_volumes(self) -> list[Volume]:
        held = {each.volume for each in self.sandboxes.values()}
        return [each for each in self.volumes.values() if each.name not in held]

    def owned_by(self, key: str) -> list[Sandbox]:
        return [each for each in self.sandboxes.values() if each.owner == key]

    def need_room(self) -> None:
        if len(self.sandboxes) >= MAX_SANDBOXES:
            raise NoSubject
