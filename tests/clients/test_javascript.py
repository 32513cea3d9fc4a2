"""Runs e2b.test.mjs, which drives E2B's JavaScript SDK."""

import pytest
from node import needs_node, run_in_node


@pytest.mark.both_ways
@needs_node
def test_the_javascript_sdk_works(tmp_path):
    run_in_node("e2b.test.mjs", tmp_path)
