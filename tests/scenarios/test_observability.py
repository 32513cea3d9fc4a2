"""Metrics, events and the journal."""

import json
import os
import signal
import subprocess
import urllib.error
import urllib.request

import pytest
from host import (
    IMAGES,
    background,
    brood,
    build,
    events,
    full_pool,
    metrics,
    restarted_with,
    systemctl,
    units,
    until,
)


def test_metrics_follow_what_happens():
    # A template that another test had handed on would have its counts.
    build("tiny", f"oci:{IMAGES}/tiny")
    brood("pool", "set", "tiny", "--hot", 1, "--parked", 1)
    members, before = full_pool("tiny")["members"], metrics()
    assert before['brood_creates_total{template="tiny",source="cold"}'] == 0
    for rung in ("hot", "restore"):
        brood("run", "--source", rung, "tiny", "true")
    with events() as expect:
        os.kill(next(it["worker_pid"] for it in members if it["tier"] == "parked"), signal.SIGKILL)
        assert "its worker was killed" in expect(kind="member_reaped", cause="died")["message"]
    full_pool("tiny")
    after = metrics()
    for name, step in {
        'brood_creates_total{template="tiny",source="hot"}': 1,
        'brood_creates_total{template="tiny",source="restore"}': 1,
        'brood_create_seconds_count{source="restore",phase="vmm_setup"}': 1,
        'brood_sandbox_ends_total{template="tiny",cause="exited"}': 2,
        'brood_member_reaps_total{template="tiny",cause="died"}': 1,
    }.items():
        assert after[name] - before.get(name, 0) == step, name
    assert [after[f'brood_pool_ready{{template="tiny",tier="{tier}"}}'] for tier in ("hot", "parked")] == [
        1,
        1,
    ]
    brood("template", "rm", "tiny")
    assert not any("tiny" in name for name in metrics())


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
