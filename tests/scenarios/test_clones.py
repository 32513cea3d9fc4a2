"""What sets sandboxes of one template apart, and what a restore must keep working."""

import time
from pathlib import Path

import pytest
from host import IMAGES, STATE, attempt, brood, build, full_pool, get, inspect, settings, sh, until

RUNGS = ("hot", "parked", "restore", "cold")
RANDOMNESS = "od -An -N16 -tx8 /dev/urandom; od -An -N16 -tx8 /dev/hwrng; cat /proc/sys/kernel/random/boot_id"


def assert_knows_the_time(sandbox):
    before = time.time()
    guest = float(brood("exec", sandbox, "date", "+%s.%N"))
    # The guest's clock lags by as long as the message that set it took to arrive.
    assert before - 0.5 - inspect(sandbox)["timings"]["total_ms"] / 1000 < guest < time.time()


@pytest.mark.parametrize("rung", RUNGS)
def test_two_sandboxes_share_no_file_hostname_or_random_bytes(rung):
    if rung in ("hot", "parked"):
        brood("pool", "set", "base", f"--{rung}", 2)
        full_pool()
    first, second = (brood("create", "base", "--source", rung) for _ in range(2))
    for sandbox in (first, second):
        assert_knows_the_time(sandbox)
        assert (
            sh(sandbox, "hostname; cat /etc/hostname; getent hosts $HOSTNAME").split()[::3] == [sandbox] * 2
        )
    assert not set(sh(first, RANDOMNESS).split()) & set(sh(second, RANDOMNESS).split())

    # Dropping the caches makes each read its own disk.
    reread = (
        "sync; echo 3 >/proc/sys/vm/drop_caches; ls /mine /tmp/mine /etc/debian_version 2>/dev/null; true"
    )
    changed = sh(first, f"echo 1 >/mine; echo 1 >/tmp/mine; rm /etc/debian_version; {reread}")
    assert changed.split() == ["/mine", "/tmp/mine"]
    assert sh(second, reread) == "/etc/debian_version"


def test_the_very_first_random_bytes_differ():
    for device in ("/dev/hwrng", "/dev/urandom"):
        read = ("run", "--source", "restore", "base", "od", "-An", "-N8", "-tx8", device)
        assert len({brood(*read) for _ in range(3)}) == 3


def test_an_old_snapshot_does_not_bring_its_time_along():
    (snapshot,) = (STATE / "snapshots").iterdir()
    time.sleep(max(0, (snapshot / "state").stat().st_mtime + 10 - time.time()))
    assert_knows_the_time(brood("create", "base", "--source", "restore"))


def test_a_member_learns_of_a_clock_change_while_it_waited():
    brood("pool", "set", "base", "--hot", 1, "--parked", 1)
    full_pool()
    time.clock_settime(time.CLOCK_REALTIME, time.time() + 3600)
    try:
        for rung in ("hot", "parked"):
            assert_knows_the_time(brood("create", "base", "--source", rung))
    finally:
        time.clock_settime(time.CLOCK_REALTIME, time.time() - 3600)


@pytest.mark.parametrize("vcpus", [1, 2])
def test_a_restored_sleep_wakes_on_every_vcpu(vcpus):
    build("sleepy", f"oci:{IMAGES}/tiny", "--vcpus", vcpus)
    brood("pool", "set", "sleepy", "--hot", 1, "--parked", 1)
    full_pool("sleepy")
    for rung in RUNGS[:3]:
        sandbox = brood("create", "sleepy", "--source", rung)
        for cpu in range(vcpus):
            script = f'taskset {1 << cpu} sh -c \'cut -d" " -f1 /proc/uptime; sleep 1; cut -d" " -f1 /proc/uptime\''
            began = time.monotonic()
            before, after = map(float, sh(sandbox, script).split())
            # A lost timer fires at the next unrelated interrupt, such as a minute later.
            assert 0.99 <= after - before <= min(time.monotonic() - began + 0.01, 10)
        assert (sh(sandbox, "nproc"), brood("logs", sandbox)) == (str(vcpus), "")


