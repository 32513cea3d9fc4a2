"""Running other programs."""

import subprocess
import sys
from pathlib import Path


def run(*command: str | Path, folder: Path | None = None, stdin: str = "") -> str:
    """Returns its standard output. Its standard error is shown only if it fails."""
    result = subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout[-4000:], result.stderr[-4000:], sep="\n", file=sys.stderr)
    result.check_returncode()
    return result.stdout
