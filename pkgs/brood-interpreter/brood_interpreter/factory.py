"""The factory is a process that has imported Python's libraries once, and forks a kernel whenever the server asks.

The server cannot fork them itself, since it has threads.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from .protocol import CELLS_FD, EVENTS_FD

HERE = Path(__file__).parent
# Given with -e, its `require` and `import()` look for packages from the context's folder, as at Node's own prompt.
NODE_SCRIPT = "require(process.argv[1])((name, options) => import(name, options))"
PROGRAMS = {
    "javascript": ["node", "-e", NODE_SCRIPT, f"{HERE}/javascript/kernel.js"],
    "bash": ["bash", f"{HERE}/bash/start.sh"],
}
MAX_REQUEST_BYTES = 64 << 10


@dataclass(frozen=True)
class Ends:
    """A new kernel, and the server's ends of its pipes."""

    pid: int
    cells: int
    stdout: int
    stderr: int
    events: int
    # It gets one line, with the status that the kernel ended with.
    exit: int


class Factory:
    """The server's side. Make it before any thread."""

    def __init__(self, close_in_factory: socket.socket) -> None:
        self.link, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.lock = threading.Lock()
        if os.fork() == 0:
            self.link.close()
            close_in_factory.close()
            run_and_exit(lambda: serve(other_end))
        other_end.close()

    def start(self, language: str, folder: str) -> Ends:
        with self.lock:
            self.link.send(json.dumps([language, folder]).encode())
            answer, fds, _, _ = socket.recv_fds(self.link, MAX_REQUEST_BYTES, 5)
        if not fds:
            raise OSError(answer.decode() or "the process that makes contexts has ended")
        return Ends(int(answer), *fds)


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    """For the child of a fork, which must never return into its parent's code."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(link: socket.socket) -> None:
    # Imported only here, so that the server stays small.
    from .python.kernel import prepare

    run_python = prepare()
    # The keepers are then reaped without a wait.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while request := link.recv(MAX_REQUEST_BYTES):
        language, folder = json.loads(request)
        try:
            if os.fork() == 0:
                run_and_exit(lambda: keep(link, language, folder, run_python))  # noqa: B023 (it runs at once)
        except OSError as error:
            link.send(str(error).encode())


def keep(link: socket.socket, language: str, folder: str, run_python: Callable[[], None]) -> None:
    """Starts a kernel and reports its end. Its pipes cannot show that, since its children may hold them open."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        if language in PROGRAMS and not shutil.which(PROGRAMS[language][0]):
            raise OSError(f"the template has no {PROGRAMS[language][0]}")
        os.chdir(folder)
        cells_out, cells_in = os.pipe()
        pipes = [os.pipe() for _ in range(4)]
        stdout, stderr, events, exit_report = (writing for _, writing in pipes)
        pid = os.fork()
    except OSError as error:
        link.send(str(error).encode())
        return
    if pid == 0:
        link.close()
        take_descriptors(stdout, stderr, cells_out, events)
        run_and_exit(lambda: become_kernel(language, run_python))

    servers_ends = [cells_in, *(reading for reading, _ in pipes)]
    socket.send_fds(link, [str(pid).encode()], servers_ends)
    link.close()
    for fd in [*servers_ends, stdout, stderr, cells_out, events]:
        os.close(fd)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.write(exit_report, json.dumps({"status": status}).encode() + b"\n")


def take_descriptors(stdout: int, stderr: int, cells: int, events: int) -> None:
    """Leaves the process with nothing open but what protocol.py names."""
    sources = [os.open(os.devnull, os.O_RDONLY), stdout, stderr, cells, events]
    # By way of high numbers, since a source may have the number of a target.
    spares = [os.dup2(source, 100 + at) for at, source in enumerate(sources)]
    for spare, target in zip(spares, [0, 1, 2, CELLS_FD, EVENTS_FD], strict=True):
        os.dup2(spare, target)
    os.closerange(EVENTS_FD + 1, max(spares) + 1)


def become_kernel(language: str, run_python: Callable[[], None]) -> None:
    os.setsid()
    # When memory runs out, a context is to go and not the server.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
    if language == "python":
        run_python()
        return
    # A cell's programs would inherit it if these were ignored. Python ignores the first two, and a script that starts the
    # server with `&` has it ignore the third.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    argv = PROGRAMS[language]
    os.execvp(argv[0], argv)
