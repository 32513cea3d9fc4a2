"""Terminals, progress bars and background commands, through the CLI on a real pty."""

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import termios
import time

import pytest
from host import IMAGES, PATIENCE, attempt, background, brood, failure, sh, spawn, until
from registry import faulty, read_image


@pytest.fixture
def box(tiny):
    return brood("create", "tiny")


class Terminal:
    """The user's side of a pty."""

    def __init__(self, keyboard, line, client, settings):
        self.keyboard, self.line, self.client, self.settings = keyboard, line, client, settings
        self.screen = b""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, text):
        """Reads up to the end of `text`, and returns what came before it."""
        deadline = time.monotonic() + PATIENCE
        while text.encode() not in self.screen:
            left = deadline - time.monotonic()
            assert left > 0 and select.select([self.keyboard], [], [], left)[0], (text, self.screen[-1000:])
            self.screen += os.read(self.keyboard, 4096)
        before, _, self.screen = self.screen.partition(text.encode())
        return before

    def is_raw(self):
        return not termios.tcgetattr(self.line)[3] & (termios.ICANON | termios.ISIG | termios.ECHO)

    def status(self):
        """The client's exit status. However it ended, the terminal is as it was."""
        status = self.client.wait(PATIENCE)
        assert termios.tcgetattr(self.line) == self.settings
        return status


