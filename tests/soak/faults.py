"""Kills and power cuts, which may strike in the middle of a change, and what the model allows after them."""

import contextlib
import http.client
import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from changes import Change, Pause, Remove
from checks import check_host
from client import Answer, Call
from host import CGROUPS, get, main_pid, until
from model import Boot, Model, Sandbox


@dataclass
class Flight:
    """A change that a fault is aimed at."""

    change: Change
    # None if there was none, or none yet when the power went.
    answer: Answer | None = None

    def is_acknowledged(self) -> bool:
        return self.answer is not None and self.answer.succeeded()


def launch(model: Model, change: Change, delay: float) -> Future[Answer | None]:
    """Sends the change's call, and returns when it is time to strike."""

    def send() -> Answer | None:
        try:
            return change.call().send(model)
        # Not TimeoutError: a hang is a failure, whatever struck.
        except (ConnectionError, http.client.HTTPException):
            return None

    threads = ThreadPoolExecutor(1)
    answer = threads.submit(send)
    threads.shutdown(wait=False)
    time.sleep(delay)
    return answer


def kill_daemon(model: Model, change: Change | None, delay: float) -> Flight | None:
    pid = main_pid("brood.service")
    assert pid, "the daemon has died by itself"
    answer = launch(model, change, delay) if change else None
    os.kill(pid, signal.SIGKILL)
    flight = Flight(change, answer.result()) if change and answer else None
    until(lambda: main_pid("brood.service") not in (0, pid))
    recover(model, flight, crashed=set())
    return flight


def kill_workers_of(id: str) -> set[int]:
    """They are found by their cgroup, since the API names no worker while a resume is under way."""
    killed = set()
    for cgroup in CGROUPS.glob(f"{id}.*"):
        # The change in flight may end the worker, and remove its cgroup, at any moment.
        with contextlib.suppress(OSError):
            for pid in map(int, (cgroup / "cgroup.procs").read_text().split()):
                assert pid, f"{cgroup} has a process of another namespace"
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
    return killed


def kill_worker(model: Model, victim: Sandbox, change: Change | None, delay: float) -> Flight | None:
    answer = launch(model, change, delay) if change else None
    killed = kill_workers_of(victim.id)
    flight = Flight(change, answer.result()) if change and answer else None
    if not killed and flight:
        # It had no worker at that moment. So that a kill is never only counted, it strikes afterwards.
        recover(model, flight, crashed=set())
        if model.running():
            kill_worker(model, model.pick(model.running()), None, 0)
        return flight
    assert killed, f"{victim} has no worker"
    until(lambda: not any(each["worker_pid"] in killed for each in get("/v1/sandboxes")))
    recover(model, flight, crashed={victim.id})
    return flight


def recover(model: Model, flight: Flight | None, crashed: set[str] | None) -> None:
    """Brings the model up to date after a fault, and checks the host. With `crashed` None, all have."""
    seen = {each["id"]: each for each in get("/v1/sandboxes")}
    cut = flight.change if flight and not flight.is_acknowledged() else None
    if cut:
        cut.settle(model, seen)
    elif flight and flight.answer:
        flight.change.record(model, flight.answer.json())

    for sandbox in model.running():
        now = seen.get(sandbox.id)
        if now and now["state"] == "running":
            assert crashed is not None, f"{sandbox} is said to run after a power cut"
            continue
        own_change = cut if cut and cut.sandbox is sandbox else None
        # A removal that was cut may have got as far as killing the worker.
        had_cause = crashed is None or sandbox.id in crashed or isinstance(own_change, Remove)
        assert had_cause, f"nothing struck {sandbox}, but the host has {now}"
        if now:
            fall_back(model, sandbox, now, amid_pause=isinstance(own_change, Pause))
        else:
            end(model, sandbox)

    if flight:
        flight.change.verify(model)
    check_host(model)


def fall_back(model: Model, sandbox: Sandbox, now: dict[str, Any], amid_pause: bool) -> None:
    assert sandbox.fallbacks, f"{sandbox} was never paused, but the host has {now}"
    assert now.get("interrupted") and now["warning"], f"the host does not say that it crashed: {now}"
    sandbox.paused = True
    sandbox.interrupted = True
    sandbox.contents = list(dict.fromkeys(sandbox.fallbacks))
    sandbox.keep()
    if sandbox.volume:
        sandbox.boot = Boot.UNKNOWN if amid_pause else Boot.NEEDED


def end(model: Model, sandbox: Sandbox) -> None:
    assert sandbox.may_end, f"a crash took the acknowledged pause of {sandbox}"
    # A power cut may have taken a new sandbox's record too.
    answer = Call(sandbox.owner, "DELETE", f"sandboxes/{sandbox.id}").send(model)
    assert answer.code() in (None, "not_found"), answer
    del model.sandboxes[sandbox.id]
