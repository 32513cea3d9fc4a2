"""Seeded operations by several keys, among faults and switches. `./dev soak --faults` runs it at each boot."""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import time
import traceback
from pathlib import Path

from changes import PLANS, Change, Remove
from checks import TEMPLATE, check_host
from faults import Flight, kill_daemon, kill_worker, launch, recover
from full_disk import fill_disk
from host import IMAGES, STATE, api, brood, build, full_pool
from model import KEYS, Model, NoSubject
from operations import OPERATIONS, bring_back, create, discard_volume, remove_template
from progress import SHARE, Progress, take_carried
from release import switch_to_release, switch_to_today
from schedule import Kind, make_schedule

# The share of kills that are aimed at a change in flight. Every power cut is.
AMID = 0.7


def set_up(seed: int, operations: int) -> Progress:
    model = Model(random.Random(seed))
    progress = Progress(model, make_schedule(model.dice, operations))
    build(TEMPLATE, f"oci:{IMAGES}/tiny", "--memory", "64M", "--disk", "16M")
    brood("pool", "set", TEMPLATE, "--hot", 1)
    model.secrets = {key: brood("key", "create", key) for key in KEYS}
    full_pool(TEMPLATE)
    progress.finish_step("set-up")
    return progress


def operate(progress: Progress) -> None:
    weights = [weight for weight, _ in OPERATIONS.values()]
    while True:
        (kind,) = progress.model.dice.choices(list(OPERATIONS), weights)
        _, operation = OPERATIONS[kind]
        with contextlib.suppress(NoSubject):
            subject = operation(progress.model)
            break
    progress.done += 1
    progress.note(f"{kind}: {subject}")
    progress.finish_step(kind)


def aim(progress: Progress) -> tuple[Change, float]:
    """A change to strike, and how long after sending it."""
    model = progress.model
    while True:
        with contextlib.suppress(NoSubject):
            change = model.pick(PLANS)(model)
            break
    # Some faults come just after the answer, to test that it did not come too soon.
    delay = model.dice.uniform(0, 1.2) * model.call_seconds.get(change.kind(), 0.5)
    progress.note(f"  {delay:.3f} s into {change.call()}")
    return change, delay


def count_flight(progress: Progress, flight: Flight | None) -> None:
    if flight:
        progress.struck[flight.change.kind(), flight.is_acknowledged()] += 1


def kill(progress: Progress, kind: Kind) -> None:
    model = progress.model
    change, delay = aim(progress) if model.dice.random() < AMID else (None, 0)
    if kind is Kind.DAEMON_KILL:
        flight = kill_daemon(model, change, delay)
    else:
        victim = change.sandbox if change else model.pick(model.running())
        progress.note(f"  of {victim}")
        flight = kill_worker(model, victim, change, delay)
    count_flight(progress, flight)


def cut_power(progress: Progress) -> None:
    change, delay = aim(progress)
    progress.flight = Flight(change)
    # Beforehand, since writing this takes longer than some changes do.
    progress.carry_over()
    answer = launch(progress.model, change, delay)
    if answer.done():
        progress.flight.answer = answer.result()
        progress.carry_over()
    # A reset with no sync, at which QEMU exits.
    Path("/proc/sysrq-trigger").write_text("b")


def recover_from_power_cut(progress: Progress) -> None:
    recover(progress.model, progress.flight, crashed=None)
    count_flight(progress, progress.flight)
    progress.finish_step(Kind.POWER_CUT.value)


def switch(model: Model, to_release: bool) -> None:
    model.runs_release = to_release
    if to_release:
        model.beyond_release = {*(each.id for each in model.paused()), *model.templates}
        switch_to_release()
    else:
        model.beyond_release = set()
        switch_to_today()
        for sandbox in model.paused():
            sandbox.keep()
    check_host(model)


def strike(progress: Progress, kind: Kind) -> None:
    model = progress.model
    progress.note(kind.value.upper())
    if not model.running():
        create(model)
    match kind:
        case Kind.DAEMON_KILL | Kind.WORKER_KILL:
            kill(progress, kind)
        case Kind.FULL_DISK:
            fill_disk(model)
        case Kind.POWER_CUT:
            cut_power(progress)
        case Kind.TO_RELEASE | Kind.TO_TODAY:
            switch(model, to_release=kind is Kind.TO_RELEASE)
    progress.finish_step(kind.value)


def read_back_and_remove_all(progress: Progress) -> None:
    model = progress.model
    progress.note("THE LAST READ-BACK")
    check_host(model)
    for sandbox in list(model.sandboxes.values()):
        if sandbox.paused:
            bring_back(model, sandbox)
        Remove(sandbox).carry_out(model)
    for volume in list(model.volumes.values()):
        discard_volume(model, volume)
    while model.templates:
        remove_template(model)
    check_host(model)
    assert os.listdir(STATE / "volumes") == [], "files of removed volumes are left"
    progress.finish_step("last read-back")


def run(progress: Progress, operations: int) -> None:
    if progress.flight:
        recover_from_power_cut(progress)
    while progress.done < operations:
        if progress.schedule and progress.schedule[0].after <= progress.done:
            strike(progress, progress.schedule.pop(0).kind)
            continue
        operate(progress)
        if progress.done % 100 == 0:
            print(f"{progress.done} of {operations} operations, {progress.elapsed()}", flush=True)
    read_back_and_remove_all(progress)


def journal(*options: str) -> str:
    command = ["journalctl", "--quiet", "--output=short-precise", "--unit=brood*", *options]
    return subprocess.run(command, capture_output=True, text=True).stdout


def report_failure(progress: Progress) -> None:
    model = progress.model
    things = [*model.sandboxes.values(), *model.templates.values(), *model.volumes.values()]
    (SHARE / "operations.log").write_text("\n".join([*progress.log, ""]))
    (SHARE / "journal.log").write_text(journal())
    print("The last operations:", *progress.log[-30:], sep="\n")
    print("\nThe model:", *things, sep="\n")
    print("\nThe daemon's warnings since the last boot:", journal("--priority=warning", "-n", "30"), sep="\n")
    print(
        f"Failed at {time.strftime('%H:%M:%S')}, in the step after those:", traceback.format_exc(), sep="\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev soak --faults", description=__doc__)
    parser.add_argument("--operations", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.operations < 20:
        parser.error("it takes at least 20 operations to fit each fault in")

    # Each boot of the lab fills this pool, which every switch would then replace.
    status, answer = api("PUT", "/v1/pools/base", {"hot": 0})
    assert status == 200, answer
    progress = take_carried() or set_up(options.seed, options.operations)
    try:
        run(progress, options.operations)
    except Exception:
        print(progress.summary(), end="\n\n")
        report_failure(progress)
        return 1
    print(progress.summary())
    print("Nothing acknowledged was lost, nothing hung, and nothing is left over.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
