"""The API as the soak's keys use it: over TCP, with no process for a request."""

import json
from dataclasses import dataclass
from typing import Any

from host import TCP, request
from model import Model


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body or "null")

    def succeeded(self) -> bool:
        return 200 <= self.status < 300

    def code(self) -> str | None:
        return None if self.succeeded() else str(self.json()["code"])


@dataclass(frozen=True)
class Call:
    key: str
    method: str
    path: str
    body: bytes | dict[str, Any] | None = None

    def send(self, model: Model) -> Answer:
        """A host that hangs makes this raise TimeoutError."""
        headers = {"X-API-Key": model.secrets[self.key]}
        with request(self.method, f"/v1/{self.path}", self.body, headers, address=TCP) as response:
            return Answer(response.status, response.read())

    def demand(self, model: Model) -> Any:
        """The JSON answer of a call that must succeed."""
        answer = self.send(model)
        assert answer.succeeded(), f"{self} got {answer}"
        return answer.json()

    def expect_refusal(self, model: Model, code: str) -> None:
        answer = self.send(model)
        assert answer.code() == code, f"{self} got {answer}, not {code}"

    def __str__(self) -> str:
        return f"{self.key}'s {self.method} {self.path} {str(self.body or '')[:200]}"


def execute(model: Model, key: str, sandbox: str, *argv: str, input: str = "") -> str:
    command = {"argv": argv, "input": input}
    completed = Call(key, "POST", f"sandboxes/{sandbox}/exec", command).demand(model)
    assert completed["exit"]["code"] == 0, f"{argv} in {sandbox}: {completed['exit']} {completed['stderr']}"
    return str(completed["stdout"])


def read_file(model: Model, key: str, sandbox: str, path: str) -> str | None:
    """None if the sandbox has no such file."""
    call = Call(key, "GET", f"sandboxes/{sandbox}/files?path={path}")
    answer = call.send(model)
    if answer.status == 404 and path in answer.json()["message"]:
        return None
    assert answer.succeeded(), f"{call} got {answer}"
    return answer.body.decode(errors="replace")


def write_file(model: Model, key: str, sandbox: str, path: str, text: str) -> None:
    Call(key, "PUT", f"sandboxes/{sandbox}/files?path={path}", text.encode()).demand(model)
