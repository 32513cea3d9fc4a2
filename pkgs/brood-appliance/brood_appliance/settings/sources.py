"""Where settings come from: the flake, the file on the boot partition, a systemd credential, and NoCloud."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from .. import places
from ..system import Refusal, attempt, mounted, remove_file, write_file
from . import nocloud, secrets, text
from .merged import Settings, Source, merge
from .text import Mistake

CREDENTIAL = "brood.settings"
SEED_FAILURE = "nocloud/failure"
SEEDS = (Path("/dev/disk/by-label/cidata"), Path("/dev/disk/by-label/CIDATA"))


def load(file: Path, state: Path, from_flake: str = "") -> Settings:
    """It changes nothing. `state` has the secrets of the file, and copies of the other sources."""

    def sources() -> Iterator[Source]:
        yield text.parse(from_flake, "the option appliance.settings")
        yield from read(file, file.name, lambda it: [secrets.parse_with_secrets(it, file.name, state)])
        name = f"the credential {CREDENTIAL}"
        yield from read(state / "credential", name, lambda it: [text.parse(it, name)])
        for seed_file in nocloud.READERS:
            yield from read_seed(state / "nocloud" / seed_file)
        if (state / SEED_FAILURE).exists():
            yield [Mistake("NoCloud's drive", (state / SEED_FAILURE).read_text())]

    return merge(sources())


def read_seed(file: Path) -> list[Source]:
    return read(file, f"NoCloud's {file.name}", lambda it: list(nocloud.translate(file.name, it)))


def read(file: Path, name: str, parse: Callable[[str], list[Source]]) -> list[Source]:
    try:
        content = text.decode(text.read_bytes(file))
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        return [[Mistake(name, str(error))]]
    return parse(content)


def keep_credential(state: Path) -> None:
    """Only the unit is given it, and a hypervisor may give it only once."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    if folder and (Path(folder) / CREDENTIAL).exists():
        write_file(state / "credential", text.read_bytes(Path(folder) / CREDENTIAL), mode=0o600)


def keep_seed(state: Path) -> None:
    """Copies NoCloud's files, so that the host keeps its address once their drive is gone."""
    copies = state / "nocloud"
    copies.mkdir(exist_ok=True)
    remove_file(state / SEED_FAILURE)
    attempt("udevadm", "settle", "--timeout=15")
    seed = next((it for it in SEEDS if it.exists()), None)
    if seed is None:
        return
    try:
        with mounted(seed, "iso9660,vfat", "ro") as folder:
            for name in nocloud.READERS:
                if (folder / name).is_file():
                    write_file(copies / name, text.read_bytes(folder / name), mode=0o600)
                else:
                    remove_file(copies / name)
    except (OSError, Refusal) as error:
        # It may have named the data disks, so each reader of the settings has to know.
        write_file(state / SEED_FAILURE, str(error))


def follows_nocloud(state: Path) -> bool:
    """A host that is older than these settings may have such a drive, which must not take its address at an update."""
    return (places.SYSTEMD_RUNTIME / "first-boot").exists() or (state / "nocloud").exists()


def without_secrets(data: bytes, state: Path) -> bytes:
    """Moves a file's secrets below `state`, and returns the rest in the encoding that it had."""
    content = text.decode(data)
    left = secrets.move_out(content, state)
    return data if left == content else left.encode(text.encoding_of(data), errors="surrogateescape")


def take_secrets(file: Path, state: Path) -> None:
    if not file.exists():
        return
    data = text.read_bytes(file)
    try:
        left = without_secrets(data, state)
    except ValueError:
        # `load` names this mistake.
        return
    if left != data:
        secrets.replace(file, left)


def change(file: Path, changes: dict[str, str]) -> None:
    data = text.read_bytes(file) if file.exists() else b""
    try:
        content = text.decode(data)
    except ValueError as error:
        raise Refusal(f"{file}: {error}") from None
    for name, value in changes.items():
        content = text.with_setting(content, name, value)
    write_file(file, content.encode(text.encoding_of(data), errors="surrogateescape"))
