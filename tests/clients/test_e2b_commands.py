"""Commands and terminals, through E2B's Python SDK."""

import asyncio
import hashlib

import e2b
import pytest
from e2b import AsyncSandbox, PtySize, Sandbox
from lab import PATIENCE, sh, until


@pytest.fixture
def sandbox():
    return Sandbox.create()


@pytest.mark.old_too
@pytest.mark.both_ways
def test_a_command_runs_as_user_at_home_and_reports_how_it_ended(sandbox):
    run, heard = sandbox.commands.run, []
    result = run("echo $USER $HOME $PWD $A; echo é >&2", envs={"A": "b c"}, on_stderr=heard.append)
    assert (result.stdout, result.exit_code, heard) == ("user /home/user /home/user b c\n", 0, ["é\n"])
    assert run("id -un; pwd", user="root", cwd="/tmp").stdout == "root\n/tmp\n"
    assert run("echo $E2B_SANDBOX_ID $E2B_TEMPLATE_ID").stdout == f"{sandbox.sandbox_id} base\n"
    assert run("pwd", cwd="~/..").stdout == "/home\n"
    with pytest.raises(e2b.CommandExitException) as failure:
        run("echo no >&2; touch /etc/x 2>&- || exit 3")
    assert (failure.value.exit_code, failure.value.stderr, failure.value.error) == (
        3,
        "no\n",
        "exit status 3",
    )
    with pytest.raises(e2b.InvalidArgumentException, match="/absent"):
        run("true", cwd="/absent")
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        run("true", user="nobody-here")
    with pytest.raises(e2b.TimeoutException):
        run("sleep 1000", timeout=3)
    until(lambda: sandbox.commands.list() == [])


@pytest.mark.old_too
@pytest.mark.both_ways
def test_a_background_command_is_listed_fed_reconnected_to_and_killed(sandbox):
    commands = sandbox.commands
    cat = commands.run(
        "echo $$ >pid; cat", background=True, stdin=True, envs={"A": "1"}, cwd="/tmp", timeout=0
    )
    cat.disconnect()
    (info,) = commands.list()
    assert (info.pid, info.cmd, info.args[-1], info.envs, info.cwd) == (
        cat.pid,
        "/bin/bash",
        "echo $$ >pid; cat",
        {"A": "1"},
        "/tmp",
    )
    again = commands.connect(cat.pid)
    commands.send_stdin(cat.pid, "one\n")
    again.send_stdin(b"two\n")
    again.close_stdin()
    assert again.wait().stdout == "one\ntwo\n" and int(sandbox.files.read("/tmp/pid")) == cat.pid

    sleeper = commands.run("sleep 1000", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="without standard input"):
        commands.send_stdin(sleeper.pid, "x")
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException, match="code -1"):
        sleeper.wait()
    assert not commands.kill(sleeper.pid) and commands.list() == []
    with pytest.raises(e2b.NotFoundException):
        commands.connect(99999)


@pytest.mark.both_ways
def test_streams_larger_than_every_buffer_arrive_whole(sandbox):
    assert sandbox.commands.run("seq 500000", timeout=PATIENCE).stdout.split() == [
        *map(str, range(1, 500001))
    ]
    chunks = [bytes([n]) * 300_000 for n in range(4)]
    digest = sandbox.commands.run("sha256sum", background=True, stdin=True, timeout=PATIENCE)
    sandbox.commands.stream_input(digest.pid, chunks, timeout=PATIENCE)
    digest.close_stdin()
    assert digest.wait().stdout.split()[0] == hashlib.sha256(b"".join(chunks)).hexdigest()


@pytest.mark.old_too
def test_a_terminal_is_typed_into_resized_and_reconnected_to(sandbox):
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "seen"}, timeout=0), []
    terminal.disconnect()
    terminal = sandbox.pty.connect(terminal.pid, timeout=0)
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"echo $A $TERM $(stty size); exit\n")
    assert terminal.wait(on_pty=output.append).exit_code == 0
    assert b"seen xterm-256color 30 100\r\n" in b"".join(output)
    other = sandbox.pty.create(PtySize(rows=24, cols=80))
    assert sandbox.pty.kill(other.pid)


@pytest.mark.old_too
@pytest.mark.both_ways
def test_a_sandbox_that_is_killed_during_a_command_is_reported_as_such(sandbox):
    with pytest.raises(getattr(e2b, "SandboxNotRunningException", e2b.TimeoutException), match="deleted"):
        sandbox.commands.run("echo; sleep 1000", on_stdout=lambda _: sandbox.kill())


@pytest.mark.both_ways
def test_a_command_outlives_the_daemon(sandbox):
    reader = sandbox.commands.run('read line; echo "$line"', background=True, stdin=True, timeout=0)
    sh("systemctl restart brood.service")
    with pytest.raises(e2b.TimeoutException, match="restarting"):
        reader.wait()
    reader = sandbox.commands.connect(reader.pid)
    reader.send_stdin("later\n")
    assert reader.wait().stdout == "later\n"


@pytest.mark.old_too
@pytest.mark.both_ways
def test_the_async_sdk_runs_commands_side_by_side_and_watches():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            events, output = asyncio.Queue(), []
            watch = await sandbox.files.watch_dir("/tmp", events.put_nowait, timeout=0)
            results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(8)))
            assert [it.stdout for it in results] == [f"{n}\n" for n in range(8)]
            await sandbox.files.write("/tmp/a", "text")
            assert [(await events.get()).type.value for _ in range(3)] == ["create", "chmod", "write"]
            await watch.stop()

            terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), output.append, timeout=0)
            await sandbox.pty.send_stdin(terminal.pid, b"tr a-z A-Z </tmp/a; exit 4\n")
            with pytest.raises(e2b.CommandExitException, match="code 4"):
                await terminal.wait()
            assert b"TEXT" in b"".join(output)

            await sandbox.pause()
            assert await (await AsyncSandbox.connect(sandbox.sandbox_id)).files.read("/tmp/a") == "text"
        assert await AsyncSandbox.list().next_items() == []

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
