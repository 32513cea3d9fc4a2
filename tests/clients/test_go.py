"""Runs the tests of pkgs/brood-go, and the example in its manual."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from lab import DOMAIN, KEY, PATIENCE, SHELL, URL

PROGRAMS = os.environ.get("BROOD_TEST_GO")
pytestmark = pytest.mark.skipif(not PROGRAMS, reason="Go 1.26 is missing")

MANUAL = Path(__file__).parents[2] / "docs/go.md"
TLS_URL = f"https://api.{DOMAIN}"
RESTART = "systemctl restart brood.service"
CRASH = "systemctl kill --kill-whom=main --signal=KILL brood.service"


def go_test(pattern, host, **more):
    settings = {"BROOD_HOST": host, "BROOD_API_KEY": KEY, "BROOD_TEST_SHELL": "{}:{}".format(*SHELL), **more}
    command = [f"{PROGRAMS}/tests", "-test.v", f"-test.timeout={PATIENCE}s", f"-test.run={pattern}"]
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0
    assert "--- PASS" in done.stdout
    assert "--- SKIP" not in done.stdout


def test_faults_of_a_scripted_daemon():
    go_test("^Test[^L]", URL)


@pytest.mark.parametrize("host", [URL, TLS_URL], ids=["plain", "tls"])
def test_calls_and_streams(host):
    go_test("^TestLab(Lifecycle|Sandbox)$", host)


@pytest.mark.parametrize(
    ("host", "how"), [(URL, CRASH), (TLS_URL, RESTART)], ids=["plain-crash", "tls-restart"]
)
def test_a_command_outlives_its_daemon(host, how):
    go_test("^TestLabRestart$", host, BROOD_TEST_RESTART=how)


def test_a_build_reports_its_end():
    go_test("^TestLabBuild$", TLS_URL)


def test_the_example_in_the_manual_runs():
    promised = re.search(r"```text\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    settings = {"BROOD_HOST": TLS_URL, "BROOD_API_KEY": KEY, "BROOD_CA_FILE": os.environ["SSL_CERT_FILE"]}
    assert (
        subprocess.check_output([f"{PROGRAMS}/example"], env=settings, text=True, timeout=PATIENCE)
        == promised
    )
