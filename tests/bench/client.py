"""The API of the host that this runs on, whose template `base` has a pool."""

import http.client
import json
import socket
import sys
import time
from contextlib import closing
from typing import Any


def call(method: str, path: str, body: object = None) -> Any:
    with closing(http.client.HTTPConnection("brood")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect("/run/brood/api.sock")
        connection.request(method, path, None if body is None else json.dumps(body))
        answer = connection.getresponse()
        content = answer.read()
    if answer.status >= 300:
        sys.exit(f"{method} {path} failed: {content.decode()}")
    return json.loads(content or "null")


def settle() -> None:
    """Waits until the pool is full, and the last VM's teardown has ended."""
    while True:
        pool = next(pool for pool in call("GET", "/v1/pools") if pool["template"] == "base")
        if pool["last_error"]:
            sys.exit(f"the pool cannot fill: {pool['last_error']}")
        time.sleep(0.3)
        if (pool["hot"], pool["parked"]) == (pool["target_hot"], pool["target_parked"]):
            return
