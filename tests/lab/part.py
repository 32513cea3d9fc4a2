"""A pytest plugin: `--part 1/2` runs the first test and every second one after it.

Neighbours take about as long as each other, so dealing them out keeps the parts even with no list of timings.
"""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--part", default="1/1")


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    part, parts = map(int, config.getoption("part").split("/"))
    items[:] = items[part - 1 :: parts]