@contextlib.contextmanager
def on_terminal(*arguments, size=(31, 101)):
    keyboard, line = os.openpty()
    termios.tcsetwinsize(line, size)
    settings = termios.tcgetattr(line)
    client = subprocess.Popen(
        ["brood", *arguments],
        stdin=line,
        stdout=line,
        stderr=line,
        env={**os.environ, "TERM": "vt220"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    try:
        yield Terminal(keyboard, line, client, settings)
    finally:
        client.kill()
        client.wait()
        os.close(line)
        os.close(keyboard)


def commands(sandbox):
    return {str(each["command"]): each for each in json.loads(brood("ps", sandbox, "--json"))}


def test_a_terminal_has_our_size_and_keys_and_gives_the_status(box):
    script = """
        trap 'stty size' WINCH
        trap 'echo interrupted; exit 7' INT
        echo "$TERM $(stty size)"
        read line; echo "got $line" >&2
        while :; do sleep 0.2; done
    """
    with on_terminal("exec", "-it", box, "sh", "-c", script) as terminal:
        terminal.expect("vt220 31 101\r\n")
        assert terminal.is_raw()
        terminal.type("tyo\x7fped\r")
        terminal.expect("got typed\r\n")
        termios.tcsetwinsize(terminal.keyboard, (40, 132))
        terminal.expect("40 132\r\n")
        terminal.type("\x03")
        terminal.expect("interrupted\r\n")
        assert terminal.status() == 7


def test_a_pull_has_a_bar_for_its_layer_and_stops_on_an_interrupt():
    image = read_image("tiny")
    (layer,) = json.loads(image[0])["layers"]
    brood("gc")
    with faulty(image) as server, on_terminal("run", f"{server.host}/stalled", "true") as terminal:
        terminal.expect(layer["digest"].removeprefix("sha256:")[:8])
        terminal.expect("█")
        terminal.expect("░")
        terminal.type("\x03")
        assert terminal.status() != 0
        assert server.abandoned.wait(PATIENCE)


def test_a_copy_has_a_bar_each_way(box, tmp_path):
    sent, back = tmp_path / "sent", tmp_path / "back"
    sent.write_bytes(os.urandom(4 << 20))
    for source, destination in ((sent, f"{box}:/file"), (f"{box}:/file", back)):
        with on_terminal("cp", source, destination) as terminal:
            terminal.expect("/4.00 MiB")
            assert terminal.status() == 0
    assert back.read_bytes() == sent.read_bytes()


def test_the_terminal_is_restored_after_a_signal_or_a_failure(box):
    command = ("exec", "-it", box, "sh", "-c", "echo started; sleep 999")
    for number in (signal.SIGTERM, signal.SIGHUP):
        with on_terminal(*command) as terminal:
            terminal.expect("started")
            assert terminal.is_raw()
            terminal.client.send_signal(number)
            assert terminal.status() == 128 + number
    until(lambda: commands(box) == {})
    with on_terminal(*command) as terminal:
        terminal.expect("started")
        brood("rm", box)
        terminal.expect("brood: ")
        assert terminal.status() == 125


def test_with_no_terminal_of_ours_a_command_gets_a_usual_one_but_no_keys(tiny):
    assert "not a TTY" in failure("run", "-it", "tiny", "true")
    result = attempt("run", "-t", "tiny", "sh", "-c", "stty size >&2; exit 3")
    assert (result.stdout, result.stderr, result.returncode) == (b"24 80\r\n", b"", 3)


def test_a_detached_terminal_waits_for_the_next_client(box):
    script = 'echo started; while read line; do echo "got $line at $(stty size)"; done; exit 5'
    number = brood("exec", "-dit", box, "sh", "-c", script)
    with on_terminal("attach", "-i", box, number) as terminal:
        terminal.expect("started")
        terminal.type("one\r\x10\x11")
        terminal.expect("detached")
        assert terminal.status() == 0
    with on_terminal("attach", "-i", box, number, size=(50, 90)) as terminal:
        terminal.expect("got one")

        # The new size travels beside the keys, which may overtake it.
        def is_resized():
            terminal.type("two\r")
            terminal.expect("got two at ")
            return "50 90" in brood("logs", box, number)

        until(is_resized)
        terminal.type("\x04")
        assert terminal.status() == 5


def test_a_background_command_outlives_a_reader_and_takes_input_from_the_next(box):
    number = brood("exec", "-di", box, "sh", "-c", "echo started; cat; echo ended >&2; exit 4")
    with background("attach", box, number) as reader:
        assert reader.stdout.readline() == b"started\n"
        reader.send_signal(signal.SIGINT)
        assert reader.wait() == 130
    assert commands(box)[number]["exit"] is None
    result = attempt("attach", "-i", box, number, input=b"\xffinput\n")
    assert (result.stdout, result.stderr, result.returncode) == (b"started\n\xffinput\n", b"ended\n", 4)
    log = attempt("logs", box, number)
    assert (log.stdout, log.stderr, log.returncode) == (result.stdout, result.stderr, 0)
    assert "no command 999" in failure("attach", box, 999)


def test_a_detached_run_is_listed_and_can_be_signalled(tiny):
    script = "trap 'echo heard' USR1; echo started; while :; do sleep 0.2; done"
    box = brood("run", "-d", "tiny", "sh", "-c", script)
    ((number, command),) = commands(box).items()
    assert (command["argv"], command["background"]) == (["sh", "-c", script], True)
    until(lambda: brood("logs", box, number) == "started")
    brood("kill", "-s", "USR1", box, number)
    until(lambda: brood("logs", box, number) == "started\nheard")
    brood("kill", box, number)
    assert attempt("attach", box, number).returncode == 137
    assert "signalled (137)" in brood("ps", box)


def test_a_command_that_closes_its_terminal_is_not_hung_up_on(box):
    script = "exec </dev/null >/log 2>&1; sleep 1; echo back >/dev/tty"
    assert brood("exec", "-t", box, "sh", "-c", script) == "back"


def test_a_guests_escape_sequences_reach_a_pipe_but_not_a_terminal(box, tmp_path):
    written = b"\x1b]0;title\x07\x1b[2Jhello\xc2\x9b!"
    script = r"printf '\033]0;title\007\033[2Jhello\302\233!\n'"
    sh(box, f"{script} | tee /file >/dev/console")
    to_stdout, to_stderr = spawn(box, script), spawn(box, f"{script} >&2")
    service = {"image": f"oci:{IMAGES}/tiny", "mem_limit": "64m", "command": ["sh", "-c", script]}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"one": service}}))
    compose = ("compose", "-f", tmp_path / "compose.yaml")
    assert attempt(*compose, "up").returncode == 0

    def piped(arguments):
        result = attempt(*arguments)
        return result.stdout + result.stderr

    for arguments in (
        ("logs", box),
        ("logs", box, to_stdout),
        ("logs", box, to_stderr),
        ("file", "cat", box, "/file"),
        (*compose, "logs"),
    ):
        until(lambda arguments=arguments: written in piped(arguments))
        with on_terminal(*arguments) as terminal:
            shown = terminal.expect("!")
            assert shown.endswith(b"hello ") and b"\x1b" not in shown and b"title" not in shown, arguments
            assert terminal.status() == 0
