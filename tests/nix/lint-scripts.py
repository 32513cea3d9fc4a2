"""Checks the NixOS tests' scripts as their driver's build does: lint-scripts.py WORK NIXPKGS LINTERS."""

import json
import subprocess
import sys
from pathlib import Path


def main() -> int:
    work, nixpkgs, linters = (Path(argument).absolute() for argument in sys.argv[1:])
    hints = (nixpkgs / "nixos/lib/test-script-prepend.py").read_text()
    folder = work / "scripts"
    for file in list(folder.glob("*.json")):
        script = json.loads(file.read_text())
        machines = "".join(f"{machine} = create_fake_qemu_machine()\n" for machine in script["machines"])
        file.with_suffix(".py").write_text(hints + machines + script["text"])
    assert any(folder.iterdir()), "the flake has no NixOS test"

    driver = nixpkgs / "nixos/lib/test-driver/src"
    commands: list[list[str | Path]] = [
        [linters / "ruff", "check", "--no-cache", "--select", "F"],
        [linters / "ty", "check", "--python", linters.parent, "--extra-search-path", driver],
    ]
    return any([subprocess.run(command, cwd=folder).returncode for command in commands])


if __name__ == "__main__":
    sys.exit(main())
