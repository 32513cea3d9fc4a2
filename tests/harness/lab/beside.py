"""Runs the command of `./dev beside` as its caller would have, but with the SDKs' variables set for the lab."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import domain
from link import exit_status

CANNOT_RUN, NOT_FOUND = 126, 127


def leads_elsewhere(variable: str) -> bool:
    return variable.startswith("E2B_") or variable.lower().endswith("_proxy")


def read_environment(file: Path) -> dict[str, str]:
    """Reads the output of `env -0`."""
    entries = [os.fsdecode(entry).partition("=") for entry in file.read_bytes().split(b"\0") if entry]
    return {name: value for name, _, value in entries if not leads_elsewhere(name)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--environment", type=Path, required=True)
    parser.add_argument("--user", type=int, required=True)
    parser.add_argument("--groups", type=int, nargs="+", required=True, help="the primary one first")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()

    environment = read_environment(options.environment)
    environment |= {name: value for name, value in os.environ.items() if name.startswith("BROOD_TEST_")}
    environment |= domain.set_up(options.environment.parent)
    try:
        status = subprocess.call(
            options.command,
            cwd=options.folder,
            env=environment,
            user=options.user,
            group=options.groups[0],
            extra_groups=options.groups,
        )
    except OSError as error:
        print(f"dev: cannot run {options.command[0]}: {error.strerror}", file=sys.stderr)
        return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
    return exit_status(status)


if __name__ == "__main__":
    sys.exit(main())
