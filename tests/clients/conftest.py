"""These tests run beside the lab, in a network namespace from which nothing else can be reached."""

import os
import socket
from pathlib import Path

import pytest
import wildcard

pytest.register_assert_rewrite("lab")

from lab import DOMAIN, KEY, URL, api, sh  # noqa: E402

SET_UP = f"""
systemd-run -q -E PYTHONPATH=/src/tests/scenarios python3 -B /src/tests/clients/inside.py
cd /etc/brood
request() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 "$@" 2>/dev/null; }}
request -subj /CN=lab -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign
request -subj /CN={DOMAIN} -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \\
  -addext 'subjectAltName=DNS:*.{DOMAIN}' -addext basicConstraints=CA:FALSE
chmod 644 tls.key
cat >>config.toml <<END
preview_url = "https://{DOMAIN}"
tls_certificate = "/etc/brood/tls.crt"
tls_key = "/etc/brood/tls.key"
END
cat >/run/systemd/system/brood-tls.socket <<END
[Socket]
Service=brood.service
ListenStream=127.0.0.1:443
FileDescriptorName=tls
END
systemctl daemon-reload
systemctl stop brood.service
systemctl start brood-tls.socket brood.service
until [ -e /run/world-is-up ]; do sleep 0.2; done
cat ca.crt
"""


@pytest.fixture(scope="session", autouse=True)
def _lab():
    # A run that a test starts finds it all done.
    if "NODE_EXTRA_CA_CERTS" in os.environ:
        return
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    authority = Path("ca.crt").absolute()
    authority.write_text(sh(SET_UP))
    os.environ.update(SSL_CERT_FILE=str(authority), NODE_EXTRA_CA_CERTS=str(authority))
    wildcard.serve(DOMAIN)


@pytest.fixture(autouse=True)
def _leave_nothing_behind():
    yield
    for kind, field, kept in [
        ("sandboxes", "id", []),
        ("volumes", "name", []),
        ("templates", "name", ["base"]),
    ]:
        for each in api("GET", f"/v1/{kind}")[1]:
            assert each[field] in kept or api("DELETE", f"/v1/{kind}/{each[field]}")[0] == 204


WAYS = {"address": {"E2B_API_URL": URL, "E2B_SANDBOX_URL": URL}, "domain": {"E2B_DOMAIN": DOMAIN}}


@pytest.fixture(autouse=True)
def way(request, monkeypatch):
    """Points the SDKs at the lab: by its domain, unless the test has the parameter `way`."""
    way = getattr(request, "param", "domain")
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    for name, value in {**WAYS[way], "E2B_API_KEY": KEY}.items():
        monkeypatch.setenv(name, value)
    return way


def pytest_configure(config):
    config.addinivalue_line("markers", "both_ways: runs by the lab's address and by its domain")
    config.addinivalue_line("markers", "old_too: also runs with the older Python SDK")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_ways"):
        metafunc.parametrize("way", WAYS, indirect=True)
