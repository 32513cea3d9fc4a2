"""IPython's shell, with its results and tracebacks led to the channel and not printed."""

import asyncio
import subprocess
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.inputtransformer2 import PromptStripper
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .channel import Channel
from .results import plain_forms, result_event
from .streams import flush_output

CHANNEL = Channel()


class ValueHook(DisplayHook):
    """Gets the value of a cell's last expression."""

    value: object = None

    def compute_format_data(self, result: object) -> Any:
        self.value = result
        return super().compute_format_data(result)

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        value, self.value = self.value, None
        CHANNEL.send(result_event(format_dict, is_main=True) | plain_forms(value))

    def write_output_prompt(self) -> None:
        """There is no `Out[1]:`."""

    def finish_displayhook(self) -> None:
        self._is_active = False


class Publisher(DisplayPublisher):
    """Gets what a cell passes to `display`, as `plt.show()` does."""

    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        CHANNEL.send(result_event(data, is_main=False))

    def clear_output(self, wait: bool = False) -> None:
        """What has been sent cannot be taken back."""


class Shell(InteractiveShell):
    # The last that IPython would have printed.
    traceback: str = ""

    def _showtraceback(self, etype: object, evalue: object, stb: list[str]) -> None:
        self.traceback = self.InteractiveTB.stb2text(stb)

    def system(self, cmd: str) -> None:
        """Runs `!COMMAND`. IPython's own ways take a terminal, or let the cell go on after an interrupt."""
        flush_output()
        command = self.var_expand(cmd, depth=1)
        self.user_ns["_exit_code"] = subprocess.run(["bash", "-c", "--", command]).returncode

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: object = None) -> None:
        """Charts are drawn into images, which needs no event loop."""


def run_awaiting_cell(cell: Coroutine[Any, Any, Any]) -> Any:
    """Runs a cell that has `await` at its top level. If that is interrupted, it must not go on within a later one."""
    loop = get_asyncio_loop()
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt:
        task.cancel()
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        raise


def make_shell() -> Shell:
    config = Config()
    # It would be a thread and a database, and neither survives a fork.
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    # Programs parse the text of a list, so none of it is left out.
    config.PlainTextFormatter.max_seq_length = 0
    shell: Shell = Shell.instance(config=config, displayhook_class=ValueHook, display_pub_class=Publisher)
    shell.loop_runner = run_awaiting_cell
    # These are for text that was pasted from a terminal. They would also take `>>>` out of a string with a doctest.
    cleanups = shell.input_transformer_manager.cleanup_transforms
    cleanups[:] = [cleanup for cleanup in cleanups if not isinstance(cleanup, PromptStripper)]
    shell.enable_matplotlib("inline")
    return shell
