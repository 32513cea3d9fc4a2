"""The Debian system that this runs on, from which the stand-ins' files are taken."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .commands import run

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
LIBRARY_FOLDERS = (LIBRARIES, LIBRARIES / "vdeplug", Path("/usr/lib"))
PROGRAM_FOLDERS = (Path("/usr/bin"), Path("/usr/sbin"))


def install(packages: Iterable[str]) -> None:
    wanted = sorted(set(packages) - installed())
    if wanted:
        print(f"installing {len(wanted)} of Debian's packages", flush=True)
        update_index()
        run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "--yes", "--no-remove", *wanted)
        installed.cache_clear()


@functools.cache
def installed() -> set[str]:
    lines = run("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}\n").splitlines()
    return {name for status, name in map(str.split, lines) if status == "installed"}


@functools.cache
def update_index() -> None:
    run("apt-get", "update", "--error-on=any")


def files(*packages: str) -> list[Path]:
    """Less the folders, and the links that lead nowhere."""
    listed = run("dpkg-query", "--listfiles", *packages).splitlines()
    return [Path(line) for line in listed if line.startswith("/") and Path(line).is_file()]


def programs(*packages: str) -> list[Path]:
    return [file for file in files(*packages) if file.parent in PROGRAM_FOLDERS]


def unpack_source(package: str, folder: Path) -> None:
    """As its authors released it, without Debian's patches."""
    update_index()
    run("apt-get", "source", "--download-only", "--tar-only", package, folder=folder)
    (archive,) = folder.glob("*.orig.tar.?z")
    run("tar", "--extract", "--strip-components=1", "--file", archive, folder=folder)


def unpack(package: str) -> Path:
    """Returns a folder with its files, for a package that must not be installed."""
    update_index()
    folder = Path(tempfile.mkdtemp())
    run("apt-get", "download", package, folder=folder)
    run("dpkg-deb", "--extract", *folder.glob("*.deb"), folder)
    return folder
