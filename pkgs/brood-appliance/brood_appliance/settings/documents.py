"""YAML whose values remember their lines."""

from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from .text import Entry, Mistake


@dataclass(frozen=True)
class Node:
    """A part of a document. One that is missing, or of another kind than was asked for, is empty."""

    source: str
    node: yaml.Node | None

    def __bool__(self) -> bool:
        return self.node is not None and bool(self.node.value)

    def __getitem__(self, key: str) -> "Node":
        return dict(self.pairs()).get(key, Node(self.source, None))

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1 if self.node else 1

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"

    @property
    def text(self) -> str:
        return str(self.node.value).strip() if isinstance(self.node, yaml.ScalarNode) else ""

    def pairs(self) -> list[tuple[str, "Node"]]:
        if not isinstance(self.node, yaml.MappingNode):
            return []
        return [(Node(self.source, key).text, Node(self.source, value)) for key, value in self.node.value]

    def items(self) -> list["Node"]:
        """A single value counts as a list of one, as it does for cloud-init."""
        if isinstance(self.node, yaml.SequenceNode):
            return [Node(self.source, item) for item in self.node.value]
        return [self] if self else []

    def entries(self, name: str) -> Iterator[Entry]:
        for item in self.items():
            yield Entry(name, item.text, item.place)


class LoaderWithoutAliases(yaml.SafeLoader):
    """With aliases, a small file can stand for an enormous one."""

    def fetch_alias(self) -> None:
        raise yaml.MarkedYAMLError(problem="aliases are not supported", problem_mark=self.get_mark())  # type: ignore[no-untyped-call]


def load(text: str, source: str) -> Node | Mistake:
    try:
        return Node(source, yaml.compose(text, LoaderWithoutAliases))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        return Mistake(f"{source}, line {line}", "it is not valid YAML, or it uses an alias")
    except (yaml.YAMLError, RecursionError):
        return Mistake(source, "it is not UTF-8 text, or it is nested too deeply")
