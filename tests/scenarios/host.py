"""The host under test, as its operator sees it: the CLI, the API, systemctl and /proc."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time
from pathlib import Path

IMAGES = Path(os.environ.get("BROOD_TEST_IMAGES", "/images/test"))
CONFIG = Path("/etc/brood/config.toml")
STATE = Path("/var/lib/brood")
WORKER_FILES = Path("/run/brood/workers")
CGROUPS = Path("/sys/fs/cgroup/system.slice/brood-workers.service")
# It only ends a test that would otherwise hang.
PATIENCE = 300


def attempt(*arguments, input=b"", **options):
    return subprocess.run(
        ["brood", *map(str, arguments)], input=input, capture_output=True, timeout=PATIENCE, **options
    )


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


def inspect(sandbox):
    return json.loads(brood("inspect", sandbox, "--json"))


def build(name, image, *options):
    return json.loads(brood("template", "build", name, "--image", image, *options, "--json"))


def systemctl(*arguments):
    return subprocess.run(
        ["systemctl", *arguments], check=True, capture_output=True, text=True
    ).stdout.strip()


def main_pid(unit):
    return int(systemctl("show", "--value", "-p", "MainPID", unit))


def api(method, path, body=None):
    """The status and the JSON answer."""
    connection = http.client.HTTPConnection("brood")
    connection.sock = socket.socket(socket.AF_UNIX)
    with contextlib.closing(connection):
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect("/run/brood/api.sock")
        # The daemon may refuse a request before it has read all of it.
        with contextlib.suppress(BrokenPipeError):
            connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")


def get(path):
    status, answer = api("GET", path)
    assert status == 200, answer
    return answer


def eventually(check, patience=PATIENCE):
    """Waits for something that happens in the background: until `check` stops failing its assertions."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return check()
        except (AssertionError, FileNotFoundError, ProcessLookupError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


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


def status_of(pid, task=None):
    text = Path(f"/proc/{pid}/task/{task or pid}/status").read_text()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}


def descriptors(pid):
    return [os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]


def worker_pids():
    names = subprocess.run(["pgrep", "-x", "brood-worker"], capture_output=True, text=True)
    return set(map(int, names.stdout.split()))


def check_nothing_is_left_over():
    """Every worker, cgroup, socket and disk belongs to a ready member, a sandbox or a template."""
    pools = get("/v1/pools")
    assert all((each["hot"], each["parked"]) == (each["target_hot"], each["target_parked"]) for each in pools)
    owners = [member for each in pools for member in each["members"]] + get("/v1/host")["blank_workers"]
    owners += [sandbox for sandbox in get("/v1/sandboxes") if sandbox["state"] == "running"]
    ids = {owner["id"] for owner in owners}
    assert worker_pids() == {owner["worker_pid"] for owner in owners}
    assert {path.stem for path in CGROUPS.iterdir() if path.is_dir()} == ids | {"holder"}
    assert set(os.listdir(WORKER_FILES)) == {f"{id}.{kind}" for id in ids for kind in ("sock", "end")}

    templates = get("/v1/templates")
    assert set(os.listdir(STATE / "snapshots")) == {each["id"] for each in templates if each["snapshot"]}
    assert set(os.listdir(STATE / "images")) == {each["image_id"][7:] + ".erofs" for each in templates}
    assert set(os.listdir(STATE / "disks")) == {f"{each['disk_mib']}.ext4" for each in templates}
    assert os.listdir(STATE / "tmp") == ["initramfs"]
    # A sandbox's disk has no name, so only an open descriptor could keep one.
    for unit in ("brood.service", "brood-zygote.service"):
        assert [target for target in descriptors(main_pid(unit)) if target.endswith("(deleted)")] == []


@contextlib.contextmanager
def settings(**changes):
    """Runs the daemon with other settings for a while."""
    kept = [line for line in CONFIG.read_text().splitlines() if line.split(" ")[0] not in changes]
    original = CONFIG.rename(CONFIG.with_suffix(".original"))
    try:
        CONFIG.write_text(
            "\n".join(kept + [f"{key} = {json.dumps(value)}" for key, value in changes.items()])
        )
        systemctl("stop", "brood.service")
        yield
    finally:
        original.rename(CONFIG)
        systemctl("stop", "brood.service")
