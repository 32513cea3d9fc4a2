"""The lab, as a client beside it reaches it."""

import json
import os
import time
import urllib.error
import urllib.request

import domain
import link

URL, KEY, ADMIN_KEY = (os.environ[f"BROOD_TEST_{name}"] for name in ("URL", "KEY", "ADMIN_KEY"))
DOMAIN = domain.DOMAIN
SHELL = (link.LOOPBACK, link.SHELL)
# In seconds. It only ends a test that would otherwise hang.
PATIENCE = 300
# Web servers of the lab's outside world, which answer with their own address.
NEAR, FAR = "203.0.113.2", "198.51.100.2"

sh = link.run_in_lab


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
