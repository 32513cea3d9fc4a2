"""Moving secrets off a FAT partition, which any laptop reads, and leaving a line `secret = ID` in their place."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from ..system import sync_folder, write_file
from .text import Entry, Mistake, parse, parse_piece, pieces

# A private key, a URL with a password, or an API key where its hash belongs. Mistakes and comments count too.
SECRET = re.compile(
    r"PRIVATE KEY-----|://[^\s/:@]*:.{0,500}@|(?i:proxy)\s*=[^:@]{1,500}:.{0,500}@|e2b_[0-9a-f]{20}"
)
# While this file exists, free space may still hold a secret.
ZEROS = "brood-zeros.tmp"


def move_out(text: str, state: Path) -> str:
    """Keeps each secret below `state`, and returns the text that is left."""
    left = []
    for piece in pieces(text):
        if not SECRET.search(piece.text):
            left.append(piece.text)
            continue
        identifier = secrets.token_hex(6)
        write_file(state / "secrets" / identifier, piece.text.encode(errors="replace"), mode=0o600)
        newline = "\r\n" if "\r\n" in text else "\n"
        left.append(f"secret = {identifier}  # Moved to the host. Delete this line to drop it.{newline}")
        # The lines below keep their numbers, which are the ones in the operator's own copy.
        left += [f"#{newline}"] * (len(piece.text.splitlines()) - 1)
    return "".join(left)


def parse_with_secrets(text: str, source: str, state: Path) -> Iterator[Entry | Mistake]:
    for found in parse(text, source):
        if not (isinstance(found, Entry) and found.name == "secret"):
            yield found
            continue
        file = state / "secrets" / found.value
        if not (re.fullmatch("[0-9a-f]{12}", found.value) and file.exists()):
            yield Mistake(found.place, "this secret was moved to another system; paste it in again", "secret")
        elif kept := parse_piece(file.read_text(), found.place):
            yield kept


def replace(file: Path, content: bytes) -> None:
    """`finish_erasing` has to follow."""
    write_file(file.with_name(ZEROS), b"")
    write_file(file, content)


def finish_erasing(folder: Path) -> None:
    """Overwrites the free space. It holds the file as it was, and each copy that an editor saved before that."""
    zeros = folder / ZEROS
    if not zeros.exists():
        return
    descriptor = os.open(zeros, os.O_WRONLY | os.O_TRUNC)
    try:
        fill(descriptor)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    zeros.unlink()
    sync_folder(folder)


def fill(descriptor: int) -> None:
    chunk = bytes(1 << 20)
    try:
        while True:
            os.write(descriptor, chunk)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
