"""The host under test, as its operator sees it: the CLI, the API, systemctl and /proc."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

IMAGES = Path(os.environ.get("BROOD_TEST_IMAGES", "/images/test"))
# Another build of brood, with another guest kernel.
NEXT = Path(os.environ.get("BROOD_TEST_NEXT", "/images/next"))
CONFIG = Path("/etc/brood/config.toml")
ORIGINAL_CONFIG = CONFIG.with_suffix(".original")
STATE = Path("/var/lib/brood")
WORKER_FILES = Path("/run/brood/workers")
CGROUPS = Path("/sys/fs/cgroup/system.slice/brood-workers.service")
TCP = ("127.0.0.1", 7070)
# It only ends a test that would otherwise hang.
PATIENCE = 300
# What a build prints while it is silent for long. Whether it is depends on the machine's speed.
REMINDER = re.compile(rb"^brood: .* \(\d+ s so far\)\n", re.MULTILINE)


def attempt(*arguments, input=b"", **options):
    result = subprocess.run(
        ["brood", *map(str, arguments)], input=input, capture_output=True, timeout=PATIENCE, **options
    )
    result.stderr = REMINDER.sub(b"", result.stderr)
    return result


def brood(*arguments, **options):
    """Standard output of a command that must succeed in silence."""
    result = attempt(*arguments, **options)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode().strip()


def failure(*arguments, status=125, **options):
    """Standard error of a command that must fail."""
    result = attempt(*arguments, **options)
    assert (result.returncode, result.stdout) == (status, b""), result.stderr
    return result.stderr.decode()


def background(*arguments, **options):
    return subprocess.Popen(["brood", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def sh(sandbox, script, *options):
    return brood("exec", *options, sandbox, "--", "sh", "-c", script)


def kernel_of(sandbox):
    """Something that tells its guest kernel from another."""
    return sh(sandbox, "cat /proc/version /proc/filesystems")


def inspect(sandbox):
    return json.loads(brood("inspect", sandbox, "--json"))


def spawn(sandbox, script, *options):
    """Starts a background command, and returns its number."""
    return brood("exec", "-d", *options, sandbox, "--", "sh", "-c", script)


def build(name, image, *options):
    return json.loads(brood("template", "build", name, "--image", image, *options, "--json"))


def systemctl(*arguments):
    return subprocess.run(
        ["systemctl", *arguments], check=True, capture_output=True, text=True
    ).stdout.strip()


def main_pid(unit):
    return int(systemctl("show", "--value", "-p", "MainPID", unit))


@contextlib.contextmanager
def request(method, path, body=None, headers=None, address="/run/brood/api.sock"):
    connection = http.client.HTTPConnection("brood")
    connection.sock = socket.socket(socket.AF_INET if address == TCP else socket.AF_UNIX)
    with contextlib.closing(connection):
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect(address)
        # The daemon may refuse a request before it has read all of it.
        with contextlib.suppress(BrokenPipeError):
            payload = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(method, path, payload, headers or {})
        yield connection.getresponse()


def api(*arguments, **options):
    """The status and the JSON answer."""
    with request(*arguments, **options) as response:
        return response.status, json.loads(response.read() or "null")


@contextlib.contextmanager
def events():
    """Yields a function that waits for the next event with the given fields."""
    with request("GET", "/v1/events") as response:
        stream = map(json.loads, response)
        yield lambda **fields: next(event for event in stream if fields.items() <= event.items())


def metrics():
    with request("GET", "/v1/metrics") as response:
        lines = response.read().decode().splitlines()
    return {name: float(value) for name, value in (line.split(" ") for line in lines if line[0] != "#")}


def get(path):
    status, answer = api("GET", path)
    assert status == 200, answer
    return answer


def eventually(check, patience=PATIENCE):
    """Waits for something that happens in the background: until `check` stops failing its assertions."""
    deadline = time.monotonic() + patience
    while True:
        began = time.monotonic()
        try:
            return check()
        except (AssertionError, FileNotFoundError, ProcessLookupError):
            if time.monotonic() > deadline:
                raise
            # A slow check leaves the processor to what it waits for at least half of the time.
            time.sleep(min(max(0.2, time.monotonic() - began), 2))


def until(condition):
    def check():
        assert (value := condition())
        return value

    return eventually(check)


def pool(template="base"):
    return next(each for each in get("/v1/pools") if each["template"] == template)


def full_pool(template="base"):
    def check():
        now = pool(template)
        assert (now["hot"], now["parked"]) == (now["target_hot"], now["target_parked"]), now
        return now

    return eventually(check)


def member_ids(template="base"):
    return {member["id"] for member in pool(template)["members"]}


def cgroup_of(sandbox):
    (cgroup,) = CGROUPS.glob(f"{sandbox}.*")
    return cgroup


def status_of(pid, task=None):
    text = Path(f"/proc/{pid}/task/{task or pid}/status").read_text()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}


def descriptors(pid):
    return [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]


def worker_pids():
    pids = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with (
            contextlib.suppress(FileNotFoundError, ProcessLookupError),
            open(f"/proc/{pid}/comm", "rb", 0) as name,
        ):
            if name.read() == b"brood-worker\n":
                pids.add(int(pid))
    return pids


def check_stored_files(alive, templates):
    """kept/ has each paused sandbox, each template that is not declared, and last pauses. The store has what those need."""
    assert get("/v1/unclaimed") == []
    sandboxes = [json.loads(path.read_text()) for path in STATE.glob("kept/*/sandbox.json")]
    rows = [json.loads(path.read_text()) for path in STATE.glob("kept/*/template.json")]
    assert len(sandboxes) + len(rows) == len(list(STATE.glob("kept/*")))
    ids = [record["sandbox"]["id"] for record in sandboxes]
    assert len(ids) == len(set(ids))
    assert (
        {each["id"] for each in alive if each["state"] == "paused"}
        <= set(ids)
        <= {each["id"] for each in alive}
    )
    assert sorted(row["name"] for row in rows) == sorted(
        each["name"] for each in templates if not each["declared"]
    )

    kept = sandboxes + [row["spec"] for row in rows]
    assert set(os.listdir(STATE / "saved")) == {each["saved"] for each in kept if each.get("saved")}
    running = [json.loads(path.read_text()) for path in WORKER_FILES.glob("*.lease")]
    roots = {each["image_id"] for each in kept + running}
    roots |= {each["image_id"][7:] for each in templates if each["declared"]}
    assert set(os.listdir(STATE / "images")) == {f"{root}.erofs" for root in roots}


def check_nothing_is_left_over():
    """Every worker, cgroup, socket, disk and promise of memory belongs to a ready member, a sandbox or a template."""
    pools = get("/v1/pools")
    assert all((each["hot"], each["parked"]) == (each["target_hot"], each["target_parked"]) for each in pools)
    host, alive = get("/v1/host"), get("/v1/sandboxes")
    sandboxes = [each for each in alive if each["state"] == "running"]
    members = [member for each in pools for member in each["members"]]
    templates = get("/v1/templates")
    heavy = {each["name"] for each in templates if any(map(each.get, ("saved", "startup", "rehearse")))}
    promised = sum((40 if each["template"] in heavy else 8) * len(each["members"]) for each in pools)
    promised += sum(each["memory_mib"] * 129 // 128 + each["vcpus"] + 24 for each in sandboxes)
    assert (host["capacity"]["sandboxes"], host["capacity"]["memory_promised_mib"]) == (
        len(sandboxes),
        promised,
    )
    owners = members + host["blank_workers"] + sandboxes
    ids = {owner["id"] for owner in owners}
    assert worker_pids() == {owner["worker_pid"] for owner in owners}
    assert {path.stem for path in CGROUPS.iterdir() if path.is_dir()} == ids | {"holder"}
    files = {f"{id}.{kind}" for id in ids for kind in ("sock", "end")}
    assert set(os.listdir(WORKER_FILES)) == files | {f"{each['id']}.lease" for each in sandboxes}

    assert {path.stem for path in (STATE / "pins").iterdir()} <= ids
    assert {path.name for path in STATE.glob("checkpoints/*")} <= {each["id"] for each in alive}

    sizes = [size for each in templates if not each["saved"] for size in [each, *each["sizes"]]]
    assert set(os.listdir(STATE / "snapshots")) == {each["id"] for each in sizes if each["snapshot"]}
    check_stored_files(alive, templates)
    assert set(os.listdir(STATE / "disks")) == {f"{each['disk_mib']}.ext4" for each in templates}
    assert os.listdir(STATE / "tmp") == []
    # A sandbox's disk has no name, so only an open descriptor could keep one.
    for unit in ("brood.service", "brood-zygote.service"):
        pids = (CGROUPS.parent / unit / "cgroup.procs").read_text().split()
        assert pids
        nameless = {target for pid in pids for target in descriptors(pid) if target.endswith("(deleted)")}
        assert nameless <= {"/memfd:initramfs (deleted)"}


def as_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def configure(tables="", **changes):
    """Writes a configuration that differs from the host's own by these keys and TOML tables."""
    if not ORIGINAL_CONFIG.exists():
        CONFIG.rename(ORIGINAL_CONFIG)
    kept = [line for line in ORIGINAL_CONFIG.read_text().splitlines() if line.split(" ")[0] not in changes]
    changed = [f"{key} = {as_toml(value)}" for key, value in changes.items()]
    CONFIG.write_text("\n".join([*changed, *kept, tables]))


