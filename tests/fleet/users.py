"""The fleet as its users see it: through the gateway, with declared keys."""

import contextlib
import json
import os
import re
import subprocess
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from machines import DOMAIN, KEYS, PATIENCE, until

URL = f"https://api.{DOMAIN}"
CLI = f"{os.environ['BROOD_TEST_BINARIES']}/brood"
COUNTER = "count=0; while :; do count=$((count + 1)); echo $count; sleep 1; done"


def command(*arguments, key="client"):
    settings = {"BROOD_HOST": URL, "BROOD_API_KEY": KEYS[key], "BROOD_CA_FILE": "ca.pem"}
    return {"args": [CLI, *arguments], "env": settings, "text": True}


def attempt(*arguments, key="client"):
    return subprocess.run(**command(*arguments, key=key), capture_output=True, timeout=PATIENCE)


def background(*arguments):
    return subprocess.Popen(**command(*arguments), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def brood(*arguments, key="client"):
    """Standard output of a command that must succeed in silence."""
    result = attempt(*arguments, key=key)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def failure(*arguments, key="client"):
    result = attempt(*arguments, key=key)
    assert (result.returncode, result.stdout) == (125, ""), result.stderr
    return result.stderr


def operate(host, *arguments):
    return brood("--on", host.name, *arguments, key="admin")


def describe(host):
    return json.loads(operate(host, "host", "--json"))


def fetch(url, body=None, headers=None):
    """The status and the text."""
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers or {})
    try:
        answer = urllib.request.urlopen(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read().decode()


def post(path, body, **headers):
    status, text = fetch(URL + path, body, {"X-API-Key": KEYS["client"], **headers})
    return status, json.loads(text)


def gateway_says(metric, **labels):
    """The sum of the series of HAProxy's metric that have these labels."""
    series = re.findall(f"^haproxy_{metric}{{(.*)}} (.*)$", fetch("http://127.0.0.1:8404/metrics")[1], re.M)
    return sum(float(value) for own, value in series if all(f'{a}="{b}"' in own for a, b in labels.items()))


def weight_of(host):
    labels = {"proxy": "creates", "server": host.name}
    return gateway_says("server_status", state="UP", **labels) and gateway_says("server_uweight", **labels)


def wait_for_service(host):
    until(lambda: gateway_says("server_status", proxy=f"host_{host.name}", state="UP"))
    until(lambda: describe(host)["state"] == "ready")
    until(lambda: weight_of(host))


def counting(host):
    """A sandbox, and the number of its command that counts."""
    sandbox = brood("--on", host.name, "create", "python")
    return sandbox, brood("exec", "-d", sandbox, "sh", "-c", COUNTER)


def counted(sandbox, number):
    """Waits for the counter to take a step, and checks that it has skipped and repeated none."""
    before = len(brood("logs", sandbox, number).split())
    steps = until(lambda: (now := brood("logs", sandbox, number).split())[before:] and now)
    assert steps == [str(step + 1) for step in range(len(steps))]
    return len(steps)


@contextlib.contextmanager
def repeatedly(*actions):
    """Runs each action over and over in a thread of its own, and yields their results. Any failure fails the block."""
    done, results = threading.Event(), []

    def repeat(action):
        results.append(action())
        while not done.wait(5):
            results.append(action())

    with ThreadPoolExecutor(len(actions)) as threads:
        running = [threads.submit(repeat, action) for action in actions]
        try:
            yield results
        finally:
            done.set()
    for thread in running:
        thread.result()
