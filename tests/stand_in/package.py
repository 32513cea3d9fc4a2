"""One stand-in while its files are put in place."""

import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from . import debian
from .graph import Derivation, Graph, NoStandIn


@dataclass(frozen=True)
class Materials:
    """What the lab has built or fetched already."""

    qemu: Path
    host_kernel: Path
    linux_source: Path
    node: Path


class Supplier(Protocol):
    graph: Graph
    materials: Materials

    def fill(self, derivation: Derivation) -> None: ...

    def shell(self) -> Path: ...


class Package:
    """Where a method takes a `target`, a relative one is within the output `out`."""

    def __init__(self, derivation: Derivation, supplier: Supplier) -> None:
        self.derivation = derivation
        self.supplier = supplier
        self.out = derivation.outputs["out"]
        self.bin = self.output("bin") / "bin"
        self.lib = self.output("lib") / "lib"
        # Folders in the store whose libraries come before Debian's.
        self.library_folders: list[Path] = []
        # Libraries that its programs load at run time.
        self.loads: list[str] = []
        # Where each copied file came from.
        self.moved: dict[Path, Path] = {}

    def output(self, name: str) -> Path:
        return self.derivation.outputs.get(name, self.out)

    def input(self, package: str) -> "Package":
        """The stand-in for one of the real package's inputs."""
        derivation = self.supplier.graph.input(self.derivation, package)
        self.supplier.fill(derivation)
        return Package(derivation, self.supplier)

    def place(self, target: Path | str) -> Path:
        path = self.out / target
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, target: Path | str, text: str) -> None:
        self.place(target).write_text(text)

    def write_program(self, target: Path | str, text: str) -> None:
        self.write(target, text)
        self.place(target).chmod(0o755)

    def link(self, target: Path | str, to: Path | str) -> None:
        self.place(target).unlink(missing_ok=True)
        self.place(target).symlink_to(to)

    def copy(self, source: Path | str, target: Path | str) -> None:
        """A file or a folder. Links are followed."""
        source = Path(source)
        self.moved[source] = self.out / target
        if source.is_dir():
            for child in source.iterdir():
                if child.exists():
                    self.copy(child, self.out / target / child.name)
        else:
            shutil.copy(source, self.place(target))

    def copy_into(self, folder: Path | str, sources: Iterable[Path]) -> None:
        """A link to another of those files stays a link."""
        sources = list(sources)
        regular = {it for it in sources if not it.is_symlink()}
        for source in sources:
            real = source.resolve()
            if real in regular and real.name != source.name:
                self.link(Path(folder, source.name), real.name)
                self.moved[source] = self.out / folder / source.name
            else:
                self.copy(source, Path(folder, source.name))

    def copy_below(self, top: str, folder: Path | str, packages: Sequence[str]) -> None:
        """What those packages of Debian's have below `top`."""
        for file in debian.files(*packages):
            if file.is_relative_to(top):
                self.copy(file, folder / file.relative_to(top))

    def relocate(self, target: Path | str) -> None:
        """In a text file, replaces the old path of whatever has been copied."""
        file = self.out / target
        text = re.sub(r"/usr/[\w./+-]+", lambda it: str(self.moved.get(Path(it[0]), it[0])), file.read_text())
        file.write_text(text)

    def wrap(self, program: str, *arguments: str, before: str = "", shell: Path | None = None) -> None:
        """Replaces a program with a script that runs the commands `before`, and then it with those arguments first."""
        real = self.place(self.output("bin") / "libexec/wrapped" / program)
        (self.bin / program).rename(real)
        command = f'exec -a "$0" {shlex.join([str(real), *arguments])} "$@"'
        self.write_program(self.bin / program, f"#!{shell or self.supplier.shell()}\n{before}\n{command}\n")


@dataclass(frozen=True)
class Recipe:
    # Debian's packages that it takes files from, or builds with.
    needs: Sequence[str]
    make: Callable[[Package], None]


def needs(*packages: str) -> Callable[[Callable[[Package], None]], Recipe]:
    """Makes a function a recipe."""
    return lambda make: Recipe(packages, make)


def edit(file: Path, old: str, new: str) -> None:
    text = file.read_text()
    if old not in text:
        raise NoStandIn(f"{file} no longer has {old!r}, so its recipe needs a new look")
    file.write_text(text.replace(old, new))
