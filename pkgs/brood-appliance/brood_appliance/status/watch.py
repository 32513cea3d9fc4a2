"""Keeps the consoles, the checks and the metrics up to date."""

import json
import os
import time
from dataclasses import asdict
from datetime import UTC, datetime

from .. import console, facts, places
from ..console import Console
from ..data import mirror
from ..system import exclusively, write_file
from . import checks, condition, metrics, screen, summary
from .checks import Check
from .condition import Condition
from .summary import Summary

INTERVAL_SECONDS = 10
CLEAR = "\x1b[H\x1b[J"


def publish() -> tuple[Condition, list[Check]]:
    """For `brood doctor` and the node exporter."""
    # Otherwise a slower look could overwrite a newer one.
    with exclusively("status"):
        found = condition.examine(facts.load())
        judged = checks.judge(found, datetime.now(UTC))
        write_file(places.RUNTIME / "checks.json", json.dumps([asdict(it) for it in judged]))
        write_file(places.RUNTIME / "metrics/appliance.prom", metrics.render(found))
    return found, judged


def print_status() -> None:
    found, judged = publish()
    print("\n".join(screen.render(summary.gather(facts.load(), found, judged))))


def watch(shows: bool) -> None:
    last_mirror = None
    shown = None
    consoles = console.open_all(echoes=False) if shows else []
    while True:
        found, judged = publish()
        if found.mirror != last_mirror:
            last_mirror = remember_mirror()
        if consoles:
            current = summary.gather(facts.load(), found, judged)
            for each in consoles:
                if each.is_screen or current != shown:
                    draw(each, current)
            shown = current
        # Somebody who has just attached to the serial port sees nothing, and presses Enter.
        if is_asked_again(consoles):
            shown = None


def remember_mirror() -> mirror.Health | None:
    # Under the lock, this cannot be a mirror that is still being made.
    with exclusively("data"):
        health = mirror.health()
        if health and places.DATA.is_mount():
            mirror.remember_whole_members(health)
            return health
    return None


def draw(target: Console, current: Summary) -> None:
    if target.is_screen:
        height = os.get_terminal_size(target.descriptor).lines or None
        target.write(CLEAR + "\n".join(screen.render(current, height)))
    else:
        target.write("\n\n" + "\n".join(screen.render(current)) + "\n")


def is_asked_again(consoles: list[Console]) -> bool:
    # Noise on a line must not keep the host busy.
    time.sleep(1)
    try:
        return console.read_line(consoles, INTERVAL_SECONDS - 1) is not None
    except EOFError:
        console.close_all(consoles)
        consoles[:] = console.open_all(echoes=False)
        return True