@contextlib.contextmanager
def reloading():
    """Yields the daemon's pid to a block that makes it reload, and then waits until it has taken or refused the file."""
    # A request starts the daemon if none runs.
    get("/v1/host")
    daemon = main_pid("brood.service")
    assert daemon > 0

    def outcomes():
        pattern = "reloaded the configuration|keeping the old configuration"
        search = ["journalctl", "-q", "-b", "-o", "cat", "-g", pattern, f"_PID={daemon}"]
        return subprocess.run(search, capture_output=True).stdout.count(b"\n")

    before = outcomes()
    yield daemon
    until(lambda: outcomes() > before)


def reload(tables="", **changes):
    """Reloads the daemon with another configuration, as an operator does. Returns systemctl's exit status."""
    with reloading():
        configure(tables, **changes)
        return subprocess.run(["systemctl", "reload", "brood.service"], capture_output=True).returncode


@contextlib.contextmanager
def settings(tables="", **changes):
    """Reloads the daemon with another configuration, and afterwards with the host's own, whatever came between."""
    try:
        if tables or changes:
            with reloading() as daemon:
                configure(tables, **changes)
                os.kill(daemon, signal.SIGHUP)
        yield
    finally:
        with reloading() as daemon:
            if ORIGINAL_CONFIG.exists():
                ORIGINAL_CONFIG.rename(CONFIG)
            os.kill(daemon, signal.SIGHUP)


