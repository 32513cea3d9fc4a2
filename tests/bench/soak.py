"""Creates, uses and destroys sandboxes, and fails if one fails or the daemon or zygote grows.

It runs as root on a host with the template `base`. Half of the cycles are one `run`, and half a create,
an exec and a delete. The first quarter is warm-up, which has to fill the daemon's `history`.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from client import call, settle

CLIENTS = 2
ROUNDS = 8
# What an allocator may come to hold. At 2,000 cycles a leak of 350 bytes in each exceeds it.
MAX_GROWTH_KIB = 512


def cycle(number: int) -> None:
    command, sandbox = (
        {"argv": ["echo", str(number)]},
        {"template": "base", "metadata": {"cycle": str(number)}},
    )
    if number % 2:
        result = call("POST", "/v1/run", {"sandbox": sandbox, "command": command})
    else:
        path = "/v1/sandboxes/" + call("POST", "/v1/sandboxes", {**sandbox, "timeout_ms": 3_600_000})["id"]
        result = call("POST", f"{path}/exec", command)
        call("DELETE", path)
    if (result["exit"]["code"], result["stdout"]) != (0, f"{number}\n"):
        sys.exit(f"cycle {number} failed: {result}")


def measure(unit: str) -> tuple[int, int, int]:
    """Its pid, its own memory in KiB, and its descriptors."""
    pid = int(subprocess.check_output(["systemctl", "show", "--value", "-p", "MainPID", unit]))
    status = Path(f"/proc/{pid}/status").read_text().split()
    return pid, int(status[status.index("RssAnon:") + 1]), len(os.listdir(f"/proc/{pid}/fd"))


def quiet() -> None:
    """Waits until only the pools' workers are left."""
    while True:
        settle()
        members = sum(len(pool["members"]) for pool in call("GET", "/v1/pools"))
        cgroups = Path("/sys/fs/cgroup/system.slice/brood-workers.service").glob("*.*/")
        blanks = len(call("GET", "/v1/host")["blank_workers"])
        if blanks and len(list(cgroups)) == members + blanks:
            return settle()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=2000)
    cycles = parser.parse_args().cycles
    print(f"{'cycles':>7}{'daemon KiB':>12}{'descriptors':>13}{'zygote KiB':>12}{'descriptors':>13}")
    samples = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for turn in range(ROUNDS):
            done = cycles * (turn + 1) // ROUNDS
            list(clients.map(cycle, range(cycles * turn // ROUNDS, done)))
            quiet()
            samples.append([measure(unit) for unit in ("brood.service", "brood-zygote.service")])
            print(f"{done:7}", *(f"{kib:12}{fds:13}" for _, kib, fds in samples[-1]), sep="", flush=True)
    pairs = zip(samples[ROUNDS // 4 - 1], samples[-1], strict=True)
    flat = all(
        new[0] == old[0] and new[1] - old[1] <= MAX_GROWTH_KIB and new[2] <= old[2] for old, new in pairs
    )
    print(
        f"\n{cycles} cycles, no failure;",
        "memory and descriptors are flat" if flat else "A PROCESS GREW OR RESTARTED",
    )
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
