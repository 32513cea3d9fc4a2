"""An update from the released commit to today's build, and a rollback to it."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from host import (
    IMAGES,
    TCP,
    api,
    background,
    brood,
    build,
    check_nothing_is_left_over,
    eventually,
    failure,
    get,
    inspect,
    sh,
    spawn,
    until,
)
from release import RELEASE, released_cli, released_host, runs

pytestmark = pytest.mark.needs_release

SMALL = ("--memory", "64M", "--disk", "32M")


def as_key(secret):
    return {"env": {**os.environ, "BROOD_HOST": f"http://{TCP[0]}:{TCP[1]}", "BROOD_API_KEY": secret}}


def mark(sandbox, word):
    sh(sandbox, f"echo {word} >/file; echo {word} >/dev/shm/file")


def marked(word, *options):
    sandbox = brood("create", "small", *options)
    mark(sandbox, word)
    return sandbox


def check_mark(sandbox, word):
    """Reads its memory, and its disk past the guest's page cache."""
    script = "cat /dev/shm/file; dd if=/file iflag=direct bs=4k status=none"
    assert sh(sandbox, script).split() == [word, word]


def check_template(name, word, **options):
    assert brood("run", name, "cat", "/file", "/dev/shm/file", **options).split() == [word, word]


def read_volume(name, **options):
    return brood("run", "-v", f"{name}:/data:ro", "small", "cat", "/data/file", **options).split()


def fill_volume(name, word, *flags, **options):
    brood("volume", "create", name, "--size", 16, **options)
    writer = brood("create", "small", "-v", f"{name}:/data", *flags, **options)
    sh(writer, f"echo {word} >/data/file")
    return writer


def store_one_of_each(export):
    """Uses whichever build the host runs."""
    build("small", f"oci:{IMAGES}/tiny", *SMALL)
    running = marked("saved")
    brood("save", running, "saved")
    mark(running, "running")

    paused = marked("paused", "-e", "OWN=value", "-m", "job=1")
    brood("pause", paused)
    brood("export", paused, export)

    woken = marked("asleep", "--wake")
    brood("pause", woken)
    mark(woken, "woken")

    # The first pause of a guest that booted is whole, so either build can resume it.
    writer = fill_volume("held", "held", "--source", "cold")
    mark(writer, "writer")
    brood("pause", writer)

    key = brood("key", "create", "ann", "--max-sandboxes", 2, "--max-templates", 1, "--max-storage", "1G")
    brood("rm", fill_volume("own", "own", **as_key(key)))
    owned = brood("create", "small", **as_key(key))
    mark(owned, "owned")
    brood("save", owned, "own", **as_key(key))
    brood("pause", owned)
    return SimpleNamespace(running=running, paused=paused, woken=woken, writer=writer, owned=owned, key=key)


def inventory():
    """What both builds must say alike. Either may have further fields."""

    def listed(kind, *fields):
        return {each[fields[0]]: [each.get(field) for field in fields] for each in get(f"/v1/{kind}")}

    quotas = ("sandboxes", "vcpus", "memory_mib", "storage_mib", "templates")
    return {
        "sandboxes": listed("sandboxes", "id", "state", "owner", "worker_pid", "metadata", "paused_at"),
        "templates": listed("templates", "name", "saved", "image_id", "memory_mib", "disk_mib"),
        "volumes": listed("volumes", "name", "size_mib", "sandboxes", "created_at"),
        "keys": listed("keys", "name", "admin", "created_at"),
        "quotas": {key["name"]: [key["quotas"][name] for name in quotas] for key in get("/v1/keys")},
    }


def check_the_key(stored):
    """It has its own things and no others, and its quota holds."""
    status, visible = api("GET", "/v1/sandboxes", headers={"X-API-Key": stored.key}, address=TCP)
    assert (status, [each["id"] for each in visible]) == (200, [stored.owned])
    check_template("own", "owned", **as_key(stored.key))
    assert read_volume("own", **as_key(stored.key)) == ["own"]
    assert "quota" in failure("save", stored.owned, "second", **as_key(stored.key))


def check_the_export(export):
    imported = brood("import", export)
    brood("resume", imported)
    check_mark(imported, "paused")
    assert sh(imported, "echo $OWN") == "value"
    brood("rm", imported)


def check_diffs_are_refused(paused, folder):
    for verb, *more in (["resume"], ["fork"], ["save", "refused"], ["export", folder / "refused"]):
        assert "its memory file" in failure(verb, paused, *more), verb


def check_the_writer(writer, lines):
    """Resumes it, and reads what it wrote before and after from another sandbox."""
    brood("resume", writer)
    check_mark(writer, "writer")
    sh(writer, "echo last >>/data/file")
    brood("rm", writer)
    assert read_volume("held") == [*lines, "last"]


def check_the_released_agent(sandbox, key):
    """It serves E2B's file calls, and lives on after one that it does not know."""
    connect = f"/sandboxes/{sandbox}/connect"
    token = api("POST", connect, {"timeout": 3600}, {"X-API-Key": key}, address=TCP)[1]["envdAccessToken"]

    def envd(path, body, headers):
        return api("POST", path, body, {"E2b-Sandbox-Id": sandbox, "X-Access-Token": token, **headers}, TCP)

    assert envd("/files?path=upload", b"plain", {})[0] == 200
    status, refusal = envd("/files?path=upload", b"with metadata", {"X-Metadata-K": "v"})
    assert status == 501 and "earlier release" in refusal["message"]
    stat = envd("/filesystem.Filesystem/Stat", {"path": "upload"}, {"Content-Type": "application/json"})
    assert stat[1]["entry"]["size"] == "5"


