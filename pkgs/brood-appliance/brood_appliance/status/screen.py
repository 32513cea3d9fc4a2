"""The summary as text, for a console of 80 by 25."""

import textwrap

from ..console import printable
from .summary import Summary

WIDTH = 79
LABEL_WIDTH = 10
# So that the problems stay in sight.
MAX_VALUES = 4


def render(summary: Summary, height: int | None = None) -> list[str]:
    lines = [printable(f"{summary.name}: {summary.version}")[:WIDTH], ""]
    rows = {
        "Health": [summary.health],
        "Load": [summary.load] if summary.load else [],
        "Pools": summary.pools,
        "Address": summary.addresses or ["none"],
        "SSH": [summary.fingerprint],
        "API": [summary.api],
        "Data": [summary.data],
    }
    for label, values in rows.items():
        if len(values) > MAX_VALUES:
            values = [*values[: MAX_VALUES - 1], f"and {len(values) - MAX_VALUES + 1} more"]
        for index, value in enumerate(values):
            lines += wrapped(value, ("" if index else label).ljust(LABEL_WIDTH))

    lines += ["", "Needs attention:" if summary.problems else "Nothing needs attention."]
    for problem in summary.problems:
        lines += wrapped(problem.found, "* ")
        lines += wrapped(problem.fix or "", "  fix: ")
    if height is not None and len(lines) > height:
        lines[height - 1 :] = ["There is more, which `brood-appliance status` and the serial console show."]
    return lines


def wrapped(text: str, start: str) -> list[str]:
    # A command or a fingerprint must stay whole, for whoever copies it.
    wrapper = textwrap.TextWrapper(WIDTH, start, " " * len(start), break_on_hyphens=False, max_lines=8)
    return wrapper.wrap(printable(text))
