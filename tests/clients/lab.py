"""The lab, as a client beside it reaches it."""

import json
import os
import socket
import time
import urllib.error
import urllib.request

URL, KEY, ADMIN_KEY = (os.environ[f"BROOD_TEST_{name}"] for name in ("URL", "KEY", "ADMIN_KEY"))
DOMAIN = "brood.test"
SHELL = ("127.0.0.1", 7022)
# In seconds. It only ends a test that would otherwise hang.
PATIENCE = 300
# Web servers of the lab's outside world, which answer with their own address.
NEAR, FAR = "203.0.113.2", "198.51.100.2"


def sh(script):
    """The output of a script that root runs in the lab, and that must succeed."""
    with socket.create_connection(SHELL, PATIENCE) as shell:
        shell.sendall(f"(set -e\n{script}\n) </dev/null; printf '\\n%d' $?; exit\n".encode())
        output, _, status = shell.makefile().read().rpartition("\n")
    assert status == "0", output
    return output.strip()


def fetch(url, body=None, method=None, headers=None):
    """The status and the bytes."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        answer = urllib.request.urlopen(
            urllib.request.Request(url, data, headers or {}, method=method), timeout=PATIENCE
        )
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read()


def api(method, path, body=None, key=ADMIN_KEY):
    """The status and the JSON answer."""
    status, text = fetch(URL + path, body, method, {"X-API-Key": key} if key else {})
    return status, json.loads(text or "null")


def new_key(name, **quotas):
    status, key = api("POST", "/v1/keys", {"name": name, "quotas": quotas})
    assert status == 201, key
    return key["secret"]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value
