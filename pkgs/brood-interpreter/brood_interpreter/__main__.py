"""`serve` is the template's start command, and `ready` its readiness check."""

import argparse
import http.client
import sys

from . import ADDRESS


def check_ready(port: int) -> None:
    """The server listens from its start but answers only once it is warm, so this waits and need not be repeated."""
    connection = http.client.HTTPConnection(ADDRESS[0], port)
    try:
        connection.request("GET", "/health")
        status = connection.getresponse().status
    except OSError as error:
        sys.exit(f"the code interpreter does not answer: {error}")
    if status != 200:
        sys.exit(f"the code interpreter answered with status {status}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="brood_interpreter")
    parser.add_argument("action", choices=["serve", "ready"])
    parser.add_argument("--port", type=int, default=ADDRESS[1])
    parser.add_argument(
        "--folder", default="/home/user", help="where a context starts, unless it names a folder"
    )
    arguments = parser.parse_args()
    if arguments.action == "ready":
        check_ready(arguments.port)
        return

    from .server import serve

    serve(arguments.port, arguments.folder)


main()
