"""The server's end of a kernel: it sends cells, passes on what comes of them, and interrupts."""

import contextlib
import math
import os
import select
import signal
import threading
import time

from .client import KEEPALIVE_SECONDS, Client
from .factory import Factory
from .languages import encode
from .pipes import EventPipe, OutputPipe
from .protocol import Cell, Event, error_event

REPEAT_SECONDS = 0.1


class Kernel:
    def __init__(self, factory: Factory, language: str, folder: str) -> None:
        ends = factory.start(language, folder)
        self.language = language
        self.pid = ends.pid
        self.cells = ends.cells
        os.set_blocking(self.cells, False)
        self.outputs = [OutputPipe(ends.stdout, "stdout"), OutputPipe(ends.stderr, "stderr")]
        self.events = EventPipe(ends.events)
        self.exit = EventPipe(ends.exit)
        self.pipes = [*self.outputs, self.events, self.exit]
        self.count = 0
        self.next_interrupt: float | None = None
        # Says how the process ended, once it has.
        self.ending: str | None = None
        self.was_killed = False
        # A cell holds it while it runs, so that its output is not discarded.
        self.reading = threading.Lock()
        threading.Thread(target=self.discard_between_cells, daemon=True).start()

    def kill(self) -> None:
        self.was_killed = True
        self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        """As with Ctrl-C in a terminal, the processes that it started get the signal too."""
        if self.ending is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def has_ended(self) -> bool:
        with self.reading:
            if self.ending is None:
                self.read()
        return self.ending is not None

    def run(self, cell: Cell, client: Client) -> None:
        """Returns when the cell has ended. It is interrupted if its client leaves, which is how SDKs time out."""
        with self.reading:
            unsent = memoryview(encode(self.language, cell))
            has_started = False
            self.next_interrupt = None
            while self.ending is None:
                unsent = self.send(unsent)
                self.wait(client, is_sending=bool(unsent))
                for event in self.read():
                    if event["type"] == "started":
                        has_started = True
                        self.count += not cell.is_rehearsal
                        client.send({"type": "number_of_executions", "execution_count": self.count})
                    elif event["type"] == "done" and has_started:
                        return
                    elif has_started or event["type"] == "stderr":
                        # Before the start, only the last words of a kernel that fails belong to this cell.
                        client.send(event)
                client.check()
                if client.has_left and has_started:
                    self.interrupt()
            client.send(error_event("ContextEnded", f"the context {self.ending}, and its state is lost"))

    def interrupt(self) -> None:
        """Bash and Node.js can miss a signal, so they get one at intervals until the cell ends.

        Their first comes after an interval too, since Node.js has no handler for a moment as a cell begins. Python gets
        only one, since a second would cut short its cleaning up.
        """
        now = time.monotonic()
        is_python = self.language == "python"
        if self.next_interrupt is None:
            self.next_interrupt = now if is_python else now + REPEAT_SECONDS
        if now >= self.next_interrupt:
            self.signal(signal.SIGINT)
            self.next_interrupt = math.inf if is_python else now + REPEAT_SECONDS

    def send(self, unsent: memoryview) -> memoryview:
        """Writes what fits, and returns the rest. A kernel may not read on until its own output has been read."""
        try:
            return unsent[os.write(self.cells, unsent) :]
        except BlockingIOError:
            return unsent
        except BrokenPipeError:
            return unsent[:0]

    def poll(self) -> select.poll:
        poll = select.poll()
        for pipe in self.pipes:
            if not pipe.has_ended:
                poll.register(pipe.fd, select.POLLIN)
        return poll

    def wait(self, client: Client, is_sending: bool) -> None:
        poll = self.poll()
        if is_sending:
            poll.register(self.cells, select.POLLOUT)
        if not client.has_left:
            poll.register(client.connection, select.POLLRDHUP)
        is_repeating = client.has_left and self.language != "python"
        poll.poll(1000 * (REPEAT_SECONDS if is_repeating else KEEPALIVE_SECONDS))

    def read(self) -> list[Event]:
        """Reads in the reverse of the order in which a kernel writes, so that no event overtakes the output before it."""
        exits = self.exit.read()
        events = self.events.read()
        output = [event for pipe in self.outputs for event in pipe.read()]
        if self.ending is None and (exits or self.exit.has_ended):
            self.ending = self.describe(exits[0]["status"] if exits else -signal.SIGKILL)
        kinds = [event["type"] for event in events]
        up_to_start = kinds.index("started") + 1 if "started" in kinds else 0
        return events[:up_to_start] + output + events[up_to_start:]

    def describe(self, status: int) -> str:
        if self.was_killed:
            return "was restarted or removed"
        if status == -signal.SIGKILL:
            return "was killed, probably for lack of memory"
        if status < 0:
            return f"was ended by signal {-status}"
        return f"exited with status {status}"

    def discard_between_cells(self) -> None:
        """What a cell leaves running would otherwise stand still once it has filled a pipe."""
        while True:
            with self.reading:
                self.read()
                if all(pipe.has_ended for pipe in self.pipes):
                    break
                poll = self.poll()
            poll.poll()
        for fd in [self.cells, *(pipe.fd for pipe in self.pipes)]:
            os.close(fd)
