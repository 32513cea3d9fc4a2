"""Writes out what Nix has evaluated, as files for the lab: render.py WORK BINARIES UNITS.

WORK has description.json from describe.nix, and derivations.json. In WORK/root, each host's /etc goes
under hosts/NAME. The store paths that these name cannot be built, so each becomes its Debian or lab
counterpart, or else the very text that Nix would write.
"""

import json
import re
import shutil
import sys
import tomllib
from pathlib import Path
from typing import Any

STORE_PATH = re.compile(r"/nix/store/[0-9a-z]{32}-[\w.+-]+")
ARCHIVE = "/images/test/tiny.docker.tar.gz"
FULL_KERNEL = "/images/next/vmlinux"


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class Store:
    def __init__(self, root: Path, derivations: dict[str, Any]) -> None:
        self.root = root
        self.texts = {it["env"]["out"]: it["env"] for it in derivations.values() if "text" in it["env"]}
        self.placed: set[str] = set()

    def claim(self, path: str) -> Path:
        self.placed.add(path)
        return self.root / path.lstrip("/")

    def place_package(self, path: str, binaries: Path, units: Path) -> None:
        out = self.claim(path)
        (out / "bin").mkdir(parents=True, exist_ok=True)
        for program in ("brood", "brood-daemon", "brood-net", "brood-zygote"):
            shutil.copy(binaries / program, out / "bin")
        for unit in units.iterdir():
            text = unit.read_text().replace("/usr/bin/", f"{path}/bin/")
            write(out / "lib/systemd/system" / unit.name, text)

    def place_guest(self, config: dict[str, Any]) -> None:
        for file in (config["kernel"], *config["kernels"].values(), config["agent"]):
            self.placed.update(STORE_PATH.findall(file))
            is_full = "-guest-kernel-full-" in file
            link(self.claim(file), FULL_KERNEL if is_full else f"/usr/lib/brood/{Path(file).name}")
        for template in config.get("templates", {}).values():
            if template["image"].startswith("docker-archive:"):
                link(self.claim(template["image"].removeprefix("docker-archive:")), ARCHIVE)

    def place_the_rest(self, text: str) -> None:
        for path in STORE_PATH.findall(text):
            if path in self.placed:
                continue
            out = self.claim(path)
            if env := self.texts.get(path):
                mode = 0o755 if env.get("executable") else 0o644
                write(out / env.get("destination", "").lstrip("/"), env["text"], mode)
                self.place_the_rest(env["text"])
            else:
                link(out / "bin", "/usr/sbin" if "-nftables-" in path else "/usr/bin")
                link(out / "sbin", "/usr/sbin")


def write_etc(etc: Path, host: dict[str, Any], packaged: list[str]) -> None:
    write(etc / "brood/config.toml", host["config"])
    write(etc / "tmpfiles.d/brood.conf", "\n".join(host["tmpfiles"]) + "\n")
    for name, text in host["partitions"].items():
        write(etc / f"repart.d/{name}.conf", text)
    units = etc / "systemd/system"
    for name in packaged:
        link(units / name, f"{host['package']}/lib/systemd/system/{name}")
    for name, unit in host["units"].items():
        # As NixOS does, which makes a drop-in of a unit that a package has too.
        write(units / (f"{name}.d/overrides.conf" if name in packaged else name), unit["text"])
        for kind, targets in (("wants", unit["wantedBy"]), ("requires", unit["requiredBy"])):
            for target in targets:
                link(units / f"{target}.{kind}" / name, f"../{name}")


def main() -> None:
    work, binaries, units = map(Path, sys.argv[1:])
    root = work / "root"
    store = Store(root, json.loads((work / "derivations.json").read_text()))
    for name, host in json.loads((work / "description.json").read_text())["hosts"].items():
        write_etc(root / "hosts" / name, host, [unit.name for unit in units.iterdir()])
        store.place_package(host["package"], binaries, units)
        store.place_guest(tomllib.loads(host["config"]))
        for text in (host["config"], *(unit["text"] for unit in host["units"].values())):
            store.place_the_rest(text)


if __name__ == "__main__":
    main()
