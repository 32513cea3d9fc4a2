"""A command's streams, status and surroundings, through the CLI."""

import hashlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from host import attempt, background, brood, failure, get, inspect, main_pid, sh, status_of, until

MIB = 1 << 20
COUNT_SLEEPERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^sleep$' || true"


def test_the_main_job(hot_pool):
    assert brood("run", "base", "--", "python3", "-c", "print(6*7)") == "42"
    assert get("/v1/sandboxes") == []


def test_output_and_status_pass_through_exactly(sandbox):
    result = attempt("run", "base", "--", "sh", "-c", r"printf 'out\0\377\r\n'; printf 'err\303' >&2; exit 3")
    assert (result.stdout, result.stderr, result.returncode) == (b"out\0\xff\r\n", b"err\xc3", 3)
    for script, status in (
        ("exit 255", 255),
        ("exit 125", 125),
        ("kill -TERM $$", 143),
        ("kill -KILL $$", 137),
    ):
        assert failure("exec", sandbox, "--", "sh", "-c", script, status=status) == ""


def test_64_mib_of_binary_data_go_in_and_come_out():
    data = random.Random(1).randbytes(64 * MIB)
    result = attempt("run", "-i", "base", "--", "cat", input=data)
    assert (result.returncode, result.stderr, len(result.stdout)) == (0, b"", len(data))
    assert hashlib.sha256(result.stdout).digest() == hashlib.sha256(data).digest()


def test_both_outputs_flow_at_once_without_mixing():
    data = random.Random(2).randbytes(2 * MIB)
    result = attempt("run", "-i", "-u", "user", "base", "--", "tee", "/dev/stderr", input=data)
    assert (result.returncode, result.stdout == data, result.stderr == data) == (0, True, True)


def test_arguments_stay_text(sandbox):
    arguments = ["", " two  words ", "$HOME;`id`", "line\nbreak", "--json", "ü\N{SNOWMAN}"]
    assert brood("exec", sandbox, "--", "printf", "[%s]", *arguments) == "".join(f"[{a}]" for a in arguments)


def test_stdin_is_a_conversation_and_is_only_read_when_asked_for(sandbox):
    with background("exec", "-i", sandbox, "--", "head", "-n2", stdin=subprocess.PIPE) as unfinished:
        unfinished.stdin.write(b"one\ntwo\nthree\n")
        unfinished.stdin.flush()
        assert (unfinished.stdout.read(), unfinished.wait()) == (b"one\ntwo\n", 0)
    with background("exec", "-i", sandbox, "--", "cat", stdin=subprocess.PIPE) as echo:
        for line in (b"ping\n", b"pong\n"):
            os.write(echo.stdin.fileno(), line)
            assert echo.stdout.readline() == line
    assert echo.returncode == 0
    with background("exec", sandbox, "--", "cat", stdin=subprocess.PIPE) as unasked:
        assert (unasked.stdout.read(), unasked.wait()) == (b"", 0)
    assert brood("exec", "-i", sandbox, "--", "head", "-c1", input=b"x" * 4 * MIB) == "x"


def test_env_user_and_working_directory():
    sandbox = brood("create", "-e", "A=sandbox", "-e", "B=sandbox", "base")
    script = 'echo "$A|$B|$LANG|$HOME|$(id -un)|$(id -G)|$PWD"'
    assert sh(sandbox, script) == "sandbox|sandbox|C.UTF-8|/root|root|0|/"
    changed = sh(sandbox, script, "-e", "B=x=y z", "-u", "user", "-w", "/tmp")
    assert changed == "sandbox|x=y z|C.UTF-8|/home/user|user|1000|/tmp"
    assert sh(sandbox, "id -u; id -G; grep CapEff /proc/self/status", "-u", "7:8").split()[::3] == [
        "7",
        "0" * 16,
    ]
    assert brood("exec", "-e", "OURS", sandbox, "printenv", "OURS", env={**os.environ, "OURS": "1"}) == "1"
    assert brood("run", "-w", "/made/by/run", "base", "pwd") == "/made/by/run"


def test_a_command_starts_with_nothing_of_the_agents(sandbox):
    assert (
        brood("exec", sandbox, "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status").split()[1::2]
        == ["0" * 16] * 2
    )
    assert brood("exec", sandbox, "ls", "/proc/self/fd").split() == ["0", "1", "2", "3"]


def test_a_command_that_cannot_start_says_why(sandbox):
    assert "no-such-program: command not found" in failure("run", "base", "--", "no-such-program", status=127)
    assert "/etc/passwd: cannot execute: Permission denied" in failure(
        "exec", sandbox, "/etc/passwd", status=126
    )
    assert 'no user "stranger"' in failure("exec", "-u", "stranger", sandbox, "true")
    assert 'working directory "/absent"' in failure("exec", "-w", "/absent", sandbox, "true")
    assert "not an absolute path" in failure("exec", "-w", "tmp", sandbox, "true")