def test_time_never_runs_backwards_between_restored_vcpus_and_an_idle_guest_rests():
    build("pair", get("/v1/templates/base")["image"], "--vcpus", 2)
    sandbox = brood("create", "pair", "--source", "restore")
    hops = "[(os.sched_setaffinity(0, [n % 2]), time.monotonic_ns())[1] for n in range(200)]"
    code = f"import os, time; times = {hops}; print(times == sorted(times))"
    assert brood("exec", sandbox, "python3", "-Sc", code) == "True"
    # Each vCPU is a core of its own, and the cores share a socket and a cache.
    lists = "topology/thread_siblings_list topology/package_cpus_list cache/index[23]/shared_cpu_list"
    assert sh(sandbox, f"cd /sys/devices/system/cpu/cpu1; cat {lists}").split() == ["1", "0-1", "1", "0-1"]

    def cpu_ms_in_a_second():
        before = get(f"/v1/sandboxes/{sandbox}/usage")["cpu_ms"]
        time.sleep(1)
        return get(f"/v1/sandboxes/{sandbox}/usage")["cpu_ms"] - before

    until(lambda: cpu_ms_in_a_second() < 100)


def test_32_vcpus_each_have_a_thread_and_run_after_a_restore():
    build("wide", f"oci:{IMAGES}/tiny", "--vcpus", 32)
    sandbox = brood("create", "wide", "--source", "restore")
    visited = sh(sandbox, "for cpu in $(seq 0 31); do taskset -c $cpu cut -d' ' -f39 /proc/self/stat; done")
    assert visited.split() == [str(cpu) for cpu in range(32)]
    threads = Path(f"/proc/{inspect(sandbox)['worker_pid']}/task").glob("*/comm")
    assert {thread.read_text().strip() for thread in threads} >= {f"vcpu{cpu}" for cpu in range(32)}


def test_memory_beyond_4_gib_is_usable_and_its_snapshot_is_sparse():
    template = build("large", f"oci:{IMAGES}/tiny", "--memory", "5G")["template"]
    memory = (STATE / "snapshots" / template["id"] / "memory").stat()
    assert (memory.st_size, memory.st_blocks * 512 < 256 << 20) == (5 << 30, True)
    sandbox = brood("create", "large", "--source", "restore")
    assert int(sh(sandbox, "grep MemTotal /proc/meminfo").split()[1]) > 4800 << 10
    assert "100000000-17fffffff : System RAM" in sh(sandbox, "cat /proc/iomem")
    # Linux takes user pages from above 4 GiB first, and these pass through the disk and back.
    script = "head -c 4000000 /dev/urandom | tee /file | md5sum; sync; echo 3 >/proc/sys/vm/drop_caches; md5sum </file"
    written, read = sh(sandbox, script).splitlines()
    assert written == read


def test_a_restore_maps_the_snapshot_privately(tiny):
    pid = inspect(brood("create", "tiny", "--source", "restore"))["worker_pid"]
    with open(f"/proc/{pid}/maps") as maps:
        assert {line.split()[1] for line in maps if line.endswith(f"{tiny['id']}/memory\n")} == {"rw-p"}
    assert (STATE / "snapshots" / tiny["id"] / "working-set").stat().st_size > 100


def test_a_clone_grows_into_huge_pages():
    sandbox = brood("create", "base", "--source", "restore")
    sh(sandbox, "head -c 64M /dev/zero >/dev/shm/filler")
    memory = Path(f"/proc/{inspect(sandbox)['worker_pid']}/smaps_rollup").read_text().split()
    assert int(memory[memory.index("AnonHugePages:") + 1]) > 32 << 10


def test_a_clone_starts_python_from_the_snapshot_and_finds_no_trace_of_that():
    sandbox = brood("create", "base", "--source", "restore")
    assert brood("exec", sandbox, "python3", "-c", "print(6 * 7)") == "42"
    assert get(f"/v1/sandboxes/{sandbox}/usage")["disk_read_bytes"] < 256 << 10
    assert "python" not in sh(sandbox, "cat /proc/[0-9]*/comm")


def test_interpreters_that_hang_or_fail_do_not_spoil_a_template():
    with settings(ready_timeout="1m"):
        build("broken", f"oci:{IMAGES}/assorted:broken-interpreters")
        assert "sleep" not in brood("run", "--source", "restore", "broken", "ps")


def test_the_image_is_read_only_and_the_disk_has_its_size():
    build("small", f"oci:{IMAGES}/tiny", "--disk", "16M")
    sandbox = brood("create", "small")
    assert attempt("exec", sandbox, "dd", "if=/dev/zero", "of=/dev/vda", "count=1").returncode == 1
    full = attempt("exec", sandbox, "dd", "if=/dev/zero", "of=/file", "bs=1M", "count=17")
    assert b"No space left on device" in full.stderr
    assert sh(sandbox, "rm /file; mv /etc /renamed; echo room >/renamed/again; cat /renamed/again") == "room"
