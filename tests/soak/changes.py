"""The operations that a fault can cut in the middle. Each knows its call, and both of its outcomes."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from checks import check_content, check_listings, check_template, check_volume_from
from client import Answer, Call
from model import KEYS, NAMES, Boot, Model, Sandbox, Template


@dataclass
class Change(ABC):
    sandbox: Sandbox

    @abstractmethod
    def call(self) -> Call: ...

    @abstractmethod
    def record(self, model: Model, answer: Any) -> None:
        """Makes the model say that it has happened."""

    @abstractmethod
    def settle(self, model: Model, seen: dict[str, Any]) -> None:
        """It was not acknowledged. Finds out whether it happened, given the host's sandboxes by their ids."""

    @abstractmethod
    def verify(self, model: Model) -> None:
        """Reads back what it made, as far as that is still in the model."""

    def kind(self) -> str:
        return type(self).__name__.lower()

    def send(self, model: Model) -> Answer:
        started = time.monotonic()
        answer = self.call().send(model)
        model.call_seconds[self.kind()] = time.monotonic() - started
        return answer

    def carry_out(self, model: Model) -> None:
        answer = self.send(model)
        assert answer.succeeded(), f"{self.call()} got {answer}"
        self.record(model, answer.json())
        self.verify(model)

    def post(self, action: str, body: dict[str, Any] | None = None) -> Call:
        return Call(self.sandbox.owner, "POST", f"sandboxes/{self.sandbox.id}/{action}", body)


@dataclass
class Pause(Change):
    def call(self) -> Call:
        return self.post("pause")

    def record(self, model: Model, answer: Any) -> None:
        assert answer["state"] == "paused", answer
        self.sandbox.paused = True
        if model.runs_release:
            # The release may resume it before today's daemon has heard of this pause.
            self.sandbox.fallbacks += self.sandbox.contents
            self.sandbox.may_end = True
        else:
            self.sandbox.keep()

    def settle(self, model: Model, seen: dict[str, Any]) -> None:
        now = seen.get(self.sandbox.id)
        if now and now["state"] == "paused" and not now.get("interrupted"):
            self.record(model, now)
        else:
            # Its state may have been saved all the same, and a crash may then fall back to that.
            self.sandbox.fallbacks += self.sandbox.contents

    def verify(self, model: Model) -> None:
        """Only a resume can read it, and a later operation does that."""


@dataclass
class Resume(Change):
    boot: bool

    def call(self) -> Call:
        return self.post("resume", {"boot": self.boot})

    def record(self, model: Model, answer: Any) -> None:
        assert answer["state"] == "running" and not answer.get("interrupted"), answer
        self.sandbox.paused = False
        self.sandbox.interrupted = False
        self.sandbox.boot = Boot.NEEDLESS

    def settle(self, model: Model, seen: dict[str, Any]) -> None:
        now = seen.get(self.sandbox.id)
        assert now, f"a resume that was cut lost {self.sandbox}"
        if now["state"] == "running":
            self.record(model, now)
            return
        # It may have run for a moment.
        self.sandbox.interrupted = self.sandbox.interrupted or bool(now.get("interrupted"))
        if self.sandbox.volume and self.sandbox.boot is Boot.NEEDLESS:
            self.sandbox.boot = Boot.UNKNOWN

    def verify(self, model: Model) -> None:
        sandbox = self.sandbox
        if sandbox.paused or sandbox.id not in model.sandboxes:
            return
        check_content(model, sandbox, past_cache=True, booted=self.boot)
        found = sandbox.contents[-1]
        if self.boot:
            found = replace(found, memory=None)
        if sandbox.volume:
            volume = model.volumes[sandbox.volume]
            is_current = any(each.synced == len(volume.writes) for each in sandbox.contents)
            assert self.boot or is_current, f"the old memory of {sandbox} runs over {volume}"
            check_volume_from(model, volume, sandbox.id)
            found = replace(found, synced=len(volume.writes))
        sandbox.contents = [found]


@dataclass
class Fork(Change):
    count: int
    children: tuple[str, ...] = ()

    def call(self) -> Call:
        return self.post("fork", {"count": self.count})

    def record(self, model: Model, answer: Any) -> None:
        self.children = tuple(child["id"] for child in answer)
        assert len(self.children) == self.count, f"a fork into {self.count} made {self.children}"
        for id in self.children:
            model.sandboxes[id] = Sandbox(id, self.sandbox.owner, list(self.sandbox.contents))

    def settle(self, model: Model, seen: dict[str, Any]) -> None:
        new = [each for id, each in seen.items() if id not in model.sandboxes]
        if children := [each for each in new if each["parent"] == self.sandbox.id]:
            self.record(model, children)

    def verify(self, model: Model) -> None:
        for id in self.children:
            if id in model.sandboxes:
                check_content(model, model.sandboxes[id], past_cache=True)


@dataclass
class Save(Change):
    name: str

    def full_name(self) -> str:
        return f"{self.name}@{self.sandbox.owner}"

    def call(self) -> Call:
        return self.post("save", {"name": self.name})

    def record(self, model: Model, answer: Any) -> None:
        assert answer["name"] == self.full_name(), answer
        (content,) = self.sandbox.contents
        model.templates[self.full_name()] = Template(self.full_name(), self.sandbox.owner, content)

    def settle(self, model: Model, seen: dict[str, Any]) -> None:
        answer = Call(self.sandbox.owner, "GET", f"templates/{self.name}").send(model)
        assert answer.code() in (None, "not_found"), answer
        if answer.succeeded():
            self.record(model, answer.json())

    def verify(self, model: Model) -> None:
        if template := model.templates.get(self.full_name()):
            check_template(model, template)


@dataclass
class Remove(Change):
    def call(self) -> Call:
        return Call(self.sandbox.owner, "DELETE", f"sandboxes/{self.sandbox.id}")

    def record(self, model: Model, answer: Any) -> None:
        del model.sandboxes[self.sandbox.id]

    def settle(self, model: Model, seen: dict[str, Any]) -> None:
        if self.sandbox.id not in seen:
            self.record(model, None)

    def verify(self, model: Model) -> None:
        check_listings(model, self.sandbox.owner)


def plan_pause(model: Model) -> Change:
    return Pause(model.pick(model.running()))


def plan_resume(model: Model) -> Change:
    sandbox = model.pick(model.resumable())
    return Resume(sandbox, boot=sandbox.boot is not Boot.NEEDLESS)


def plan_fork(model: Model) -> Change:
    model.need_room()
    return Fork(model.pick(model.copyable()), count=model.dice.randint(1, 3))


def plan_save(model: Model) -> Change:
    sandbox = model.pick(model.copyable())
    return Save(sandbox, model.pick(n for n in NAMES if f"{n}@{sandbox.owner}" not in model.templates))


def plan_remove(model: Model) -> Change:
    # From the key that has most, or forks would in time leave the others with none.
    richest = max(KEYS, key=lambda key: len(model.owned_by(key)))
    return Remove(model.pick(model.owned_by(richest)))


PLANS = (plan_pause, plan_resume, plan_fork, plan_save, plan_remove)
