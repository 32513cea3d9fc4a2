"""`serve` is the template's start command, `ready` its readiness check, and `rehearse` its rehearsal.

The daemon runs `start` when it finds no server, as after a boot from the sandbox's disk.
"""

import argparse
import http.client
import json
import subprocess
import sys
import time

from . import ADDRESS, TYPICAL_CELL

POLL_SECONDS = 0.05


def is_ready(port: int) -> bool:
    """The server listens from its start but answers only once it is warm, so this waits for one that is warming up."""
    connection = http.client.HTTPConnection(ADDRESS[0], port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False


def rehearse(port: int) -> bool:
    """Runs a cell as a client would. It changes the default context, so it is for a clone that is thrown away."""
    connection = http.client.HTTPConnection(ADDRESS[0], port)
    try:
        connection.request("POST", "/execute", json.dumps({"code": TYPICAL_CELL}))
        answer = connection.getresponse()
        return answer.status == 200 and all(json.loads(line)["type"] != "error" for line in answer)
    except OSError:
        return False


def start(port: int, folder: str) -> bool:
    """Leaves a server running. Of two that start at once, one gets the port and serves both."""
    argv = [sys.executable, "-m", "brood_interpreter", "serve", "--port", str(port), "--folder", folder]
    nowhere = subprocess.DEVNULL
    server = subprocess.Popen(argv, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    while server.poll() is None:
        if is_ready(port):
            return True
        time.sleep(POLL_SECONDS)
    return is_ready(port)


def main() -> None:
    parser = argparse.ArgumentParser(prog="brood_interpreter")
    parser.add_argument("action", choices=["serve", "ready", "rehearse", "start"])
    parser.add_argument("--port", type=int, default=ADDRESS[1])
    parser.add_argument("--folder", default="/home/user", help="where a context starts, unless it names one")
    options = parser.parse_args()
    if options.action == "serve":
        # The check is run again and again, and needs none of this.
        from .server import serve

        serve(options.port, options.folder)
    elif options.action == "start" and not start(options.port, options.folder):
        sys.exit("the code interpreter did not start; `serve` shows why")
    elif options.action == "ready" and not is_ready(options.port):
        sys.exit("the code interpreter does not answer")
    elif options.action == "rehearse" and not rehearse(options.port):
        sys.exit("the code interpreter did not run the rehearsal's cell")


main()
