"""Runs a file of tests in Node.js, with E2B's packages."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

needs_node = pytest.mark.skipif(
    "BROOD_TEST_NODE_PACKAGES" not in os.environ, reason="Node.js 22.19 is missing"
)


def run_in_node(name, folder):
    (folder / "node_modules").symlink_to(Path(os.environ["BROOD_TEST_NODE_PACKAGES"], "node_modules"))
    shutil.copy(Path(__file__).with_name(name), folder)
    subprocess.run(["node", "--test", "--test-timeout=900000", "--test-force-exit"], cwd=folder, check=True)
