"""A host that runs short of disk or memory loses no write, hangs no sandbox, and makes the right party pay."""

import subprocess

from host import (
    CGROUPS,
    STATE,
    attempt,
    background,
    brood,
    cgroup_of,
    failure,
    free_disk,
    get,
    inspect,
    remote,
    settings,
    sh,
    spawn,
    systemctl,
    until,
)

WRITE = "dd if=/dev/urandom of=/dev/shm/source bs=1M count=2 2>/dev/null; cp /dev/shm/source {0} && sync"
READ_BACK = "echo 3 >/proc/sys/vm/drop_caches; cmp /dev/shm/source {0} && echo whole"


def await_waiting(sandbox, why):
    until(lambda: why in (inspect(sandbox)["warning"] or ""))


def disk_bytes(sandbox):
    return next(each["bytes"] for each in get("/v1/disk") if each["name"] == sandbox)


def test_on_a_full_disk_writes_wait_and_none_is_lost(tiny):
    brood("volume", "create", "data", "--size", 16)
    sandbox = brood("create", "-v", "data:/data", "tiny")
    with free_disk():
        writer = background("exec", sandbox, "sh", "-c", WRITE.format("/file") + " && cp /file /data && sync")
        await_waiting(sandbox, "its writes wait")
        assert writer.poll() is None
    assert writer.communicate() == (b"", b"") and writer.returncode == 0
    assert [sh(sandbox, READ_BACK.format(path)) for path in ("/file", "/data/file")] == ["whole"] * 2
    until(lambda: inspect(sandbox)["warning"] is None)


def test_a_key_that_writes_without_end_stops_while_its_neighbours_work(tiny):
    hog = remote(brood("key", "create", "hog"))
    neighbour = brood("create", "tiny")
    filler = brood("create", "tiny", **hog)
    with free_disk(300):
        spawn(filler, "dd if=/dev/zero of=/log bs=1M count=900 conv=fsync")
        await_waiting(filler, "it has had its share")
        sh(neighbour, WRITE.format("/file"))
        assert sh(neighbour, READ_BACK.format("/file")) == "whole"
        assert get("/v1/host")["capacity"]["disk_free_mib"] > 200
        brood("rm", filler)


def test_running_disks_count_in_the_quota(tiny):
    small = remote(brood("key", "create", "small", "--max-storage", 20))
    brood("volume", "create", "spare", "--size", 16, **small)
    sandbox = brood("create", "tiny", **small)
    sh(sandbox, "dd if=/dev/zero of=/first bs=1M count=40 conv=fsync 2>/dev/null")
    await_waiting(sandbox, "over its quota")
    with background("exec", sandbox, "sh", "-c", WRITE.format("/second")) as writer:
        until(lambda: attempt("file", "stat", sandbox, "/dev/shm/source").returncode == 0)
        assert disk_bytes(sandbox) < 42 << 20 and writer.poll() is None
        brood("volume", "rm", "spare", **small)
    assert (writer.returncode, sh(sandbox, READ_BACK.format("/second"))) == (0, "whole")


def test_a_step_that_meets_a_full_disk_fails_and_is_not_cached(tiny, tmp_path):
    source = brood("create", "tiny")
    brood("cp", f"{source}:/bin/busybox", tmp_path)
    (tmp_path / "Dockerfile").write_text(
        "FROM scratch\nCOPY busybox /busybox\n"
        'RUN ["/busybox", "sh", "-c", "echo READY; while :; do echo more >>/model; /busybox sync; done"]\n'
    )
    with background("template", "build", "poisoned", tmp_path, "--build-disk", "64M") as client:
        while (line := client.stderr.readline())[-6:] != b"READY\n":
            assert line
        with free_disk():
            assert b"disk is full" in client.stderr.read()
    assert client.returncode == 125
    assert len(list((STATE / "steps").iterdir())) == 1


def test_a_run_ends_only_once_its_volume_has_all_that_it_wrote(tiny):
    brood("volume", "create", "data", "--size", 64)
    script = "dd if=/dev/zero of=/v/result bs=1M count=30 2>/dev/null; echo ok >/v/done"
    brood("run", "--disk-rate", "1M", "-v", "data:/v", "tiny", "sh", "-c", script)
    # At once, and past the daemon, which would wait for the last writer.
    listing = ["debugfs", "-R", "ls -p /", STATE / "volumes/data.ext4"]
    files = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    assert f"/result/{30 << 20}/" in files and "/done/3/" in files


def test_writes_that_a_removal_loses_are_reported(tiny):
    brood("volume", "create", "data", "--size", 16)
    sandbox = brood("create", "-v", "data:/data", "tiny")
    with settings(ready_timeout="5s"), free_disk():
        sh(sandbox, "dd if=/dev/urandom of=/data/file bs=1M count=8 2>/dev/null")
        assert "its last writes to its volumes are lost" in failure("rm", sandbox)
    assert brood("ls", "-q") == ""


def test_buffered_output_does_not_slow_a_sandbox_down(tiny):
    sandbox = brood("create", "tiny")
    cgroup = cgroup_of(sandbox)
    # Only memory.high would make the kernel throttle it.
    assert (cgroup / "memory.high").read_text() == "max\n"
    commands = [spawn(sandbox, "head -c 1400000 /dev/zero") for _ in range(24)]
    until(lambda: all(each["exit"] for each in get(f"/v1/sandboxes/{sandbox}/commands")))
    brood("pause", sandbox)
    brood("resume", sandbox)
    assert len(attempt("logs", sandbox, commands[0]).stdout) > 500_000


def test_at_the_workers_ceiling_the_largest_sandbox_ends_with_a_reason(tiny):
    small, large = brood("create", "tiny"), brood("create", "tiny")
    stat = dict(line.split() for line in (CGROUPS / "memory.stat").read_text().splitlines())
    used = int((CGROUPS / "memory.current").read_text()) - int(stat["file"])
    usual = systemctl("show", "--value", "-p", "MemoryMax", "brood-workers.service")
    systemctl("set-property", "--runtime", "brood-workers.service", f"MemoryMax={used + (100 << 20)}")
    try:
        spawn(large, "mount -o remount,size=200M /dev/shm; dd if=/dev/zero of=/dev/shm/file bs=1M count=190")
        ended = until(lambda: (now := inspect(large))["ended_at"] and now)
    finally:
        systemctl("set-property", "--runtime", "brood-workers.service", f"MemoryMax={usual}")
    assert ended["end_cause"] in ("out_of_memory", "killed")
    assert sh(small, "echo runs") == "runs"
