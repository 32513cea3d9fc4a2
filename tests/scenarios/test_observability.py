"""Metrics, events and the journal."""

import json
import os
import subprocess
import urllib.error
import urllib.request

import pytest
from host import (
    background,
    brood,
    restarted_with,
    systemctl,
    units,
    until,
)


def test_the_metrics_socket_serves_nothing_else(hot_pool):
    files = {
        "brood-test.socket": "[Socket]\nListenStream=127.0.0.1:7172\nFileDescriptorName=metrics\nService=brood.service\n",
        "brood.service.d/test.conf": "[Service]\nSockets=brood.socket brood-test.socket\n",
    }
    with units(files), restarted_with():
        systemctl("start", "brood-test.socket")
        with urllib.request.urlopen("http://127.0.0.1:7172/metrics") as response:
            assert b'\nbrood_pool_minimum{template="base",tier="hot"} 4' in response.read()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen("http://127.0.0.1:7172/v1/sandboxes")


def test_events_reach_the_cli_and_the_journal_with_their_fields():
    with background("events", "--json") as follower:
        # It shows nothing from before it connected.
        os.set_blocking(follower.stdout.fileno(), False)
        until(lambda: (brood("run", "base", "true"), follower.stdout.read())[1])
        os.set_blocking(follower.stdout.fileno(), True)
        sandbox = brood("create", "base", "--source", "restore")
        brood("rm", sandbox)
        ours = (event for event in map(json.loads, follower.stdout) if event["id"] == sandbox)
        seen = [(event["kind"], event["cause"]) for event in (next(ours), next(ours))]
        follower.kill()
    assert seen == [("sandbox_created", "restore"), ("sandbox_ended", "deleted")]

    def logged():
        entries = subprocess.check_output(
            ["journalctl", "-o", "json", f"BROOD_ID={sandbox}", "BROOD_TEMPLATE=base"]
        )
        return [
            (entry["BROOD_EVENT"], entry["BROOD_CAUSE"]) for entry in map(json.loads, entries.splitlines())
        ]

    until(lambda: logged() == seen)
