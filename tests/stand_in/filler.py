"""Puts a stand-in at each store path of a third-party package, and registers it."""

import re
from pathlib import Path

from . import debian, store
from .commands import run
from .graph import Derivation, Graph
from .libraries import Linker
from .package import Materials, Package
from .recipes import recipe_for

HOOKS = ("setupHook", "setupHooks")


class Filler:
    def __init__(self, graph: Graph, materials: Materials) -> None:
        self.graph = graph
        self.materials = materials
        self.missing = store.missing(graph.makers)
        stdenvs = [it for it in graph.derivations.values() if it.name == "stdenv-linux"]
        # stdenv lists all that it may refer to, so these packages cannot share libraries with others.
        self.in_stdenv = {it for stdenv in stdenvs for it in graph.named_in(stdenv, "allowedRequisites")}
        (self.libc,) = (it for it in self.in_stdenv if it.package == "glibc")
        (self.bash,) = (it for it in self.in_stdenv if it.package == "bash")

    def is_missing(self, derivation: Derivation) -> bool:
        return not self.missing.isdisjoint(derivation.outputs.values())

    def shell(self) -> Path:
        self.fill(self.bash)
        return self.bash.outputs["out"] / "bin/bash"

    def provide_for(self, roots: list[Derivation]) -> None:
        frontier = self.graph.frontier(roots)
        packages = [it for it in frontier.packages if self.is_missing(it)]
        debian.install(name for it in packages for name in recipe_for(it).needs)

        # Some packages come with a setup hook that nixpkgs generates. Nix builds those first.
        hooks = [hook for it in packages for hook in self.graph.named_in(it, *HOOKS)]
        if hooks:
            self.provide_for(hooks)
            run("nix-store", "--realise", *(it.path for it in hooks))

        for derivation in packages:
            self.fill(derivation)
        unused = [path for it in frontier.unused for path in it.outputs.values() if path in self.missing]
        for path in unused:
            path.mkdir(exist_ok=True)
        store.register(unused)
        self.missing.difference_update(unused)

    def fill(self, derivation: Derivation) -> None:
        if not self.is_missing(derivation):
            return
        if derivation is not self.libc:
            self.fill(self.libc)
        if not derivation.is_crate:
            print(f"standing in for {derivation.name}", flush=True)
        recipe = recipe_for(derivation)
        debian.install(recipe.needs)
        outputs = list(derivation.outputs.values())
        # An interrupted run may have left some.
        for path in outputs:
            store.erase(path)

        package = Package(derivation, self)
        recipe.make(package)
        if derivation.output_hash is None:
            self.relink(package)
            self.add_support_files(package)
        for path in outputs:
            if not path.exists():
                path.mkdir()
        store.register(outputs)
        self.missing.difference_update(outputs)

    def relink(self, package: Package) -> None:
        # The bootstrap's own glibc has to stand alone.
        libc = package.derivation if package.derivation.package == "glibc" else self.libc
        bundle = package.out / "lib/debian" if package.derivation in self.in_stdenv else None
        linker = Linker(libc.outputs["out"] / "lib", package.library_folders, bundle)
        files = [file for output in package.derivation.outputs.values() for file in store.files(output)]
        for file in files:
            if file.is_file() and not file.is_symlink():
                linker.relink(file, package.loads)

    def add_support_files(self, package: Package) -> None:
        """What stdenv looks for in an input."""
        derivation = package.derivation
        development = package.output("dev")
        if package.bin.exists():
            package.link(package.bin.with_name("sbin"), "bin")

        propagated = [package.output(it) for it in ("bin", "lib", "out")]
        propagated += [it.outputs["out"] for it in self.graph.python_dependencies(derivation)]
        if others := [str(path) for path in dict.fromkeys(propagated) if path != development]:
            package.write(development / "nix-support/propagated-build-inputs", " ".join(others))

        outputs = {name: str(path) for name, path in derivation.outputs.items()}
        if hooks := [path.read_text() for attribute in HOOKS for path in derivation.paths(attribute)]:
            text = re.sub(r"@(\w+)@", lambda it: outputs.get(it[1], it[0]), "\n".join(hooks))
            package.write(development / "nix-support/setup-hook", text)
