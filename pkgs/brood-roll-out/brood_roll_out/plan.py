"""What each machine needs, and in which order. Nothing here runs a command."""

import json
from dataclasses import dataclass
from enum import Enum

from .commands import Failure
from .flake import Machine
from .remote import Facts

INHIBITORS = "switch-inhibitors"


class Action(Enum):
    NOTHING = "up to date"
    # A draining host cannot run the check's sandbox, and a reboot would end its drain.
    SKIP = "left alone, since it is draining"
    SWITCH = "switch"
    REBOOT = "reboot"


@dataclass(frozen=True)
class Step:
    machine: Machine
    action: Action
    # Why it needs a reboot.
    reasons: list[str]
    new: str
    previous: str
    # Where it goes back to once it has rebooted.
    bootable: str


def is_draining(facts: Facts) -> bool:
    try:
        return bool(json.loads(facts.get("brood", "")).get("state") == "draining")
    except ValueError:
        return False


def parts_of(facts: Facts, system: str) -> Facts:
    prefix = f"{system}."
    return {name.removeprefix(prefix): value for name, value in facts.items() if name.startswith(prefix)}


def differences(old: Facts, new: Facts) -> list[str]:
    # A switch does start a new unit, and stop one that is gone. NixOS treats its inhibitors likewise.
    def changed(old: Facts, new: Facts) -> list[str]:
        return [name for name in new if name != INHIBITORS and old.get(name, new[name]) != new[name]]

    return changed(old, new) + changed(*(json.loads(it.get(INHIBITORS, "{}")) for it in (old, new)))


def decide(machine: Machine, system: str, parts: Facts, facts: Facts) -> Step:
    """`parts` describes the new system, and `facts` the machine as it is."""
    if "run" in facts:
        raise Failure("another roll-out guards it; wait until that ends, or the host has gone back by itself")
    if not facts["current"]:
        raise Failure("it has no /run/current-system, so it is not NixOS; check its address")
    booted, current = parts_of(facts, "booted"), parts_of(facts, "current")
    reasons = differences(current | booted, parts)
    if not reasons and facts["current"] == facts["profile"] == system:
        action = Action.NOTHING
    elif is_draining(facts):
        action = Action.SKIP
    else:
        action = Action.REBOOT if reasons else Action.SWITCH
    # After a switch by hand, the current system may have a kernel that has never been booted.
    bootable = facts["booted" if differences(booted, current) else "current"]
    return Step(machine, action, reasons, system, facts["current"], bootable)


def waves(steps: list[Step], canary: str | None, batch: int) -> list[list[Step]]:
    """The canary, then the other hosts in batches, then each gateway alone."""
    named = next((step for step in steps if step.machine.name == canary), None)
    if canary is not None and named is None:
        raise Failure(f"the canary, {canary}, is not among the machines to update")
    if named and named.action is Action.SKIP:
        raise Failure(f"the canary, {canary}, is draining; pick another, or run `brood drain --cancel` on it")

    due = [step for step in steps if step.action in (Action.SWITCH, Action.REBOOT)]
    if not due:
        return []
    # A host that reboots tries more of the update than one that switches.
    first = min(due, key=lambda it: (it is not named, it.machine.is_gateway, it.action is not Action.REBOOT))
    due.remove(first)
    hosts = [step for step in due if not step.machine.is_gateway]
    batches = [hosts[start : start + batch] for start in range(0, len(hosts), batch)]
    return [[first], *batches, *([step] for step in due if step.machine.is_gateway)]


def table(steps: list[Step], order: list[list[Step]]) -> str:
    turns = [(str(number) if number > 1 else "canary", wave) for number, wave in enumerate(order, 1)]
    turns.append(("-", [step for step in steps if step.action in (Action.NOTHING, Action.SKIP)]))
    rows = [["TURN", "MACHINE", "TARGET", "NEEDS"]]
    for turn, wave in turns:
        for step in wave:
            why = f" ({', '.join(step.reasons)})" if step.action is Action.REBOOT else ""
            rows.append([turn, step.machine.name, step.machine.target, step.action.value + why])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
