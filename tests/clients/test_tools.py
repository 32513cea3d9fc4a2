"""Other people's tools that build on E2B's SDKs, and the old versions of the SDK that some of those pin.

Each program in tools/ runs in a Python environment that has what it needs. No model is involved.
"""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from lab import DOMAIN, KEY, PATIENCE, sh

PROGRAMS = Path(__file__).with_name("tools")
# In seconds. A connection that has shown no key is closed after 30.
SILENCE = 40


def command(program, python="BROOD_TEST_TOOLS_PYTHON"):
    return [os.environ[python], "-B", PROGRAMS / program]


def run(*arguments):
    subprocess.run(command(*arguments), check=True, timeout=PATIENCE)


def e2b_cli(*arguments, status=0, input=""):
    program = Path(os.environ["BROOD_TEST_E2B_CLI"], "node_modules/.bin/e2b")
    done = subprocess.run(
        [program, *arguments], input=input, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == status, (done.stdout, done.stderr)
    return done.stdout


@contextlib.contextmanager
def start_silent_client():
    environment = os.environ | {"E2B_DOMAIN": DOMAIN, "E2B_API_KEY": KEY}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("silence.py"), env=environment, **pipes) as client:
        assert client.stdout.readline() == b"silent\n"
        yield client


@pytest.fixture(scope="module", autouse=True)
def silent_client(_lab):
    """A client, and when it fell silent. It waits while this file's other tests run, so that its own need not sleep."""
    with start_silent_client() as client:
        yield client, time.monotonic()


@pytest.mark.both_ways
def test_the_sdk_that_the_agents_sdk_pins_does_the_basics():
    run("basics.py")


def test_the_oldest_sdk_does_the_basics():
    run("basics.py", "BROOD_TEST_OLDEST_PYTHON")


def test_the_openai_agents_sdk_pauses_and_resumes_its_sandbox():
    run("openai_agents_job.py")


def test_smolagents_gets_its_final_answer():
    run("smolagents_job.py")


@pytest.mark.skipif("BROOD_TEST_E2B_CLI" not in os.environ, reason="Node.js 22.19 is missing")
def test_the_e2b_cli_manages_a_sandbox():
    def listed(state):
        listing = e2b_cli("sandbox", "list", "--state", state, "--format", "json")
        return [each["sandboxId"] for each in json.loads(listing)]

    sandbox = e2b_cli("sandbox", "create", "--detach", "base").strip()
    assert sandbox in listed("running")
    assert e2b_cli("sandbox", "exec", sandbox, "tee note; exit 3", input="kept", status=3) == "kept"
    assert json.loads(e2b_cli("sandbox", "info", "--format", "json", sandbox))["templateId"] == "base"
    e2b_cli("sandbox", "pause", sandbox)
    assert listed("paused") == [sandbox]
    e2b_cli("sandbox", "resume", sandbox)
    assert e2b_cli("sandbox", "exec", sandbox, "cat note") == "kept"
    e2b_cli("sandbox", "kill", sandbox)
    assert sandbox not in listed("running")


def test_an_old_sdk_keeps_its_connections_through_a_silence(silent_client):
    client, since = silent_client
    time.sleep(max(0, since + SILENCE - time.monotonic()))
    client.communicate(b"\n", timeout=PATIENCE)
    assert client.returncode == 0


def test_an_old_sdk_does_not_notice_a_restart_between_its_calls():
    with start_silent_client() as client:
        sh("systemctl restart brood.service")
        client.communicate(b"\n", timeout=PATIENCE)
    assert client.returncode == 0
