"""Pointing Debian's programs at libraries in the store, since NixOS has no /lib or /usr/lib."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from . import debian, store
from .commands import run
from .graph import STORE

LOADER = "ld-linux-x86-64.so.2"


@dataclass
class Needs:
    libraries: list[str]
    # Where it looks for them now.
    folders: list[str]
    has_loader: bool


def needs_of(file: Path) -> Needs | None:
    """None unless it is linked dynamically."""
    with file.open("rb") as stream:
        if stream.read(4) != b"\x7fELF":
            return None
        segments = list(ELFFile(stream).iter_segments())
        tags = [tag for it in segments if isinstance(it, DynamicSegment) for tag in it.iter_tags()]
        libraries = [tag.needed for tag in tags if hasattr(tag, "needed")]
        paths = [getattr(tag, kind) for tag in tags for kind in ("rpath", "runpath") if hasattr(tag, kind)]
        folders = [folder for path in paths for folder in path.split(":")]
        has_loader = any(it["p_type"] == "PT_INTERP" for it in segments)
    return Needs(libraries, folders, has_loader) if libraries else None


def loaded_later(file: Path) -> set[str]:
    """The libraries that it names in its ELF note for dlopen, as systemd does."""
    with file.open("rb") as stream:
        note = ELFFile(stream).get_section_by_name(".note.dlopen")
        return set(re.findall(r'"(lib[^"]+\.so[.\d]*)"', note.data().decode("latin-1"))) if note else set()


class Linker:
    """Relinks the files of one package.

    Each of Debian's libraries gets a store path of its own, which keeps closures and the initrd small. With
    `bundle`, they all go into that folder instead.
    """

    def __init__(self, libc: Path, preferred: list[Path], bundle: Path | None) -> None:
        self.libc = libc
        self.preferred = preferred
        self.bundle = bundle

    def relink(self, file: Path, extra: Iterable[str] = ()) -> None:
        needs = needs_of(file)
        if needs is None:
            return
        folders = [self.folder_of(name, file, needs) for name in [*needs.libraries, *extra]]
        search_path = ":".join(dict.fromkeys(map(str, [self.libc, *folders])))
        # In one call, patchelf 0.18 damages the program. Unlike RUNPATH, RPATH also serves what the file loads.
        run("patchelf", "--force-rpath", "--set-rpath", search_path, file)
        if needs.has_loader:
            run("patchelf", "--set-interpreter", self.libc / LOADER, file)

    def folder_of(self, name: str, user: Path, needs: Needs) -> Path:
        own = [Path(it.replace("$ORIGIN", str(user.parent))) for it in needs.folders]
        for folder in [self.libc, *self.preferred, *own, *debian.LIBRARY_FOLDERS]:
            if (folder / name).exists():
                return folder if folder.is_relative_to(STORE) else self.adopt(folder / name)
        raise FileNotFoundError(f"{user} needs {name}, which is not installed")

    def adopt(self, library: Path) -> Path:
        """Copies one of Debian's libraries, and returns its new folder."""
        if self.bundle:
            if not (self.bundle / library.name).exists():
                self.copy(library, self.bundle)
            return self.bundle
        # The size and time tell one version from another, without reading a library of 100 MiB.
        status = library.stat()
        identity = f"{self.libc} {library} {status.st_size} {status.st_mtime}"
        # Nix's alphabet has no e.
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32].replace("e", "z")
        path = STORE / f"{digest}-debian-{library.name}"
        if not store.is_registered(path):
            store.erase(path)
            Linker(self.libc, preferred=[library.parent], bundle=None).copy(library, path / "lib")
            store.register([path])
        return path / "lib"

    def copy(self, library: Path, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, folder)
        self.relink(folder / library.name)