def check_all_is_accounted_for():
    eventually(check_nothing_is_left_over)
    assert get("/v1/unclaimed") == []


def check_the_released_cli(stored):
    sandbox = brood("create", "small", "-v", "held:/data:ro")
    brood("pause", sandbox)
    assert inspect(sandbox)["state"] == "paused"
    brood("resume", sandbox)
    assert brood("run", "small", "echo", "served") == "served"
    for command, word in [
        (("ls",), stored.woken),
        (("inspect", stored.woken), "running"),
        (("key", "ls"), "ann"),
        (("volume", "ls"), "own@ann"),
        (("template", "ls"), "own@ann"),
        (("df",), "held"),
    ]:
        assert word in brood(*command), command
    assert json.loads(brood("host", "--json"))["id"] == get("/v1/host")["id"]


def converse(client, line):
    client.stdin.write(line)
    client.stdin.flush()
    assert client.stdout.readline() == line


def test_all_that_the_release_made_works_after_an_update(tmp_path):
    with released_host():
        stored = store_one_of_each(tmp_path / "export")
        waiting = spawn(stored.running, "echo early; read word; echo $word; exec sleep 1d", "-i")
        client = background("exec", "-i", stored.running, "cat", stdin=subprocess.PIPE)
        converse(client, b"before\n")
        before = inventory()
    with client:
        converse(client, b"after\n")
    assert client.returncode == 0
    assert inventory() == before

    # The released worker does not know how to save a disk alone.
    brood("save", "--disk-only", stored.running, "disk-only")
    assert brood("run", "disk-only", "sh", "-c", "cat /file; ls /dev/shm") == "running"

    admin = brood("key", "create", "operator", "--admin")
    for sandbox, word in ((stored.running, "running"), (stored.woken, "woken")):
        assert runs(inspect(sandbox)["worker_pid"], RELEASE / "bin/brood-zygote")
        check_mark(sandbox, word)
        check_the_released_agent(sandbox, admin)
        brood("pause", sandbox)
        brood("resume", sandbox)
        check_the_released_agent(sandbox, admin)
        check_mark(sandbox, word)
    assert api("POST", f"/v1/sandboxes/{stored.running}/commands/{waiting}/stdin", b"late\n")[0] == 204
    until(lambda: brood("logs", stored.running, waiting).split() == ["early", "late"])

    check_the_key(stored)
    for sandbox, word in ((stored.paused, "paused"), (stored.owned, "owned")):
        brood("resume", sandbox)
        check_mark(sandbox, word)
    check_template("saved", "saved")
    check_the_export(tmp_path / "export")
    check_the_writer(stored.writer, ["held"])
    with released_cli():
        check_the_released_cli(stored)
    check_all_is_accounted_for()


def test_the_release_serves_after_a_rollback_and_nothing_is_gone_after_the_next_update(tmp_path):
    with released_host():
        build("small", f"oci:{IMAGES}/tiny", *SMALL)
        old = marked("old")
    stored = store_one_of_each(tmp_path / "export")
    brood("save", stored.paused, "doomed")
    doomed = marked("doomed")
    brood("pause", doomed)
    disk_only = marked("unsynced")
    brood("pause", "--disk-only", disk_only)
    before = inventory()

    with released_host():
        assert inventory() == before
        for sandbox, word in ((old, "old"), (stored.running, "running"), (stored.woken, "woken")):
            check_mark(sandbox, word)
        check_diffs_are_refused(stored.paused, tmp_path)
        check_the_export(tmp_path / "export")
        assert "--boot" in failure("resume", disk_only)
        brood("save", disk_only, "disk-only")
        brood("resume", "--boot", disk_only)
        assert sh(disk_only, "cat /file") == "unsynced"
        # The next daemon must neither undo these changes, nor take what they remove for lost.
        brood("rm", doomed)
        brood("template", "rm", "doomed")
        mark(stored.woken, "changed")
        brood("save", stored.woken, "changed")
        brood("pause", stored.woken)
        brood("resume", stored.writer)
        sh(stored.writer, "echo changed >>/data/file")
        brood("pause", stored.writer)
        brood("key", "create", "bob")
        before = inventory()

    assert inventory() == before
    check_all_is_accounted_for()
    check_the_key(stored)
    check_mark(old, "old")
    check_mark(stored.running, "running")
    for sandbox, word in ((stored.paused, "paused"), (stored.owned, "owned"), (stored.woken, "changed")):
        brood("resume", sandbox)
        check_mark(sandbox, word)
    check_template("saved", "saved")
    check_template("changed", "changed")
    assert brood("run", "disk-only", "sh", "-c", "cat /file; ls /dev/shm") == "unsynced"
    check_the_export(tmp_path / "export")
    check_the_writer(stored.writer, ["held", "changed"])


def test_the_release_resumes_what_a_drain_paused_and_leaves_checkpoints_alone():
    build("small", f"oci:{IMAGES}/tiny", *SMALL)
    parent = marked("checkpointed")
    brood("checkpoint", parent)
    mark(parent, "forked")
    child = brood("fork", parent)
    brood("drain", "--timeout", "0s")
    with released_host():
        brood("drain", "--cancel")
        for sandbox in (parent, child):
            until(lambda sandbox=sandbox: inspect(sandbox)["state"] == "running")
            check_mark(sandbox, "forked")

    brood("rollback", parent)
    check_mark(parent, "checkpointed")