def test_a_timeout_kills_the_whole_tree(sandbox):
    script = "setsid sleep 999 & sleep 999 & echo started; wait"
    result = attempt("exec", "--timeout", "8", sandbox, "--", "sh", "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (
        124,
        b"started\n",
        b"brood: the command timed out\n",
    )
    until(lambda: sh(sandbox, COUNT_SLEEPERS) == "0")


def test_a_background_process_neither_hangs_the_call_nor_dies_of_it(sandbox):
    script = (
        "(until [ -e /go ]; do sleep 0.1; done; head -c 1000000 /dev/zero && touch /survived) & echo done"
    )
    assert sh(sandbox, script) == "done"
    assert sh(sandbox, "touch /go; until [ -e /survived ]; do sleep 0.1; done; echo yes") == "yes"


def test_output_that_trails_the_exit_waits_for_a_slow_reader():
    script = "exec > >(exec cat); seq 200000"
    with background("run", "base", "bash", "-c", script) as client:
        output = b""
        while chunk := client.stdout.read(1 << 16):
            output += chunk
            time.sleep(0.2)
    assert output.split() == [b"%d" % number for number in range(1, 200001)]


def test_a_flood_from_the_background_cannot_keep_a_command_from_ending(sandbox):
    result = attempt("exec", sandbox, "sh", "-c", "yes >&2 & sleep 1; echo done")
    assert (result.returncode, result.stdout) == (0, b"done\n")


def test_a_timeout_strikes_among_hundreds_of_busy_processes(sandbox):
    script = "for i in $(seq 300); do (until [ -e /go ]; do sleep 1; done; while :; do :; done) & done; : >/go; wait"
    assert "timed out" in failure("exec", "--timeout", "10", sandbox, "sh", "-c", script, status=124)
    assert sh(sandbox, "nice") == "0"


def test_a_sandbox_survives_attempts_to_power_off_and_the_loss_of_dev_null(sandbox):
    power_off = "import ctypes; print(ctypes.CDLL(None).reboot(0x4321FEDC))"
    assert brood("exec", sandbox, "python3", "-c", power_off) == "-1"
    sh(sandbox, "rm /dev/null; mkfifo /dev/null")
    assert sh(sandbox, "cat; echo alive") == "alive"


def test_a_stalled_reader_stalls_its_own_command_only(sandbox):
    pids = (main_pid("brood.service"), inspect(sandbox)["worker_pid"])

    def heap_kib():
        return int(status_of(pids[0])["RssAnon"].split()[0]) + int(status_of(pids[1])["VmData"].split()[0])

    before = heap_kib()
    script = "i=0; while head -c 100000 /dev/zero; do i=$((i + 1)); echo $i >/chunks; done"
    with background("exec", sandbox, "--", "sh", "-c", script) as stalled:
        stalled.stdout.read(1)
        until(lambda: sh(sandbox, 'a=$(cat /chunks); sleep 2; [ "$a" != "$(cat /chunks)" ] || echo stalled'))
        assert int(sh(sandbox, "cat /chunks")) < 30
        assert heap_kib() - before < 4096
        stalled.stdout.close()
        assert (stalled.wait(), stalled.stderr.read()) == (141, b"")


def test_a_client_that_vanishes_takes_its_command_and_its_run_along(sandbox):
    for target in (("exec", sandbox), ("run", "base")):
        with background(*target, "--", "sh", "-c", "echo started; sleep 999") as client:
            client.stdout.readline()
            client.kill()
    until(lambda: [each["id"] for each in get("/v1/sandboxes")] == [sandbox])
    until(lambda: sh(sandbox, COUNT_SLEEPERS) == "0")


def test_an_interrupt_reaches_the_command(sandbox):
    script = "trap 'echo caught; exit 9' INT; echo started; while :; do sleep 0.1; done"
    with background("exec", sandbox, "--", "sh", "-c", script) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGINT)
        assert (client.stdout.read(), client.wait()) == (b"caught\n", 9)


def test_signals_are_heard_while_the_output_is_blocked(sandbox):
    script = "trap 'touch /heard' TERM; yes & while :; do wait; done"
    with background("exec", sandbox, "--", "sh", "-c", script) as client:
        until(lambda: "pipe_write" in Path(f"/proc/{client.pid}/wchan").read_text())
        client.terminate()
        until(lambda: attempt("exec", sandbox, "test", "-e", "/heard").returncode == 0)
        client.terminate()
        assert client.wait() == 143


def test_running_out_of_memory_is_named_and_spares_the_agent(tiny):
    sandbox = brood("create", "tiny")
    hog = "dd if=/dev/zero of=/dev/null bs=240M count=1"
    assert "ran out of memory" in failure("exec", sandbox, *hog.split(), status=137)
    assert "ran out of memory" in failure("exec", sandbox, "sh", "-c", f"{hog}; exit $?", status=137)
    assert failure("exec", sandbox, "sh", "-c", "kill -KILL $$", status=137) == ""
    assert "Out of memory: Killed process" in brood("logs", sandbox)
    assert sh(sandbox, "echo alive") == "alive"
