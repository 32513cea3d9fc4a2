"""The kernel's events, and the interrupts that must not cut one in half."""

import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..protocol import EVENTS_FD, Event
from .results import to_plain
from .streams import flush_output


class Channel:
    def __init__(self) -> None:
        # Only this process sends. So the factory's warm-up goes nowhere, and neither do the events of a cell's forks.
        self.owner: int | None = None
        self.lock = threading.Lock()
        self.is_in_cell = False
        self.is_main_thread_sending = False
        self.has_interrupt_waiting = False

    def open(self) -> None:
        self.owner = os.getpid()
        self.file = open(EVENTS_FD, "wb")  # noqa: SIM115 (it stays open for the process's life)
        os.set_inheritable(EVENTS_FD, False)

    def is_owner(self) -> bool:
        return self.owner == os.getpid()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Outside this, an interrupt has come too late for its cell, and is dropped."""
        signal.signal(signal.SIGINT, self.interrupt)
        self.has_interrupt_waiting = False
        self.is_in_cell = True
        try:
            yield
        finally:
            self.is_in_cell = False
            signal.signal(signal.SIGINT, self.interrupt)

    def interrupt(self, _number: int, _frame: object) -> None:
        if self.is_main_thread_sending:
            self.has_interrupt_waiting = True
        elif self.is_in_cell:
            raise KeyboardInterrupt

    def send(self, event: Event) -> None:
        if not self.is_owner():
            return
        line = json.dumps(event, default=to_plain, skipkeys=True).encode() + b"\n"
        flush_output()
        if threading.current_thread() is not threading.main_thread():
            self.write(line)
            return
        self.is_main_thread_sending = True
        try:
            self.write(line)
        finally:
            self.is_main_thread_sending = False
        if self.has_interrupt_waiting and self.is_in_cell:
            self.has_interrupt_waiting = False
            raise KeyboardInterrupt

    def write(self, line: bytes) -> None:
        with self.lock:
            self.file.write(line)
            self.file.flush()
