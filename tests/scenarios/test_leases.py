"""Timeouts, idempotency keys, and what is known of a sandbox once it is gone."""

import os
import signal
from pathlib import Path

from host import (
    api,
    attempt,
    background,
    brood,
    failure,
    inspect,
    main_pid,
    sh,
    systemctl,
    until,
)


def ending(sandbox):
    until(lambda: inspect(sandbox)["state"] != "running")
    return inspect(sandbox)["end_cause"]


def test_a_timeout_can_be_extended_and_strikes_without_a_daemon():
    extended, expiring = (brood("create", "--timeout", "1h", "base") for _ in range(2))
    api("PUT", f"/v1/sandboxes/{extended}/timeout", {"timeout_ms": 15_000})
    later = api("PUT", f"/v1/sandboxes/{extended}/timeout", {"timeout_ms": 7_200_000})[1]["expires_at"]
    assert later > inspect(expiring)["expires_at"] > brood("extend", expiring, "15s")
    worker = inspect(expiring)["worker_pid"]
    systemctl("stop", "brood.service")
    until(lambda: not Path(f"/proc/{worker}").exists())
    assert main_pid("brood.service") == 0
    assert (ending(expiring), inspect(extended)["expires_at"], sh(extended, "echo on")) == (
        "timed_out",
        later,
        "on",
    )
    assert "has ended: its timeout passed" in failure("extend", expiring, "1h")
    assert "must be 1 ms to 366 days" in failure("extend", extended, "0")
    assert "its timeout passed" in failure("run", "--sandbox-timeout", "2s", "base", "sleep", "999")


def test_a_run_with_a_key_runs_once_and_can_be_joined_after_a_crash():
    run = (
        "run",
        "--idempotency-key",
        "run-once",
        "base",
        "sh",
        "-c",
        "hostname; until [ -e /go ]; do sleep 0.1; done",
    )
    with background(*run) as first:
        line = first.stdout.readline()
        assert "has already run" in failure(*run)
        first.send_signal(signal.SIGSTOP)
        os.kill(main_pid("brood.service"), signal.SIGKILL)
        first.kill()
    with background(*run) as second:
        assert second.stdout.readline() == line
        attempt("exec", line.decode().strip(), "touch", "/go")
    assert second.returncode == 0
    assert "which has ended: its command exited with status 0" in failure(*run)


def test_inspect_says_why_a_run_ended_with_the_end_of_its_console(tiny):
    for options, script, cause, last_words in (
        ((), "echo bye >/dev/console; sleep 1; exit 3", "exited", "bye"),
        (("--timeout", 3), "sleep 999", "timed_out", ""),
        ((), "dd if=/dev/zero of=/dev/null bs=240M count=1", "out_of_memory", "Out of memory"),
        ((), "echo c >/proc/sysrq-trigger", "panicked", "Kernel panic"),
    ):
        attempt("run", *options, "tiny", "sh", "-c", script)
        sandbox = brood("ls", "-aq").split()[-1]
        assert (ending(sandbox), last_words in inspect(sandbox)["console_tail"]) == (cause, True)
        assert last_words in brood("logs", sandbox) and last_words in brood("inspect", sandbox)
    with background("run", "base", "sh", "-c", "hostname; sleep 999") as client:
        sandbox = client.stdout.readline().decode().strip()
        client.kill()
    assert ending(sandbox) == "abandoned"
    assert (brood("ls", "-q"), brood("ls", "-aq").split()[-1]) == ("", sandbox)
