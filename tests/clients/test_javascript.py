"""Runs e2b.test.mjs, which drives E2B's JavaScript SDK."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.both_ways
@pytest.mark.skipif("BROOD_TEST_NODE_PACKAGES" not in os.environ, reason="Node.js 22.19 is missing")
def test_the_javascript_sdk_works(tmp_path):
    (tmp_path / "node_modules").symlink_to(Path(os.environ["BROOD_TEST_NODE_PACKAGES"], "node_modules"))
    shutil.copy(Path(__file__).with_name("e2b.test.mjs"), tmp_path)
    subprocess.run(["node", "--test", "--test-timeout=900000", "--test-force-exit"], cwd=tmp_path, check=True)
