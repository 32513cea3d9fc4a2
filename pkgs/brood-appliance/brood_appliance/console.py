"""The screen and the serial port, either of which a machine may lack."""

import os
import select
import termios
from contextlib import suppress
from dataclasses import dataclass

SCREEN = "/dev/tty1"
SERIAL_PORT = "/dev/ttyS0"
WRITE_SECONDS = 2
LOCAL_MODES = 3


@dataclass(frozen=True)
class Console:
    descriptor: int
    is_screen: bool

    def write(self, text: str) -> None:
        """Gives up on a line that nobody drains, so that it cannot hold up the other console."""
        data = text.encode("ascii", errors="replace")
        with suppress(OSError):
            while data and select.select([], [self.descriptor], [], WRITE_SECONDS)[1]:
                data = data[os.write(self.descriptor, data) :]


def open_all(echoes: bool) -> list[Console]:
    consoles = []
    for path in (SCREEN, SERIAL_PORT):
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError:
            continue
        try:
            modes = termios.tcgetattr(descriptor)
            modes[LOCAL_MODES] = termios.ICANON | (termios.ECHO | termios.ECHOE if echoes else 0)
            # What was typed before now answers no question.
            termios.tcsetattr(descriptor, termios.TCSANOW, modes)
            termios.tcflush(descriptor, termios.TCIFLUSH)
        except termios.error:
            # Linux has a ttyS0 even where the machine has none.
            os.close(descriptor)
            continue
        consoles.append(Console(descriptor, is_screen=path == SCREEN))
    return consoles


def close_all(consoles: list[Console]) -> None:
    for console in consoles:
        os.close(console.descriptor)


def read_line(consoles: list[Console], seconds: float | None = None) -> str | None:
    """From whichever has one first. Raises EOFError if that console was hung up, and has to be opened again."""
    ready, _, _ = select.select([it.descriptor for it in consoles], [], [], seconds)
    if not ready:
        return None
    try:
        line = os.read(ready[0], 4096)
    except OSError:
        raise EOFError from None
    if not line:
        raise EOFError
    return line.decode(errors="replace").strip()


def printable(text: str) -> str:
    """A disk's model or a template's error must not steer the terminal."""
    return "".join(it if it.isprintable() else " " for it in text)
