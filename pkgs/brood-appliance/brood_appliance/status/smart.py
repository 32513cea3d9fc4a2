"""Asks each disk whether it expects to fail. A unit of its own does that, since a sick disk can take minutes to answer."""

import json

from .. import places
from ..system import attempt, read_json, run, write_file


def examine() -> None:
    failing = {}
    for device in json.loads(run("smartctl", "--scan-open", "--json")).get("devices", []):
        # Its status is a set of flags, and is not 0 for a disk that is failing.
        answer = attempt("smartctl", "--json", "--health", "--device", device["type"], device["name"])
        verdict = json.loads(answer.stdout).get("smart_status")
        # Most virtual disks have none.
        if verdict is not None:
            failing[device["info_name"]] = not verdict["passed"]
    write_file(places.RUNTIME / "smart.json", json.dumps(failing))


def verdicts() -> dict[str, bool]:
    """Whether each disk is failing, as of the last look."""
    return dict(read_json(places.RUNTIME / "smart.json") or {})
