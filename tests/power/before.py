"""Gives the host some state, then cuts its power in the middle of work. test_after.py has the next boot."""

import json
import os
import re
import threading
from pathlib import Path

from host import IMAGES, attempt, brood, build, full_pool, get, repeatedly, sh, spawn, until

template = build("tiny", f"oci:{IMAGES}/tiny", "-e", "KEPT=yes")["template"]
brood("pool", "set", "tiny", "--hot", 1, "--parked", 1)
ended = brood("create", "--timeout", "1s", "tiny")
running = [
    brood("create", "-m", f"name={name}", "--idempotency-key", name, name) for name in ("base", "tiny")
]
until(lambda: get(f"/v1/sandboxes/{ended}")["console_tail"] is not None)
full_pool("tiny")
paused = brood("create", "tiny", "-v", "kept:/kept")
counter = spawn(
    paused, "count=0; while :; do count=$((count + 1)); echo $count | tee /kept/count; sleep 0.2; done"
)
sh(paused, "until [ -s /kept/count ]; do sleep 0.1; done")
brood("pause", paused)
woken = brood("create", "--wake", "tiny")
sh(woken, "echo paused >/dev/shm/file")
brood("pause", woken)
sh(woken, "echo later >/dev/shm/file")

megahertz = re.search(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[1]
Path("/share/tsc_khz").write_text(str(round(float(megahertz) * 1000)))

half_built = ("template", "build", "half", "--image", f"oci:{IMAGES}/layered")
with repeatedly(lambda: attempt("run", "base", "true")) as load:
    load.advance(2)
    threading.Thread(target=attempt, args=half_built).start()
    until(lambda: os.listdir("/var/lib/brood/tmp") or len(get("/v1/templates")) == 3)
    with open("/share/before.json", "w") as file:
        state = {"template": template, "ended": ended, "running": running, "paused": [paused, counter]}
        json.dump({"host": get("/v1/host")["id"], "woken": woken, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    # A reset with no sync, at which QEMU exits.
    Path("/proc/sysrq-trigger").write_text("b")
