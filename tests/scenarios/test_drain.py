"""Draining a host, and exports and imports. tests/fleet has them behind a gateway."""

import os

from host import (
    STATE,
    TCP,
    api,
    attempt,
    background,
    brood,
    failure,
    get,
    inspect,
    sh,
    systemctl,
    until,
)


def test_a_drain_waits_then_pauses_what_it_can_and_outlasts_the_daemon(hot_pool):
    key = brood("key", "create", "small", "--max-storage", "1")
    kept = api("POST", "/v1/sandboxes", {"template": "base"}, {"X-API-Key": key}, address=TCP)[1]["id"]
    sh(kept, "echo before >/dev/shm/file")
    with background("run", "base", "sh", "-c", "hostname; until [ -e /go ]; do sleep 0.5; done") as run:
        running = run.stdout.readline().decode().strip()
        with background("drain", "--timeout", "1h") as patient:
            until(lambda: get("/v1/host")["state"] == "draining")
            for refused in (["create", "base"], ["fork", kept], ["template", "build", "a", "--image", "b"]):
                assert "is draining" in failure(*refused)
            assert sh(kept, "echo served") == "served"
            assert brood("drain", "--cancel") == ""
            assert b"was cancelled" in patient.stderr.read()

        result = attempt("drain", "--timeout", "0")
        assert (result.returncode, result.stdout.decode()) == (1, f"{kept}\n")
        assert f"{running} runs on: it ends with its command" in result.stderr.decode()
        with background("drain", "--timeout", "1h") as patient:
            attempt("exec", running, "touch", "/go")
            assert (patient.stdout.read().decode(), patient.wait()) == (f"{kept}\n", 0)
    assert run.returncode == 0

    systemctl("stop", "brood.service")
    assert (get("/v1/host")["state"], inspect(kept)["drained"]) == ("draining", True)
    assert "is draining" in failure("resume", kept)
    assert brood("drain", "--cancel") == kept
    assert (sh(kept, "cat /dev/shm/file"), get("/v1/host")["state"]) == ("before", "ready")


def test_an_export_is_whole_without_its_template_and_a_damaged_one_leaves_nothing(tiny, tmp_path):
    sandbox, file = brood("create", "tiny", "-e", "OWN=value", "-m", "job=1"), tmp_path / "export"
    sh(sandbox, "echo disk >/file; echo memory >/dev/shm/file")
    assert "`brood pause" in failure("export", sandbox, file) and os.listdir(tmp_path) == []
    brood("pause", sandbox)
    brood("export", sandbox, file)
    assert file.stat().st_mode & 0o777 == 0o600 and file.stat().st_size < 128 << 20
    brood("rm", sandbox)
    brood("template", "rm", "tiny")
    until(lambda: len(os.listdir(STATE / "images")) == 1)

    with open(file, "rb") as export:
        version, manifest, start = export.readline(), export.readline(), export.read(2 << 20)
    for damaged, complaint in [
        (b"", "not a file from `brood export`"),
        (b"brood-export 2\n", "a later release"),
        (version + manifest + start, "cut short"),
        (version + manifest.replace(b"value", b"other") + start, "a checksum is wrong"),
        (version + manifest.replace(b'"vcpus":1', b'"vcpus":99') + start, "vcpus is 99"),
    ]:
        assert complaint in failure("import", "-", input=damaged)
    assert get("/v1/sandboxes") == []

    moved = brood("import", file)
    systemctl("stop", "brood.service")
    brood("resume", moved)
    assert sh(moved, "cat /file /dev/shm/file; echo $OWN; hostname").split() == [
        "disk",
        "memory",
        "value",
        moved,
    ]
    assert inspect(moved)["metadata"] == {"job": "1"}
