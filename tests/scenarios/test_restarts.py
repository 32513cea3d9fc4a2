"""Requests and commands that are under way when the daemon restarts."""

import hashlib
import json
import os
import random
import signal
import subprocess
import time

import pytest
from host import api, background, brood, get, inspect, main_pid, settings, sh, systemctl, until

COUNT_SLEEPERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^sleep$' || true"
AWAIT_GO = "until [ -e /go ]; do sleep 0.1; done"


def restart():
    systemctl("restart", "brood.service")


def crash():
    pid = main_pid("brood.service")
    os.kill(pid, signal.SIGKILL)
    until(lambda: main_pid("brood.service") not in (0, pid))
    get("/v1/host")


@pytest.mark.parametrize("interrupt", [restart, crash])
def test_a_run_goes_on_and_no_byte_is_lost_or_repeated_either_way(interrupt, tmp_path):
    data = random.Random(3).randbytes(12 << 20)
    (tmp_path / "input").write_bytes(data)
    with open(tmp_path / "input", "rb") as stdin:
        client = background("run", "-i", "base", "sh", "-c", "cat; echo done >&2; exit 7", stdin=stdin)
    output = b""
    for _ in range(2):
        output += client.stdout.read(3 << 20)
        interrupt()
    output += client.stdout.read()
    assert (client.stderr.read(), client.wait(), len(output)) == (b"done\n", 7, len(data))
    assert hashlib.sha256(output).digest() == hashlib.sha256(data).digest()
    until(lambda: get("/v1/sandboxes") == [])


def test_a_command_that_ends_while_no_daemon_runs_keeps_its_output_and_status(sandbox):
    with background("exec", sandbox, "sh", "-c", "echo before; sleep 2; echo after; exit 3") as client:
        assert client.stdout.readline() == b"before\n"
        client.send_signal(signal.SIGSTOP)
        systemctl("stop", "brood.service")
        time.sleep(4)
        client.send_signal(signal.SIGCONT)
        assert (client.stdout.read(), client.stderr.read(), client.wait()) == (b"after\n", b"", 3)


def test_a_json_client_is_redirected_to_its_commands_result(sandbox):
    request = json.dumps({"argv": ["sh", "-c", f"echo before; touch /started; {AWAIT_GO}; echo after"]})
    curl = ["curl", "-sSL", "--unix-socket", "/run/brood/api.sock", "-d", request]
    with subprocess.Popen(
        [*curl, f"http://brood/v1/sandboxes/{sandbox}/exec"], stdout=subprocess.PIPE
    ) as client:
        sh(sandbox, "until [ -e /started ]; do sleep 0.1; done")
        restart()
        sh(sandbox, "touch /go")
        assert json.load(client.stdout)["stdout"] == "before\nafter\n"


def test_what_no_client_comes_back_for_is_killed(sandbox):
    with settings(reattach_timeout="1s"):
        clients = [
            background(*to, "sh", "-c", "echo; sleep 999") for to in (("exec", sandbox), ("run", "base"))
        ]
        for client in clients:
            client.stdout.readline()
            client.send_signal(signal.SIGSTOP)
        restart()
        until(lambda: [each["id"] for each in get("/v1/sandboxes")] == [sandbox])
        until(lambda: sh(sandbox, COUNT_SLEEPERS) == "0")
        for client in clients:
            client.send_signal(signal.SIGCONT)
            assert (b"the daemon hung up" in client.communicate()[1], client.returncode) == (True, 125)
    assert inspect(sandbox)["state"] == "running"


def test_a_command_cannot_be_taken_from_its_client(sandbox):
    with background("exec", sandbox, "sh", "-c", f"echo; {AWAIT_GO}; echo mine") as client:
        client.stdout.readline()
        for number in range(3):
            assert api("GET", f"/v1/sandboxes/{sandbox}/commands/{number}/output")[0] == 404
        brood("exec", sandbox, "touch", "/go")
        assert client.stdout.read() == b"mine\n"


def test_the_zygote_goes_with_its_daemon():
    get("/v1/host")
    systemctl("stop", "brood.service")
    until(lambda: main_pid("brood-zygote.service") == 0)
    assert brood("run", "--source", "restore", "base", "echo", "back") == "back"


def test_output_that_a_slow_client_had_yet_to_read_survives_the_end_of_its_run():
    with background("run", "base", "sh", "-c", "hostname; head -c 450000 /dev/zero; touch /done") as client:
        sandbox = client.stdout.readline().decode().strip()
        sh(sandbox, "until [ -e /done ]; do sleep 0.1; done; sleep 1")
        crash()
        assert (len(client.stdout.read()), client.wait()) == (450000, 0)
