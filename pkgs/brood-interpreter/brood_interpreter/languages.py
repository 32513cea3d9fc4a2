"""The languages, and how a cell is written for each one's kernel."""

import dataclasses
import json
import shlex

from .protocol import Cell
from .refusal import Refusal

LANGUAGES = ("python", "javascript", "bash")
SHORT_NAMES = {"js": "javascript"}
# Each cell opens the pipes anew, since Node.js in an earlier one would have left them non-blocking.
BASH_STREAMS = "</dev/null >>/proc/self/fd/1 2>>/proc/self/fd/62 61>&- 62>&-"


def language_named(name: str) -> str:
    name = name.strip().lower()
    language = SHORT_NAMES.get(name, name)
    if language not in LANGUAGES:
        raise Refusal(f"the language {name[:64]!r} is not supported; use python, javascript or bash")
    return language


def encode(language: str, cell: Cell) -> bytes:
    if language == "bash":
        return bash_command(cell).encode(errors="replace")
    return json.dumps(dataclasses.asdict(cell)).encode() + b"\n"


def is_bash_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def bash_command(cell: Cell) -> str:
    """Bash cannot read JSON, so it gets the cell as a command. bash/kernel.sh has the functions and descriptors."""
    changes = [
        "builtin unset " + name if value is None else f"builtin export {name}={shlex.quote(value)}"
        for name, value in cell.changes.items()
        if is_bash_name(name)
    ]
    variables = [
        f"{name}={shlex.quote(value)}" for name, value in cell.variables.items() if is_bash_name(name)
    ]
    evaluation = " ".join([*variables, "builtin eval --", shlex.quote(cell.code), BASH_STREAMS])
    # Each change is evaluated by itself, since one to a read-only variable would otherwise abort the whole line.
    steps = ["__brood_start", *(f"builtin eval {shlex.quote(change)}" for change in changes), evaluation]
    # An interrupt that came too late for the last cell can cost bash the first byte of this one.
    return "\n" + "; ".join(steps) + "\n"
