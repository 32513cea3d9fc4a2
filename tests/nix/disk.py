"""A small disk with the appliance image's layout, made with the tools that make that."""

import subprocess
from collections.abc import Sequence
from pathlib import Path


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def tree(folder: Path, files: Sequence[str]) -> Path:
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(file)
    return folder


def make_image(folder: Path, boot: Sequence[str], root: Sequence[str]) -> Path:
    """It has these files on its two partitions, which start at 8 and 72 MiB."""
    image = folder / "disk.img"
    run("truncate", "-s", "128M", image)
    layout = "mklabel gpt mkpart ESP fat32 8MiB 72MiB set 1 boot on mkpart primary ext4 72MiB 100%"
    run("parted", "--script", image, *layout.split())
    run("mformat", "-F", "-T", str(64 << 11), "-i", f"{image}@@8M", "::")
    run("mcopy", "-s", "-i", f"{image}@@8M", *tree(folder / "boot", boot).iterdir(), "::")
    run("mkfs.ext4", "-qF", "-E", f"offset={72 << 20}", "-d", tree(folder / "root", root), image, "48M")
    return image
