"""The modules' shell scripts, run for real. They need root, but neither Nix nor the lab."""

import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture
def script():
    def run(name, *arguments, before=(), **options):
        # With the options that writeShellApplication sets.
        command = [*before, "bash", "-euo", "pipefail", REPOSITORY / name, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    return run
