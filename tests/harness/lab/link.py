"""Carries connections to the lab's loopback over the lab's standard input and output.

`link.py inside` is the lab's command. `link.py outside FROM TO COMMAND…` has those streams as files, listens
at the same addresses in a network namespace of its own, and runs COMMAND. So the lab needs no network
card, and the machine no tap.
"""

import contextlib
import enum
import functools
import itertools
import json
import os
import queue
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import BinaryIO

LOOPBACK = "127.0.0.1"
# The last gives each connection a root shell in the lab.
API, HTTPS, SHELL = 7070, 443, 7022
# The connection's number, the kind, and the length of what follows.
HEADER = struct.Struct(">IBI")
FAILURE = 125
# In seconds. It only ends a script that would otherwise hang.
PATIENCE = 300


class Kind(enum.IntEnum):
    # With the port, in decimal.
    OPEN = 0
    # With no bytes, the end of that direction.
    DATA = 1
    # The sender's socket takes no more.
    BROKEN = 2


def in_background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def reach(port: int) -> socket.socket:
    if port == SHELL:
        ours, theirs = socket.socketpair()
        with theirs:
            end = theirs.fileno()
            in_background(subprocess.Popen(["bash"], stdin=end, stdout=end, stderr=end).wait)
        return ours
    connection = socket.create_connection((LOOPBACK, port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class Link:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self.incoming, self.outgoing, self.sending = incoming, outgoing, threading.Lock()
        # These have no bound, so that a client that stops reading holds up no other.
        self.inboxes: dict[int, queue.SimpleQueue[bytes]] = {}
        self.broken: set[int] = set()
        self.numbers = itertools.count()

    def send(self, number: int, kind: Kind, data: bytes = b"") -> None:
        with self.sending:
            self.outgoing.write(HEADER.pack(number, kind, len(data)) + data)
            self.outgoing.flush()

    def receive(self) -> None:
        while len(header := self.incoming.read(HEADER.size)) == HEADER.size:
            number, kind, length = HEADER.unpack(header)
            data = self.incoming.read(length)
            if kind == Kind.OPEN:
                self.inboxes[number] = inbox = queue.SimpleQueue[bytes]()
                self.carry(number, reach(int(data)), inbox)
            elif kind == Kind.BROKEN:
                self.broken.add(number)
            elif found := self.inboxes.get(number):
                found.put(data)

    def accept(self, listener: socket.socket) -> None:
        while True:
            (connection, _), number = listener.accept(), next(self.numbers)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.inboxes[number] = inbox = queue.SimpleQueue[bytes]()
            self.send(number, Kind.OPEN, b"%d" % listener.getsockname()[1])
            self.carry(number, connection, inbox)

    def carry(self, number: int, connection: socket.socket, inbox: queue.SimpleQueue[bytes]) -> None:
        def read() -> None:
            with contextlib.suppress(OSError):
                while (data := connection.recv(65536)) and number not in self.broken:
                    self.send(number, Kind.DATA, data)
            self.send(number, Kind.DATA)

        def write() -> None:
            with connection:
                reader = in_background(read)
                try:
                    while data := inbox.get():
                        connection.sendall(data)
                    connection.shutdown(socket.SHUT_WR)
                except OSError:
                    self.send(number, Kind.BROKEN)
                reader.join()
            del self.inboxes[number]

        in_background(write)


def run_in_lab(script: str) -> str:
    """For COMMAND to call. Returns the output of a script that root runs in the lab, and that must succeed."""
    with socket.create_connection((LOOPBACK, SHELL), PATIENCE) as shell:
        shell.sendall(f"(set -e\n{script}\n) </dev/null; printf '\\n%d' $?; exit\n".encode())
        output, _, status = shell.makefile().read().rpartition("\n")
    if status != "0":
        raise RuntimeError(f"a script in the lab ended with status {status}:\n{output}")
    return output.strip()


def exit_status(return_code: int) -> int:
    """As a shell gives it, since Python's is negative after a signal."""
    return return_code if return_code >= 0 else 128 - return_code


def inside() -> int:
    def key(*arguments: str) -> str:
        return subprocess.check_output(["brood", "key", "create", *arguments], text=True).strip()

    keys = {"BROOD_TEST_KEY": key("client"), "BROOD_TEST_ADMIN_KEY": key("admin", "--admin")}
    print(json.dumps(keys), flush=True)
    Link(sys.stdin.buffer, sys.stdout.buffer).receive()
    return subprocess.call(["journalctl", "-q", "-n", "40", "-p", "warning", "-u", "brood*"], stdout=2)


def outside(from_lab: str, to_lab: str, *command: str) -> int:
    # In the order in which the lab's shell opens them, since opening a FIFO waits for its other end.
    outgoing, incoming = open(to_lab, "wb"), open(from_lab, "rb")  # noqa: SIM115
    if not (keys := incoming.readline()):
        return FAILURE
    link = Link(incoming, outgoing)
    for port in (API, HTTPS, SHELL):
        in_background(functools.partial(link.accept, socket.create_server((LOOPBACK, port))))
    environment = {**os.environ, **json.loads(keys), "BROOD_TEST_URL": f"http://{LOOPBACK}:{API}"}
    client = subprocess.Popen(command, env=environment)

    def receive() -> None:
        link.receive()
        print("the lab stopped before its client", file=sys.stderr)
        client.terminate()

    in_background(receive)
    return exit_status(client.wait())


if __name__ == "__main__":
    # Python's own exit would wait for the streams that other threads are reading.
    os._exit(inside() if sys.argv[1] == "inside" else outside(*sys.argv[2:]))
