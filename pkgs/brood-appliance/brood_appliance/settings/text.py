"""The syntax: lines of NAME = VALUE, and blocks of PEM.

Each line stands alone, so that a mistake in one cannot cost the operator the keys and the address in the others.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 128 << 10
ASSIGNMENT = re.compile(r"([A-Za-z_-]{1,30})\s*=(.*)")
PEM_START = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----")
# Unlike the last line of some base64, it has a value after its =.
SETTING = re.compile(r"\s*[A-Za-z_-]{1,30}\s*=\s*[^=\s]")


@dataclass(frozen=True)
class Entry:
    name: str
    value: str
    # Such as "brood-settings.txt, line 3".
    place: str


@dataclass(frozen=True)
class Mistake:
    """It goes to the console, so it never repeats a value, which may be a secret."""

    place: str
    why: str
    # The setting, unless the mistake hides which one was meant.
    name: str | None = None


@dataclass(frozen=True)
class Piece:
    """One line or one block, with its line ends."""

    number: int
    text: str


def read_bytes(path: Path) -> bytes:
    """Reads just enough to tell that a file is too large."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def encoding_of(data: bytes) -> str:
    """Notepad and PowerShell save UTF-8 or UTF-16, which is the choice that JSON has too."""
    return json.detect_encoding(data)


def decode(data: bytes) -> str:
    """A comment in one of Windows' code pages comes through, and can be written back as it was."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 10} KiB")
    try:
        return data.decode(encoding_of(data), errors="surrogateescape")
    except UnicodeDecodeError:
        raise ValueError("it is cut short, or is not text; save it as UTF-8") from None


def pieces(text: str) -> Iterator[Piece]:
    lines = io.StringIO(text, newline="").readlines()
    start = 0
    while start < len(lines):
        end = end_of_block(lines, start) if PEM_START.search(lines[start]) else start + 1
        yield Piece(start + 1, "".join(lines[start:end]))
        start = end


def end_of_block(lines: list[str], start: int) -> int:
    """A block that was pasted without its last line must not swallow the settings below it."""
    if leaves_block(lines[start]):
        return start + 1
    for index in range(start + 1, len(lines)):
        if leaves_block(lines[index]):
            return index + 1
        if SETTING.match(lines[index]) or lines[index].lstrip("# ").startswith("-----BEGIN"):
            return index
    return len(lines)


def leaves_block(line: str) -> bool:
    return line.rfind("-----END") > line.rfind("-----BEGIN")


def parse(text: str, source: str, first_line: int = 1) -> Iterator[Entry | Mistake]:
    for piece in pieces(text):
        found = parse_piece(piece.text, f"{source}, line {first_line + piece.number - 1}")
        if found:
            yield found


def parse_piece(text: str, place: str) -> Entry | Mistake | None:
    """Gives None for a comment, a blank line, or a name with no value."""
    text = text.strip()
    if not text or text.startswith("#"):
        return None
    if block := PEM_START.search(text):
        return parse_block(block[1], text[block.start() :], place)
    assignment = ASSIGNMENT.fullmatch(text)
    if not assignment:
        return Mistake(place, "it is not NAME = VALUE")
    name = assignment[1].lower().replace("-", "_")
    value = re.split(r"\s#", assignment[2])[0].strip()
    if quoted := re.fullmatch(r"""(["'])(.*)\1""", value):
        value = quoted[2]
    return Entry(name, value, place) if value else None


def parse_block(kind: str, text: str, place: str) -> Entry | Mistake | None:
    # openssl prints this above some keys.
    if kind == "EC PARAMETERS":
        return None
    name = "private_key" if kind.endswith("PRIVATE KEY") else "certificate"
    if f"-----END {kind}-----" not in text:
        return Mistake(place, "this block has lost its END line, or has other text in it", name)
    return Entry(name, "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip()), place)


def with_setting(text: str, name: str, value: str) -> str:
    """Returns the text with that setting in place of any that it had."""
    newline = "\r\n" if "\r\n" in text else "\n"
    kept = []
    for piece in pieces(text):
        found = parse_piece(piece.text, "")
        if not (isinstance(found, Entry) and found.name == name):
            kept.append(piece.text)
    if kept and not kept[-1].endswith(("\r", "\n")):
        kept.append(newline)
    return f"{''.join(kept)}{name} = {value}{newline}"
