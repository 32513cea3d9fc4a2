"""These tests run the code interpreter's server natively, with no sandbox around it."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "pkgs/brood-interpreter"
# In seconds. It only ends a test that would otherwise hang.
PATIENCE = 120


@dataclass
class Outcome:
    events: list

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def printed(self, stream="stdout"):
        return "".join(event["text"] for event in self.of(stream))

    @property
    def error(self):
        (error,) = self.of("error")
        return error

    @property
    def result(self):
        assert not self.of("error")
        (result,) = (event for event in self.of("result") if event["is_main_result"])
        return result

    @property
    def text(self):
        return self.result["text"]


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Server:
    def __init__(self, port, folder):
        self.port = port
        self.folder = folder

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        return connection.getresponse()

    def start(self, code, **fields):
        answer = self.request("POST", "/execute", {"code": code, **fields})
        assert answer.status == 200, answer.read()
        return answer

    def finish(self, answer):
        events = []
        for line in answer:
            events.append(json.loads(line.decode("ascii"), parse_constant=refuse_constant))
            # Signs of life keep the socket's own timeout from ending a cell that hangs.
            assert events.count({"type": "keepalive"}) < 5
        assert events.pop() == {"type": "end_of_execution"}
        return Outcome(events)

    def run(self, code, **fields):
        return self.finish(self.start(code, **fields))

    def start_until_output(self, code, **fields):
        answer = self.start(code, **fields)
        while json.loads(answer.readline())["type"] != "stdout":
            pass
        return answer

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program_and_environment(port, folder):
    program = [sys.executable, "-m", "brood_interpreter", "--port", str(port), "--folder", folder]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "PYTHONPATH": str(PACKAGE),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    return program, environment


@pytest.fixture(scope="session")
def _running(tmp_path_factory):
    server = Server(free_port(), tmp_path_factory.mktemp("home"))
    program, environment = program_and_environment(server.port, server.folder)
    # As a script's `&` would start it.
    ignoring_interrupts = ["sh", "-c", 'trap "" INT; exec "$@"', "-"]
    process = subprocess.Popen([*ignoring_interrupts, *program, "serve"], env=environment, cwd="/")

    def is_ready():
        assert process.poll() is None
        return subprocess.run([*program, "ready"], env=environment).returncode == 0

    server.until(is_ready)
    yield server
    process.send_signal(signal.SIGKILL)


@pytest.fixture
def server(_running):
    yield _running
    for context in json.load(_running.request("GET", "/contexts")):
        assert _running.request("DELETE", f"/contexts/{context['id']}").status == 200
