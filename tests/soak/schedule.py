"""When each fault and each switch comes. The seed and the number of operations decide it."""

import itertools
import random
from dataclasses import dataclass
from enum import Enum


class Kind(Enum):
    DAEMON_KILL = "daemon kill"
    WORKER_KILL = "worker kill"
    FULL_DISK = "full disk"
    POWER_CUT = "power cut"
    TO_RELEASE = "switch to the release"
    TO_TODAY = "switch to today's build"


@dataclass(frozen=True)
class Event:
    # It comes when this many operations are done.
    after: int
    kind: Kind


FAULTS_IN_5000 = {Kind.DAEMON_KILL: 50, Kind.WORKER_KILL: 50, Kind.FULL_DISK: 10, Kind.POWER_CUT: 5}
RELEASE_SPELLS_IN_5000 = 5


def make_schedule(dice: random.Random, operations: int) -> list[Event]:
    def scaled(count: int) -> int:
        return max(1, round(count * operations / 5000))

    events = []
    # The first tenth makes a population for faults to strike.
    moments = set(range(operations // 10, operations))
    spells = scaled(RELEASE_SPELLS_IN_5000)
    borders = [operations * part // spells for part in range(spells + 1)]
    for first, last in itertools.pairwise(borders):
        # The release runs for a fifth of each part.
        length = (last - first) // 5
        start = dice.randrange(first + length, last - length)
        events += [Event(start, Kind.TO_RELEASE), Event(start + length, Kind.TO_TODAY)]
        moments -= set(range(start, start + length + 1))

    faults = [kind for kind, count in FAULTS_IN_5000.items() for _ in range(scaled(count))]
    events += map(Event, dice.sample(sorted(moments), len(faults)), faults)
    return sorted(events, key=lambda event: event.after)
