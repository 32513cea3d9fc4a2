"""Nix's derivations, and where our part of their graph ends."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .commands import run

STORE = Path("/nix/store")
# Their own derivations download nothing, but only gather parts that do.
GATHERED_PACKAGES = {"nix", "nixos-configuration-reference-manpage"}


class NoStandIn(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Derivation:
    path: str
    name: str
    attributes: dict[str, Any]
    outputs: dict[str, Path]
    # The paths of the derivations that it is built from.
    inputs: list[str]
    # Set if it is a download.
    output_hash: str | None

    @property
    def package(self) -> str:
        """Its name, less the version."""
        return re.split(r"-\d", self.name)[0]

    @property
    def is_crate(self) -> bool:
        return self.output_hash is not None and self.name.startswith("crate-")

    def paths(self, attribute: str) -> list[Path]:
        """The store paths that an attribute lists, be it a string or a list."""
        return [
            Path(path) for path in re.findall(r"/nix/store/[\w.+=?-]+", str(self.attributes.get(attribute)))
        ]


@dataclass
class Frontier:
    """What must be in the store before Nix can build the rest."""

    packages: list[Derivation]
    # Nix wants these present only to check that nothing refers to them.
    unused: list[Derivation]


class Graph:
    def __init__(self, derivations: Iterable[Derivation]) -> None:
        self.derivations = {it.path: it for it in derivations}
        self.makers = {path: it for it in self.derivations.values() for path in it.outputs.values()}

    @classmethod
    def load(cls, roots: list[str]) -> "Graph":
        shown = json.loads(run("nix", "derivation", "show", "--recursive", *(f"{it}^*" for it in roots)))
        return cls(parse(name, fields) for name, fields in shown["derivations"].items())

    def __getitem__(self, path: str) -> Derivation:
        return self.derivations[path]

    def inputs(self, derivation: Derivation) -> list[Derivation]:
        return [self[path] for path in derivation.inputs]

    def input(self, derivation: Derivation, package: str) -> Derivation:
        for it in self.inputs(derivation):
            if it.package == package:
                return it
        raise NoStandIn(f"{derivation.name} no longer has the input {package}")

    def named_in(self, derivation: Derivation, *attributes: str) -> list[Derivation]:
        """The derivations whose outputs those attributes list."""
        paths = [path for attribute in attributes for path in derivation.paths(attribute)]
        return [self.makers[path] for path in paths if path in self.makers]

    def is_third_party(self, derivation: Derivation) -> bool:
        if derivation.output_hash:
            return True
        if derivation.name.startswith("brood-"):
            return False
        downloads = [it for it in self.inputs(derivation) if it.output_hash]
        if downloads:
            # Nix can unpack a crate, once that has been fetched.
            return not all(it.is_crate for it in downloads)
        return derivation.package in GATHERED_PACKAGES

    def frontier(self, roots: Iterable[Derivation]) -> Frontier:
        seen: dict[Derivation, None] = {}
        forbidden: list[Derivation] = []
        waiting = list(roots)
        while waiting:
            derivation = waiting.pop()
            if derivation in seen:
                continue
            seen[derivation] = None
            if self.is_third_party(derivation):
                waiting += self.python_dependencies(derivation)
                continue
            only_forbidden = self.only_forbidden(derivation)
            forbidden += only_forbidden
            waiting += [it for it in self.inputs(derivation) if it not in only_forbidden]
        return Frontier(
            packages=[it for it in seen if self.is_third_party(it)],
            unused=[it for it in dict.fromkeys(forbidden) if it not in seen],
        )

    def python_dependencies(self, derivation: Derivation) -> list[Derivation]:
        is_python = "dist" in derivation.outputs
        return self.named_in(derivation, "propagatedBuildInputs") if is_python else []

    def only_forbidden(self, derivation: Derivation) -> list[Derivation]:
        """stdenv names all of its bootstrap, with the bootstrap's tests, as things that it must not need."""
        forbidden = self.named_in(derivation, "disallowedRequisites")
        if not forbidden:
            return []
        others = [name for name in derivation.attributes if name != "disallowedRequisites"]
        used = self.named_in(derivation, *others)
        return [it for it in forbidden if it not in used]


def parse(file: str, fields: dict[str, Any]) -> Derivation:
    return Derivation(
        path=str(STORE / file),
        name=fields["name"],
        attributes=fields.get("structuredAttrs") or fields["env"],
        outputs={name: Path(fields["env"][name]) for name in fields["outputs"]},
        inputs=[str(STORE / it) for it in fields["inputs"]["drvs"]],
        output_hash=fields["outputs"].get("out", {}).get("hash"),
    )
