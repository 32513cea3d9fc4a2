"""Backups, and a database that is lost."""

import contextlib
import json
import shutil

from host import (
    IMAGES,
    STATE,
    brood,
    failure,
    get,
    remote,
    restarted_with,
    sh,
    systemctl,
)


@contextlib.contextmanager
def empty_host(tables=""):
    """Yields the state folder with which the daemon runs for a while."""
    folder = STATE / "empty"
    folder.mkdir()
    shutil.chown(folder, "brood", "brood")
    try:
        with restarted_with(tables, state_dir=folder):
            try:
                yield folder
            finally:
                brood("rm", "-f", "none", *brood("ls", "-q").split())
    finally:
        shutil.rmtree(folder)


def build_tiny():
    brood("template", "build", "tiny", "--image", f"oci:{IMAGES}/tiny", "--memory", 64)


def move_database(source, target):
    systemctl("stop", "brood.service")
    for path in target.glob("state.db*"):
        path.unlink()
    for path in source.glob("state.db*"):
        shutil.move(path, target)
        shutil.chown(target / path.name, "brood", "brood")


def test_a_backup_of_a_serving_host_restores_onto_an_empty_one(tmp_path):
    backup = tmp_path / "backup"
    # This host lacks `base`, whose large disk would take a minute to back up and restore.
    with empty_host():
        build_tiny()
        ann = remote(brood("key", "create", "ann", "--max-sandboxes", 7))
        for volume in ("held", "busy"):
            brood("volume", "create", volume, "--size", 16, **ann)
        paused, busy = (brood("create", "-v", f"{volume}:/v", "tiny", **ann) for volume in ("held", "busy"))
        sh(paused, "echo paused | tee /file /v/file >/dev/shm/file")
        brood("pause", paused)
        sh(busy, "echo synced >/v/file; sync")
        source = brood("create", "tiny", **ann)
        sh(source, "echo saved >/dev/shm/file")
        brood("save", source, "golden", **ann)

        assert brood("backup", backup) == ""
        assert sh(busy, "echo later >/v/file; sync; echo served") == "served"
        assert "has another volume busy@ann" in failure("restore", backup)

    with empty_host():
        with open(backup, "rb") as file:
            assert "cut short" in failure("restore", "-", input=file.read(3 << 20))
        assert [get(f"/v1/{kind}") for kind in ("keys", "volumes", "templates", "sandboxes")] == [[]] * 4
        restored = json.loads(brood("restore", backup, "--json"))
        assert restored == {
            "keys": ["ann"],
            "volumes": ["busy@ann", "held@ann"],
            "templates": ["golden@ann", "tiny"],
            "sandboxes": [paused],
        }
        assert json.loads(brood("restore", backup, "--json")) == restored
        assert get("/v1/keys")[0]["quotas"]["sandboxes"] == 7
        brood("resume", paused, **ann)
        assert sh(paused, "cat /file /v/file /dev/shm/file").split() == ["paused"] * 3
        both = ("cat", "/dev/shm/file", "/v/file")
        assert brood("run", "-v", "busy:/v", "golden", *both, **ann).split() == ["saved", "synced"]


def test_the_cli_recovers_or_removes_what_a_lost_database_knew(tmp_path):
    with empty_host() as folder:
        build_tiny()
        sandbox = brood("create", "tiny")
        sh(sandbox, "echo precious >/dev/shm/file")
        brood("pause", sandbox)

        move_database(folder, tmp_path)
        assert "unclaimed" in brood("df")
        names = {each["subject"]: each["name"] for each in get("/v1/unclaimed")}
        brood("unclaimed", "rm", names["template tiny"])
        brood("unclaimed", "recover", names[f"sandbox {sandbox}"])
        assert brood("unclaimed", "ls", "-q") == ""
        brood("resume", sandbox)
        assert sh(sandbox, "cat /dev/shm/file") == "precious"
