"""Times a request to the result of `true` on each rung. docs/performance.md has the method.

It runs as root on a host with the template `base`, whose pool it resizes and then puts back.
"""

import argparse
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KVM_STATISTICS = Path("/sys/kernel/debug/kvm")
RUNGS = ("hot", "parked", "restore", "cold")
PHASES = ("orchestration", "vmm_setup", "start", "guest_ready")
TRUE = {"argv": ["true"]}
# Long enough for the last VM's teardown to end.
REST_SECONDS = 0.3


@dataclass
class Row:
    times: list[float]
    phases: list[float]
    exits: int
    faults: int

    @property
    def p50(self) -> float:
        return statistics.median(self.times)

    @property
    def p99(self) -> float:
        return sorted(self.times)[math.ceil(0.99 * len(self.times)) - 1]


def timed(method: str, path: str, body: object = None) -> tuple[Any, float]:
    """The answer, and the milliseconds from the request's first byte to the answer's arrival."""
    payload = b"" if body is None else json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nHost: brood\r\nConnection: close\r\nContent-Length: {len(payload)}\r\n\r\n"
    request = head.encode() + payload
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("/run/brood/api.sock")
        began = ended = time.perf_counter_ns()
        connection.sendall(request)
        response = b""
        while chunk := connection.recv(65536):
            ended = time.perf_counter_ns()
            response += chunk
    status, _, content = response.partition(b"\r\n\r\n")
    if not status.startswith(b"HTTP/1.1 2"):
        sys.exit(f"{method} {path} failed: {content.decode()}")
    return json.loads(content or "null"), (ended - began) / 1e6


def call(method: str, path: str, body: object = None) -> Any:
    return timed(method, path, body)[0]


def base_pool() -> Any:
    return next(pool for pool in call("GET", "/v1/pools") if pool["template"] == "base")


def settle() -> None:
    """Waits until the host is idle, with its pools full."""
    while True:
        pool = base_pool()
        if pool["last_error"]:
            sys.exit(f"the pool cannot fill: {pool['last_error']}")
        full = (pool["hot"], pool["parked"]) == (pool["target_hot"], pool["target_parked"])
        time.sleep(REST_SECONDS)
        if full:
            return


def counters() -> dict[int, tuple[int, int]]:
    """Each VM's exits and nested page faults, by its worker's pid."""
    found = {}
    for vm in KVM_STATISTICS.glob("*-*"):
        exits, faults = (int((vm / name).read_text()) for name in ("exits", "pf_taken"))
        found[int(vm.name.split("-")[0])] = (exits, faults)
    return found


def run_true(path: str, body: dict[str, Any]) -> tuple[Any, float]:
    settle()
    result, elapsed = timed("POST", path, body)
    if result["exit"]["code"] != 0:
        sys.exit(f"`true` failed: {result}")
    return result["sandbox"], elapsed


def measure(path: str, body: dict[str, Any], samples: int) -> Row:
    runs = [run_true(path, body) for _ in range(samples)]
    creates = path == "/v1/run"
    timings = [sandbox["timings"] for sandbox, _ in runs if creates]
    phases = [statistics.median(each[f"{phase}_ms"] for each in timings) for phase in PHASES if creates]
    # A VM's counters go with it, so they come from one more run, whose sandbox is kept.
    settle()
    before = counters()
    sandbox = call("POST", path, {**body, "keep": True} if creates else body)["sandbox"]
    pid = sandbox["worker_pid"]
    exits, faults = (new - old for new, old in zip(counters()[pid], before.get(pid, (0, 0)), strict=True))
    call("DELETE", f"/v1/sandboxes/{sandbox['id']}")
    return Row([elapsed for _, elapsed in runs], phases, exits, faults)


def report(rows: dict[str, Row], samples: int) -> bool:
    clock = os.environ.get("BROOD_LAB_CLOCK", "hardware")
    print(f"Request to the result of `true`: ms on the {clock} clock, {samples} samples each.\n")
    print(f"{'':8}{'p50':>9}{'p99':>9}{'max':>9}{'exits':>8}{'faults':>8}", *(f"{p:>13}" for p in PHASES))
    for name, row in rows.items():
        figures = f"{row.p50:9.3f}{row.p99:9.3f}{max(row.times):9.3f}{row.exits:8}{row.faults:8}"
        print(f"{name:8}{figures}", *(f"{phase:13.3f}" for phase in row.phases))
    over_hot, over_restore = rows["restore"].p50 / rows["hot"].p50, rows["cold"].p50 / rows["restore"].p50
    targets = {
        f"hot beats restore: {over_hot:.1f}x": over_hot > 1,
        f"restore beats cold by at least 4x: {over_restore:.1f}x": over_restore >= 4,
    }
    print(*(f"\n{'met' if met else 'MISSED':7}{target}" for target, met in targets.items()), sep="")
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--samples", type=int, default=30)
    options = parser.parse_args()
    if not KVM_STATISTICS.exists():
        subprocess.run(["mount", "-t", "debugfs", "debugfs", KVM_STATISTICS.parent], check=True)

    original = base_pool()
    try:
        call("PUT", "/v1/pools/base", {"hot": 1, "parked": 1})
        requests = {
            rung: {"sandbox": {"template": "base", "source": rung}, "command": TRUE} for rung in RUNGS
        }
        rows = {rung: measure("/v1/run", request, options.samples) for rung, request in requests.items()}
        running = call("POST", "/v1/run", {**requests["hot"], "keep": True})["sandbox"]["id"]
        rows["floor"] = measure(f"/v1/sandboxes/{running}/exec", TRUE, options.samples)
    finally:
        call("PUT", "/v1/pools/base", {"hot": original["target_hot"], "parked": original["target_parked"]})

    if options.json:
        figures = {
            name: {"brood": round(row.p50, 3), "peer": None, "unit": "ms"} for name, row in rows.items()
        }
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    return 0 if report(rows, options.samples) else 1


if __name__ == "__main__":
    sys.exit(main())
