"""Contexts: each is a named state in one language, and runs one cell at a time."""

import os
import socket
import threading
import time
from http import HTTPStatus

from .client import Client
from .factory import Factory
from .kernel import Kernel
from .languages import LANGUAGES
from .protocol import Cell, error_event
from .refusal import Refusal

MAX_CONTEXTS = 64
# How often a cell that waits for its turn looks whether its client is still there.
PATIENCE_SECONDS = 1


class Context:
    """Its kernel starts with its first cell, and again with the first after a restart or a crash."""

    def __init__(self, factory: Factory, name: str, language: str, folder: str) -> None:
        self.factory = factory
        self.name = name
        self.language = language
        self.folder = folder
        self.turn = threading.Lock()
        # It guards the two fields below it, which a restart changes without waiting for a turn.
        self.guard = threading.Lock()
        self.kernel: Kernel | None = None
        self.is_removed = False
        # The sandbox's variables, as the kernel last got them.
        self.inherited: dict[str, str] = {}

    def describe(self) -> dict[str, str]:
        return {"id": self.name, "language": self.language, "cwd": self.folder}

    def restart(self) -> None:
        with self.guard:
            if self.kernel:
                self.kernel.kill()
            self.kernel = None

    def remove(self) -> None:
        with self.guard:
            self.is_removed = True
        self.restart()

    def run(self, cell: Cell, sandbox_variables: dict[str, str] | None, client: Client) -> None:
        while not self.turn.acquire(timeout=PATIENCE_SECONDS):
            client.check()
            if client.has_left:
                return
        try:
            client.check()
            if not client.has_left:
                self.run_in_turn(cell, sandbox_variables, client)
        finally:
            self.turn.release()

    def run_in_turn(self, cell: Cell, sandbox_variables: dict[str, str] | None, client: Client) -> None:
        try:
            kernel = self.live_kernel(client)
        except OSError as error:
            client.send(error_event("ContextEnded", f"cannot start the context: {error}"))
            return
        changes = self.inherit(sandbox_variables)
        kernel.run(Cell(cell.code, cell.variables, changes, cell.is_rehearsal), client)
        if kernel.ending:
            # This client has been told.
            with self.guard:
                self.kernel = None

    def live_kernel(self, client: Client) -> Kernel:
        last = self.kernel
        if last and last.has_ended():
            notice = f"brood: the context {last.ending}, so this cell runs without its earlier state\n"
            client.send({"type": "stderr", "text": notice, "timestamp": time.time_ns()})
        with self.guard:
            if self.is_removed:
                raise OSError("it has been removed")
            if self.kernel is None or self.kernel.ending:
                self.kernel = Kernel(self.factory, self.language, self.folder)
                self.inherited = {}
            return self.kernel

    def inherit(self, sandbox_variables: dict[str, str] | None) -> dict[str, str | None]:
        """Returns only what is new, so that a cell's own changes to a variable last.

        The server was started before the sandbox existed, so the daemon sends the sandbox's variables with each cell.
        """
        if sandbox_variables is None:
            sandbox_variables = {name: value for name, value in self.inherited.items() if name != "HOSTNAME"}
        wanted = {"HOSTNAME": socket.gethostname(), **sandbox_variables}
        names = sorted(wanted.keys() | self.inherited.keys())
        changes = {name: wanted.get(name) for name in names if wanted.get(name) != self.inherited.get(name)}
        self.inherited = wanted
        return changes


class Contexts:
    """Each language has a default context, which has the language's name and cannot be removed."""

    def __init__(self, factory: Factory, folder: str) -> None:
        self.factory = factory
        self.folder = folder
        self.lock = threading.RLock()
        self.by_name = {language: Context(factory, language, language, folder) for language in LANGUAGES}

    def all(self) -> list[Context]:
        with self.lock:
            return list(self.by_name.values())

    def get(self, name: str) -> Context:
        context = self.by_name.get(name)
        if context is None:
            raise Refusal(f"there is no context {name[:64]!r}", HTTPStatus.NOT_FOUND)
        return context

    def create(self, name: str, language: str, folder: str | None) -> Context:
        folder = os.path.join(self.folder, folder) if folder else self.folder
        if not os.path.isdir(folder):
            raise Refusal(f"the folder {folder[:256]!r} does not exist")
        with self.lock:
            if len(self.by_name) >= MAX_CONTEXTS:
                raise Refusal(f"the sandbox has its limit of {MAX_CONTEXTS} contexts")
            self.by_name[name] = Context(self.factory, name, language, folder)
            return self.by_name[name]

    def get_or_create(self, name: str, language: str | None) -> Context:
        with self.lock:
            context = self.by_name.get(name) or self.create(name, language or "python", None)
        if language and language != context.language:
            raise Refusal(f"the context {name!r} runs {context.language}, not {language}")
        return context

    def remove(self, name: str) -> None:
        """A default context is only emptied."""
        with self.lock:
            context = self.get(name)
            if name in LANGUAGES:
                context.restart()
                return
            del self.by_name[name]
        context.remove()
