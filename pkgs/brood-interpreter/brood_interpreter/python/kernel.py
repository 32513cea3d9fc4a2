"""Warms Python up once, in the factory, and then runs the cells of one context."""

import gc
import importlib
import json
import multiprocessing
import os
import random
import site
import socket
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy

from ..protocol import CELLS_FD, Cell, error_event
from .shell import CHANNEL, Shell, make_shell
from .streams import flush_output, open_by_lines, restore_blocking

# These load what the libraries leave until its first use: fonts, the PNG writer, table formats and tracebacks.
WARM_UP = [
    "import matplotlib.pyplot as plt; plt.plot([1, 2], label='a'); plt.legend(); plt.show()",
    "import io, pandas; pandas.read_csv(io.StringIO('a,b\\n1,x')).describe()",
]
FAILING_WARM_UP = "1 / 0"
# Cells run as root, and commands as `user`, whose `pip install` goes here.
USERS_PACKAGES = sysconfig.get_path("purelib", "posix_user", {"userbase": "/home/user/.local"})


def prepare() -> Callable[[], None]:
    """Returns what each Python context runs, in a fork of this process."""
    add_import_paths()
    # A function from a cell has no file that a fresh process could import it from. `set_start_method` works only once,
    # and is left to the cells.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]
    # numpy's helper threads are made again after a fork.
    warnings.filterwarnings("ignore", message=".*is multi-threaded, use of fork", category=DeprecationWarning)
    # IPython advises on how to leave its prompt.
    warnings.filterwarnings("ignore", message="To exit: use")
    shell = make_shell()
    for code in WARM_UP:
        shell.run_cell(code).raise_error()
    shell.run_cell(FAILING_WARM_UP)
    shell.reset()
    # The collector would otherwise write to each of these objects, and so copy their pages in every sandbox.
    gc.collect()
    gc.freeze()
    return Kernel(shell).serve


def add_import_paths() -> None:
    """Python leaves out folders that do not exist at its start, and pip may make these later."""
    first_site = next((at for at, path in enumerate(sys.path) if path.endswith("-packages")), len(sys.path))
    paths = ["", site.getusersitepackages(), USERS_PACKAGES]
    sys.path[first_site:first_site] = [path for path in paths if path not in sys.path]


class Kernel:
    def __init__(self, shell: Shell) -> None:
        self.shell = shell
        self.seeded_for: str | None = None

    def serve(self) -> None:
        CHANNEL.open()
        os.set_inheritable(CELLS_FD, False)
        sys.argv = [""]
        sys.stdout = open_by_lines(1)
        sys.stderr = open_by_lines(2)
        with open(CELLS_FD, "rb") as cells:
            for line in cells:
                self.run(Cell(**json.loads(line)))
                if not CHANNEL.is_owner():
                    # The cell has forked, and this is its child.
                    flush_output()
                    return
                CHANNEL.send({"type": "done"})

    def run(self, cell: Cell) -> None:
        self.reseed_if_cloned(cell)
        # A package may have been installed since the last cell.
        importlib.invalidate_caches()
        restore_blocking()
        self.shell.traceback = ""
        try:
            set_variables(cell.changes)
            with variables(cell.variables), CHANNEL.interruptible():
                CHANNEL.send({"type": "started"})
                outcome = self.shell.run_cell(cell.code, store_history=not cell.is_rehearsal)
            failure = (
                outcome.error_in_exec if outcome.error_before_exec is None else outcome.error_before_exec
            )
        except (KeyboardInterrupt, Exception) as error:
            failure = error
        if cell.is_rehearsal:
            self.shell.reset()
        if failure is not None:
            self.report(failure)
        elif self.shell.traceback:
            # The cell ran, but showing a value or drawing a chart failed.
            print(self.shell.traceback, file=sys.stderr)

    def report(self, failure: BaseException) -> None:
        try:
            message = str(failure)
        except Exception:
            message = "its message cannot be shown"
        details = self.shell.traceback or "".join(traceback.format_exception_only(failure))
        CHANNEL.send(error_event(type(failure).__name__, message, details))

    def reseed_if_cloned(self, cell: Cell) -> None:
        """Every sandbox from a snapshot or a fork has a new host name, and would otherwise draw the same numbers."""
        hostname = socket.gethostname()
        if self.seeded_for is None:
            # It is the password of multiprocessing's managers. A fork keeps it, since it has its parent's managers too.
            multiprocessing.current_process().authkey = os.urandom(32)
        if hostname != self.seeded_for:
            random.seed()
            numpy.random.seed()
        self.seeded_for = None if cell.is_rehearsal else hostname


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    try:
        set_variables(values)
        yield
    finally:
        set_variables(before)