@contextlib.contextmanager
def restarted_with(tables="", **changes):
    """Like `settings`, but each change stops the daemon, and the next request starts another. That is slower."""
    try:
        configure(tables, **changes)
        systemctl("stop", "brood.service")
        yield
    finally:
        ORIGINAL_CONFIG.rename(CONFIG)
        systemctl("stop", "brood.service")


@contextlib.contextmanager
def units(files):
    """Adds unit files and drop-ins for a while, by their paths within a unit folder."""
    paths = {Path("/run/systemd/system", name): text for name, text in files.items()}
    try:
        for path, text in paths.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        systemctl("daemon-reload")
        yield
    finally:
        for path in paths:
            if path.suffix == ".socket":
                systemctl("stop", path.name)
            path.unlink()
        systemctl("daemon-reload")


@contextlib.contextmanager
def free_disk(mib=0):
    """Leaves the state folder's disk about so much room for a while."""
    filler = STATE / "filler"
    try:
        with open(filler, "wb") as file:
            for size in (1 << 30, 1 << 24, 1 << 18, 1 << 12):
                with contextlib.suppress(OSError):
                    while shutil.disk_usage(STATE).free - size >= mib << 20:
                        os.posix_fallocate(file.fileno(), filler.stat().st_size, size)
        yield
    finally:
        filler.unlink()


def remote(key, host=f"http://{TCP[0]}:{TCP[1]}", **variables):
    """The options with which a command reaches the daemon over TCP, with that key."""
    return {"env": {**os.environ, "BROOD_HOST": host, "BROOD_API_KEY": key, **variables}}


@contextlib.contextmanager
def repeatedly(*actions):
    """Runs each action over and over in a thread of its own. Any failure fails the block."""
    done, results = threading.Event(), []

    def repeat(action):
        while not done.is_set():
            results.append(action())
            time.sleep(0.1)

    with ThreadPoolExecutor(len(actions)) as threads:
        running = [threads.submit(repeat, action) for action in actions]
        try:
            yield Progress(results, running)
        finally:
            done.set()
    for thread in running:
        thread.result()


class Progress:
    def __init__(self, results, threads):
        self.results, self.threads = results, threads

    def advance(self, count):
        """Waits for this many more results, or for an action to fail."""
        goal = len(self.results) + count
        until(lambda: len(self.results) >= goal or any(thread.done() for thread in self.threads))
