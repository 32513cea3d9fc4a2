"""What passes between the server and a kernel, which is the process of one context.

A kernel reads cells from CELLS_FD. Its standard output and error are pipes to the server, so they also carry what its
child processes print. On EVENTS_FD it writes one JSON object a line: `started` once the cell can be interrupted, then
any `result` and `error` as clients get them, and at last `done`.
"""

from dataclasses import dataclass, field
from typing import Any

CELLS_FD = 3
EVENTS_FD = 4

# The daemon has the same limit, in brood-api.
MAX_EVENT_BYTES = 16 << 20

Event = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    code: str
    # They hold for this cell alone.
    variables: dict[str, str] = field(default_factory=dict)
    # Changes to the sandbox's variables, which last. None removes one.
    changes: dict[str, str | None] = field(default_factory=dict)
    # A rehearsal leaves no trace in the history or in the count of cells.
    is_rehearsal: bool = False


def error_event(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}
