"""Takes the plan's waves in turn, and stops at the first failure."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from .commands import Failure, say
from .options import Options
from .plan import Step
from .update import Update

T = TypeVar("T")


def at_once(items: Sequence[T], work: Callable[[T], None]) -> list[tuple[T, Exception]]:
    """Lets every item's work end, and returns the failures."""
    errors: dict[int, Exception] = {}

    def attempt(index: int) -> None:
        try:
            work(items[index])
        except Exception as error:
            errors[index] = error

    # As daemons, so that an interrupt ends the roll-out and leaves the hosts to their guards.
    threads = [threading.Thread(target=attempt, args=[index], daemon=True) for index in range(len(items))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [(items[index], errors[index]) for index in sorted(errors)]


def roll_out(waves: list[list[Step]], options: Options) -> None:
    updated: list[Update] = []
    for wave in waves:
        updates = [Update(step, options) for step in wave]
        errors = dict(at_once(updates, Update.apply))
        updated += [update for update in updates if update.is_touched and update not in errors]
        if errors:
            raise Failure(recover(errors, updated, options))
    say(f"Updated {names(updated)}.")


def recover(errors: dict[Update, Exception], updated: list[Update], options: Options) -> str:
    """Rolls back, and returns the report."""
    for update, error in errors.items():
        update.say(f"failed: {error}")
    undone = [update for update in errors if update.is_touched]
    stuck = dict(at_once(undone, Update.roll_back))
    # One at a time, and only while that goes well: they are serving, and may be all that still does.
    while updated and not options.keep_updated and not any(update.passed for update in stuck):
        undone.append(updated.pop())
        stuck |= at_once(undone[-1:], Update.roll_back)

    report = [f"the roll-out stopped at {names(list(errors))}, for the reason above."]
    if back := [update for update in undone if update not in stuck]:
        report.append(f"Rolled back: {names(back)}.")
    if updated:
        report.append(f"Still updated: {names(updated)}.")
    report += [f"{update.name} needs your attention: {error}" for update, error in stuck.items()]
    return "\n".join(report)


def names(updates: list[Update]) -> str:
    return ", ".join(update.name for update in updates) or "nothing"
