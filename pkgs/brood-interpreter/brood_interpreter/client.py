"""The connection on which one cell's events go out."""

import json
import select
import socket
import time

from .protocol import Event

# Proxies and HTTP libraries give up on an answer that stays silent for long.
KEEPALIVE_SECONDS = 20


class Client:
    """Its answer is HTTP's chunks, with one event in each. A client that has left is no error: it gets nothing."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.has_left = False
        self.last_sent = time.monotonic()

    def send(self, event: Event) -> None:
        # ASCII, because the Python SDK takes U+2028 and the like for the end of a line.
        self.send_chunk(json.dumps(event).encode() + b"\n")

    def end(self) -> None:
        self.send({"type": "end_of_execution"})
        self.send_chunk(b"")

    def send_chunk(self, chunk: bytes) -> None:
        if self.has_left:
            return
        try:
            self.connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        except OSError:
            self.has_left = True
        self.last_sent = time.monotonic()

    def check(self) -> None:
        """Notices if it has hung up, and sends it a sign of life if one is due."""
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        if poll.poll(0):
            self.has_left = True
        if time.monotonic() - self.last_sent >= KEEPALIVE_SECONDS:
            self.send({"type": "keepalive"})
