"""The kernel's standard output and error.

Its child processes share them, and Node.js makes the pipes that it is given non-blocking. A write to a full one would
then fail.
"""

import ctypes
import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

LIBC = ctypes.CDLL(None)


class WaitingFile(io.FileIO):
    def write(self, data: Any) -> int:
        while (written := super().write(data)) is None:
            os.set_blocking(self.fileno(), True)
        return written


def open_by_lines(fd: int) -> TextIO:
    """Python would hold back what goes to a pipe, and clients are to see each line as it is printed."""
    buffer = io.BufferedWriter(WaitingFile(fd, "w", closefd=False))
    return io.TextIOWrapper(buffer, encoding="utf-8", errors="backslashreplace", line_buffering=True)


def restore_blocking() -> None:
    """For the programs that the next cell runs."""
    for fd in (1, 2):
        with suppress(OSError):
            os.set_blocking(fd, True)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # A cell may have closed or replaced one.
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    # Libraries in C have buffers of their own.
    LIBC.fflush(None)
