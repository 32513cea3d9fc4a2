"""Running programs and writing files."""

import fcntl
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import places


class Refusal(Exception):
    """Something that the operator has to put right."""

    def __init__(self, found: str, fix: str = "") -> None:
        super().__init__(f"{found}; {fix}" if fix else found)
        self.found = found
        self.fix = fix


def attempt(*command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")


def run(*command: str | Path, stdin: str = "") -> str:
    """Returns its output. Secrets go in through `stdin`, since anyone can read a command line."""
    result = attempt(*command, stdin=stdin)
    if result.returncode:
        raise Refusal(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def write_file(path: Path, content: str | bytes, mode: int = 0o644) -> bool:
    """Replaces the file in one step that outlasts a power cut. Returns whether that changed it."""
    data = content.encode() if isinstance(content, str) else content
    if path.exists() and path.read_bytes() == data:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".new-", delete_on_close=False) as file:
        file.write(data)
        file.flush()
        # FAT has no modes, and refuses to be given one.
        if os.fstat(file.fileno()).st_mode & 0o777 == 0o600:
            os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
        os.replace(file.name, path)
    sync_folder(path.parent)
    return True


def remove_file(path: Path) -> bool:
    """Returns whether it was there."""
    existed = path.exists()
    path.unlink(missing_ok=True)
    return existed


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json(path: Path) -> Any:
    """Gives None for a missing file."""
    return json.loads(path.read_text()) if path.exists() else None


@contextmanager
def exclusively(name: str) -> Iterator[None]:
    """Keeps a unit and an operator's command from doing the same job at once."""
    folder = places.RUNTIME / "locks"
    places.RUNTIME.mkdir(exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def mounted(source: str | Path, types: str, options: str) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(dir="/run"))
    try:
        run("mount", "--types", types, "--options", f"nodev,nosuid,noexec,{options}", source, folder)
        try:
            yield folder
        finally:
            run("umount", folder)
    finally:
        # Not a recursive removal, which would empty a file system that is still mounted.
        folder.rmdir()
