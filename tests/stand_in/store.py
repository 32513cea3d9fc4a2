"""Telling Nix of paths that it did not build, as a substituter would."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from .commands import run
from .graph import STORE


def missing(paths: Iterable[Path]) -> set[Path]:
    invalid = run(
        "xargs", "nix-store", "--check-validity", "--print-invalid", stdin="\n".join(map(str, paths))
    )
    return set(map(Path, invalid.split()))


def is_registered(path: Path) -> bool:
    """Quicker than asking Nix, which sets a path's time to 1 as it registers it."""
    return path.exists() and path.stat().st_mtime == 1


def files(path: Path) -> Iterator[Path]:
    """The files and links at or below that path."""
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from files(child)
    else:
        yield path


def erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def hashes_in(path: Path) -> set[str]:
    found = set()
    for file in files(path):
        content = os.readlink(os.fsencode(file)) if file.is_symlink() else file.read_bytes()
        found.update(re.findall(rb"/nix/store/([0-9a-z]{32})-", content))
    return {it.decode() for it in found}


def register(paths: Iterable[Path]) -> None:
    """What they refer to must be among them, or in the store already."""
    present = {
        name[:32]: STORE / name for name in os.listdir(STORE) if not name.endswith((".lock", ".chroot"))
    }
    lines: list[object] = []
    for path in paths:
        references = [present[it] for it in hashes_in(path) if it in present]
        no_deriver = ""
        lines += [path, no_deriver, len(references), *references]
    run("nix-store", "--register-validity", stdin="".join(f"{line}\n" for line in lines))
