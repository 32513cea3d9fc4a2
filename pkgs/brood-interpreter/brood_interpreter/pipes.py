"""The pipes that the server reads from a kernel, and the events that their bytes become."""

import codecs
import fcntl
import json
import os
import time
from abc import ABC, abstractmethod

from .protocol import MAX_EVENT_BYTES, Event, error_event


class Pipe(ABC):
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.has_ended = False

    def read(self) -> list[Event]:
        """Takes all that the pipe holds now, and never waits."""
        try:
            data = os.read(self.fd, fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return []
        self.has_ended = not data
        return self.events_in(data)

    @abstractmethod
    def events_in(self, data: bytes) -> list[Event]: ...


class OutputPipe(Pipe):
    def __init__(self, fd: int, name: str) -> None:
        super().__init__(fd)
        self.name = name
        # A read can end within a character.
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def events_in(self, data: bytes) -> list[Event]:
        text = self.decoder.decode(data)
        return [{"type": self.name, "text": text, "timestamp": time.time_ns()}] if text else []


class EventPipe(Pipe):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self.line = bytearray()

    def events_in(self, data: bytes) -> list[Event]:
        *endings, rest = data.split(b"\n")
        events = []
        for ending in endings:
            self.add(ending)
            events.append(parse(self.line))
            self.line.clear()
        self.add(rest)
        return events

    def add(self, piece: bytes) -> None:
        # The rest of a line that is over the limit is not needed.
        if len(self.line) <= MAX_EVENT_BYTES:
            self.line += piece


def parse(line: bytearray) -> Event:
    too_large = error_event(
        "ResultTooLarge", f"a result is over {MAX_EVENT_BYTES >> 20} MiB; write it to a file"
    )
    if len(line) > MAX_EVENT_BYTES:
        return too_large
    try:
        event = strict(json.loads(line, parse_constant=lambda _: None))
    except (ValueError, RecursionError) as error:
        return error_event("UnreadableResult", f"the context sent what is not JSON: {error}")
    return event if len(json.dumps(event)) < MAX_EVENT_BYTES else too_large


def strict(event: Event) -> Event:
    """Replaces halves of surrogate pairs, which Python and JavaScript allow in a string and other readers refuse."""
    cleaned: Event = json.loads(json.dumps(event, ensure_ascii=False).encode(errors="replace"))
    return cleaned
