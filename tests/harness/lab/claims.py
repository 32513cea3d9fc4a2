"""A pytest plugin by which several labs share one suite: a test runs in the lab that first claims it.

A claim is a folder within the one that `--claims` names, and a file `stop` there ends all claiming. With `--from-end`
a lab takes the last test first, so that two labs seldom set up the same file's fixtures.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--claims", type=Path, required=True)
    parser.addoption("--from-end", action="store_true")


def claimed(items: list[Any], folder: Path, from_end: bool) -> Iterator[Any]:
    numbered = list(enumerate(items))
    for number, item in reversed(numbered) if from_end else numbered:
        if (folder / "stop").exists():
            return
        try:
            (folder / str(number)).mkdir()
        except FileExistsError:
            continue
        yield item


def pytest_runtestloop(session: Any) -> bool | None:
    if session.testsfailed:
        # Collection failed, which pytest's own loop reports.
        return None
    options = session.config.option
    ours = claimed(session.items, options.claims, options.from_end)
    # Fixtures are torn down according to the next test, so that one is claimed early.
    for item, following in itertools.pairwise(itertools.chain(ours, [None])):
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    return True
