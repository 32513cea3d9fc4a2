"""Running programs and waiting, each under a deadline."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence


class Failure(Exception):
    """Something that the operator is told, in a sentence."""


class CommandFailed(Failure):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def say(line: str) -> None:
    # One write, so that the lines of a batch's hosts do not mix.
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def run(
    what: str,
    command: Sequence[str],
    seconds: float,
    *,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    show_progress: bool = False,
) -> str:
    """Returns the command's output. `what` names it in an error."""
    # Files, because a pipe would stay open for as long as any child of the command lives.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        try:
            status = subprocess.run(
                command,
                input=stdin.encode(),
                stdout=out,
                stderr=None if show_progress else err,
                env=env,
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            raise Failure(f"{what} did not end within {seconds:g} s") from None
        except OSError as error:
            raise Failure(f"{what} could not start {command[0]}: {error.strerror}") from None
        out.seek(0)
        err.seek(0)
        output = out.read()
        if status != 0:
            detail = "".join(f"\n    {line}" for line in (output + err.read()).splitlines()[-30:])
            raise CommandFailed(f"{what} failed with status {status}{detail}", status)
        return output


def polls(seconds: float) -> Iterator[None]:
    """Yields at once, then at growing intervals, and a last time at the deadline."""
    deadline = time.monotonic() + seconds
    pause = 0.05
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 3)
        yield
