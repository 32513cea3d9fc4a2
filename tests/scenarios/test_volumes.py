"""Named volumes."""

import json
import os
import signal

from host import api, brood, inspect, sh, until


def test_what_is_written_outlives_its_sandbox_however_that_ends(hot_pool):
    brood(
        "run",
        "-v",
        "cache:/var/cache/mine",
        "-u",
        "user",
        "base",
        "sh",
        "-c",
        "echo run >/var/cache/mine/file",
    )
    removed = brood("create", "-v", "cache:/a", "base")
    assert inspect(removed)["source"] == "hot"
    sh(removed, "echo removed >>/a/file")
    brood("rm", removed)
    expired = brood("create", "-v", "cache:/a", "base")
    sh(expired, "echo expired >>/a/file")
    brood("extend", expired, "1ms")
    until(lambda: inspect(expired)["end_cause"] == "timed_out")
    killed = brood("create", "-v", "cache:/a", "base")
    sh(killed, "echo synced >>/a/file; sync /a/file")
    os.kill(inspect(killed)["worker_pid"], signal.SIGKILL)
    until(lambda: inspect(killed)["end_cause"] == "killed")
    lines = ["run", "removed", "expired", "synced"]
    assert brood("run", "-v", "cache:/b:ro", "base", "cat", "/b/file").split() == lines
    assert brood("run", "-v", "cache:/b", "base", "cat", "/b/file").split() == lines


def test_a_reader_and_its_fork_read_a_volume_and_cannot_write_to_it(tiny):
    brood("volume", "create", "data", "--size", 64)
    brood("run", "-v", "data:/data", "tiny", "sh", "-c", "echo one >/data/file")
    reader = brood("create", "-v", "data:/data:ro", "tiny")
    readers = [reader, brood("fork", reader)]
    assert [sh(each, "cat /data/file") for each in readers] == ["one"] * 2
    write = "{ mount -o remount,rw /data; echo >/data/file || echo >/dev/vdc; } 2>/dev/null || echo refused"
    assert sh(reader, write) == "refused"
    (volume,) = json.loads(brood("volume", "ls", "--json"))
    assert (volume["size_mib"], sorted(volume["sandboxes"])) == (64, sorted(readers))


def test_every_slot_works_and_a_bad_mount_is_refused_with_its_cause(tiny):
    names = [f"v{index}" for index in range(9)]
    for name in names:
        assert api("POST", "/v1/volumes", {"name": name, "size_mib": 16})[0] == 201
    # The inner one comes first.
    paths = ["/m/inner", "/m", *(f"/{name}" for name in names[2:])]
    mounts = [{"volume": name, "path": path} for name, path in zip(names, paths, strict=True)]
    _, sandbox = api("POST", "/v1/sandboxes", {"template": "tiny", "volumes": mounts[:8]})
    assert sh(sandbox["id"], f"stat -c %d {' '.join(paths[:8])} / | sort -u | wc -l") == "9"
    brood("rm", sandbox["id"])
    for volumes, status, cause in [
        (mounts, 400, "at most 8"),
        ([{"volume": "v0", "path": "/bin/busybox"}], 400, "cannot mount a volume on /bin/busybox"),
        ([{"volume": "v0", "path": "/"}], 400, "below /"),
        ([mounts[0], mounts[0]], 400, "twice"),
        ([{"volume": "../state", "path": "/a"}], 404, "no volume"),
    ]:
        found, error = api("POST", "/v1/sandboxes", {"template": "tiny", "volumes": volumes})
        assert found == status and cause in error["message"], error
    assert api("POST", "/v1/volumes", {"name": "v0"})[0] == 409


def test_only_a_new_volume_gets_the_files_that_it_covers():
    with_volume = ("run", "-v", "home:/home/user", "-u", "user", "base", "sh", "-c")
    look = "cd; stat -c '%n %U %a %s' .bashrc .profile"
    original = brood("run", "-u", "user", "base", "sh", "-c", look)
    assert brood(*with_volume, f"{look}; rm .bashrc; mkdir lost+found") == original
    assert brood(*with_volume, "ls -A ~").split() == [".bash_logout", ".profile", "lost+found"]
