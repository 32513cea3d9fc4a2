"""One fleet for all the tests, in a network namespace from which nothing else can be reached."""

import contextlib
import json
import os
import shutil
import socket
from pathlib import Path

import pytest

pytest.register_assert_rewrite("machines", "users")

import machines  # noqa: E402
import wildcard  # noqa: E402
from machines import DOMAIN, HOSTS, KEYS, REPO, WORK, Gateway, Host, certify  # noqa: E402
from users import attempt, brood  # noqa: E402

# Only the first has parked members.
ONE, TWO, GATEWAY = Host("one", "hot = 1\nparked = 1"), Host("two", "hot = 1"), Gateway()


def start_prometheus():
    folder = shutil.copytree(REPO / "pkgs/brood/prometheus", WORK / "prometheus")
    (folder / "targets").mkdir()
    for job, targets in {
        "brood": {host.name: f"{host.address}:{machines.METRICS}" for host in (ONE, TWO)},
        "node": {host.name: f"{host.address}:{machines.NODE}" for host in (ONE, TWO)},
        "brood-gateway": {"gateway": "127.0.0.1:8404"},
    }.items():
        groups = [{"targets": [address], "labels": {"host": name}} for name, address in targets.items()]
        (folder / f"targets/{job}.json").write_text(json.dumps(groups))
    options = {"config.file": folder / "prometheus.yml", "storage.tsdb.path": "tsdb"}
    options["web.listen-address"] = "127.0.0.1:9090"
    return machines.start("usr/bin/prometheus", *(f"--{name}={value}" for name, value in options.items()))


@pytest.fixture(scope="session", autouse=True)
def _fleet():
    """Its processes end with the PID namespace."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    machines.make_link()
    certify("ca", None)
    for name, subject in {"public": f"*.{DOMAIN}", "gateway": "gateway", **{it: it for it in HOSTS}}.items():
        certify(name, subject, "ca")
    os.environ.update(SSL_CERT_FILE=str(WORK / "ca.pem"), E2B_DOMAIN=DOMAIN, E2B_API_KEY=KEYS["client"])
    wildcard.serve(DOMAIN)
    # As NixOS's module has it.
    text = Path("haproxy.cfg").read_text()
    Path("haproxy.cfg").write_text(f"global\n  stats socket unix@haproxy.sock expose-fd listeners\n{text}")
    GATEWAY.start()
    ONE.boot()
    TWO.boot(has_image=False)
    start_prometheus()
    for host in (ONE, TWO):
        host.wait_until_up()


@pytest.fixture
def one():
    return ONE


@pytest.fixture
def two():
    return TWO


@pytest.fixture
def gateway():
    return GATEWAY


@pytest.fixture(autouse=True)
def _leave_nothing_behind():
    yield
    for host in (ONE, TWO):
        if host.lab.poll() is None and (
            ids := attempt("--on", host.name, "ls", "-q", key="admin").stdout.split()
        ):
            brood("rm", "-f", *ids, key="admin")


def pytest_exception_interact(report):
    with contextlib.suppress(OSError):
        report.sections.append(("HAProxy", Path("haproxy.log").read_text()[-4000:]))
    for host in (ONE, TWO):
        if machines.is_open(host.address, machines.SHELL):
            report.sections.append((host.name, host.sh("journalctl -q -n 25 -u 'brood*' -u fleet-host")))
