"""Commands that outlive their clients."""

import json

from host import api, attempt, background, brood, failure, get, inspect, sh, spawn, systemctl, until


def commands(sandbox):
    return {str(each["command"]): each for each in json.loads(brood("ps", sandbox, "--json"))}


def test_it_runs_on_alone_and_is_listed_signalled_and_read_later_across_a_restart(sandbox):
    number = spawn(sandbox, "trap 'echo bye >&2; exit 3' TERM; echo hello; sleep 1000 & wait")
    until(lambda: brood("logs", sandbox, number) == "hello")
    systemctl("restart", "brood.service")
    listed = commands(sandbox)[number]
    assert (listed["argv"][:2], listed["background"], listed["exit"]) == (["sh", "-c"], True, None)
    assert sh(sandbox, f"cat /proc/{listed['pid']}/comm") == "sh"
    readers = [background("attach", sandbox, number) for _ in range(2)]
    assert [reader.stdout.readline() for reader in readers] == [b"hello\n"] * 2
    brood("kill", "-s", "TERM", sandbox, number)
    assert [(reader.communicate()[1], reader.returncode) for reader in readers] == [(b"bye\n", 3)] * 2
    route = f"/v1/sandboxes/{sandbox}/commands/{number}"
    log = get(f"{route}/log?offset=2")
    assert (log["stdout"], log["stderr"], log["next_offset"], log["exit"]["code"]) == (
        "llo\n",
        "bye\n",
        10,
        3,
    )
    assert "is not running" in failure("kill", sandbox, number)
    assert [api("DELETE", route)[0] for _ in range(2)] == [204, 404]


def test_unread_output_keeps_its_end_and_a_reader_gets_all_that_follows(tiny):
    sandbox = brood("create", "tiny")
    flood = "dd if=/dev/zero bs=1M count=4 2>/dev/null"
    number = spawn(sandbox, f"{flood}; echo end; read line; {flood}", "-i")
    route = f"/v1/sandboxes/{sandbox}/commands/{number}"
    until(lambda: commands(sandbox)[number]["output_bytes"] == (4 << 20) + 4)
    log = get(f"{route}/log")
    assert log["stdout"].endswith("\0end\n") and 1 << 20 < len(log["stdout"]) == (4 << 20) + 4 - log["offset"]
    with background("attach", sandbox, number) as reader:
        assert len(reader.stdout.readline()) == len(log["stdout"])
        assert api("POST", f"{route}/stdin?close=false", b"go\n")[0] == 204
        # The reader is not reading, so the command has to wait for it.
        until(lambda: commands(sandbox)[number]["output_bytes"] > 5 << 20)
        assert len(reader.stdout.read()) == 4 << 20
    assert reader.returncode == 0


def test_its_stdin_stays_open_between_requests_until_it_is_closed(sandbox):
    number = spawn(sandbox, "wc -c", "-i")
    route = f"/v1/sandboxes/{sandbox}/commands/{number}"
    assert api("POST", f"{route}/stdin?close=false", bytes(1 << 20))[0] == 204
    assert api("POST", f"{route}/stdin?offset={(1 << 20) - 2}", b"again")[0] == 204
    assert brood("attach", sandbox, number) == str((1 << 20) + 3)
    deaf = spawn(sandbox, "sleep 1000")
    status, error = api("POST", f"/v1/sandboxes/{sandbox}/commands/{deaf}/stdin", b"x")
    assert status == 404 and "without standard input" in error["message"]


def test_a_detached_run_keeps_its_sandbox_and_forgetting_a_command_kills_its_tree():
    sandbox = brood("run", "-d", "base", "sh", "-c", "setsid sleep 1000 & echo $!; wait")
    (number,) = commands(sandbox)
    child = until(lambda: brood("logs", sandbox, number))
    assert api("DELETE", f"/v1/sandboxes/{sandbox}/commands/{number}")[0] == 204
    until(lambda: sh(sandbox, f"test -e /proc/{child} || echo gone"))
    assert (inspect(sandbox)["state"], commands(sandbox)) == ("running", {})
    missing = brood("exec", "-d", sandbox, "no-such-program")
    assert attempt("attach", sandbox, missing).returncode == 127
