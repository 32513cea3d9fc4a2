"""docs/getting-started.md, in its order, against the stock image with no settings. This is the client's machine."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
ADDRESS = "10.0.2.15"
# It only ends a test that would otherwise hang.
PATIENCE = 2400


def on_host(command):
    ssh = shlex.split(os.environ["BROOD_TEST_SSH"])
    return subprocess.run([*ssh, command], check=True, stdout=subprocess.PIPE, text=True).stdout


def serial_console():
    return Path(os.environ["BROOD_TEST_CONSOLE"]).read_text(errors="replace")


def screen():
    return on_host("fold --width=$(stty --file=/dev/tty1 size | cut -d ' ' -f 2) /dev/vcs1")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, serial_console()[-4000:]
        time.sleep(5)


def listens():
    return on_host("ss --no-header --listening --tcp sport = :443 or sport = :7070").strip() != ""


def is_let_in():
    return "dport 443" in on_host("nft list table inet nixos-fw")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Runs a Python program in a shell into which the host's lines have been pasted, and that has nothing else."""
    pasted = on_host("brood-appliance api on")
    home = tmp_path_factory.mktemp("home")
    environment = {"HOME": home, "PATH": os.environ["PATH"], "PYTHONPATH": os.environ["PYTHONPATH"]}

    def run(program, after=""):
        script = f'{pasted}{after}\nexec {sys.executable} -c "$1"'
        command = ["sh", "-ec", script, "-", program]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)

    return run


def example_in(page):
    return re.search(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)[1]


def test_both_consoles_show_the_host_and_no_login():
    until(lambda: re.search(r"Health +ready", serial_console()))
    until(lambda: "code-interpreter-v1: 1 of 1 ready" in screen())
    fingerprint = on_host("ssh-keygen -l -f /etc/ssh/ssh_host_ed25519_key.pub").split()[1]
    name = on_host("hostname").strip()
    version = on_host("brood --version").strip()
    print(screen())
    for shown in (screen(), serial_console()):
        for text in (name, version, f"{ADDRESS}/24", fingerprint, "base: 4 of 4", "Nothing needs attention"):
            assert text in shown
        assert f"ssh root@{ADDRESS} brood-appliance api on" in shown
        assert "login:" not in shown


def test_the_main_job():
    assert on_host("brood run base -- python3 -c 'print(6*7)'") == "42\n"


def test_nothing_listens_before_the_operator_asks():
    assert not listens() and not is_let_in()
    assert json.loads(on_host("brood key ls --json")) == []


def test_the_readmes_example_runs_with_what_one_command_prints(client):
    result = client(example_in("README.md") + "\nprint(chart[:8])")
    # That is how a PNG begins, in base64.
    assert (result.returncode, result.stdout) == (0, "42\niVBORw0K\n"), result.stderr


def test_the_pages_own_example_runs_too(client):
    result = client(example_in("docs/getting-started.md"))
    assert (result.returncode, result.stdout.split()) == (0, ["42", "42"]), result.stderr


def test_a_client_needs_both_the_key_and_the_certificate(client):
    program = "from e2b import Sandbox; Sandbox.list().next_items()"
    assert client(program).returncode == 0
    assert "401" in client(program, after=f"export E2B_API_KEY=e2b_{'0' * 40}").stderr
    assert "certificate" in client(program, after="unset SSL_CERT_FILE").stderr.lower()


def test_the_client_still_trusts_the_usual_authorities(client):
    program = "import ssl; print(ssl.create_default_context().cert_store_stats()['x509_ca'])"
    assert int(client(program).stdout) > 50


def test_off_and_on_again_keeps_the_first_client_and_its_sandbox(client):
    sandbox = client("from e2b import Sandbox; print(Sandbox.create().sandbox_id)").stdout.strip()
    on_host("brood-appliance api off")
    assert not listens() and not is_let_in()
    on_host("brood-appliance api on --key second")
    result = client(
        f"from e2b import Sandbox; print(Sandbox.connect('{sandbox}').commands.run('echo 42').stdout)"
    )
    assert result.stdout.strip() == "42", result.stderr
