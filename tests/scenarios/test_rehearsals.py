"""What a template rehearses, and what a pool's member prepares while it waits."""

import time

from host import IMAGES, STATE, api, brood, build, full_pool, get, sh, until

TINY = f"oci:{IMAGES}/tiny"
LITTER = """
echo left | tee /left /tmp/left /dev/shm/left /dev/left /dev/kmsg /etc/passwd
echo 77 >/proc/sys/kernel/msgmni; echo 77 >/proc/sys/vm/swappiness
setsid sleep 1000 >/dev/null 2>&1 &
wget -qO- http://127.0.0.1:8000/cgi-bin/visit
"""
SERVE = """
mkdir -p /srv/cgi-bin; printf '#!/bin/sh\\ntouch /srv/visited; echo; echo' >/srv/cgi-bin/visit
chmod +x /srv/cgi-bin/visit; echo up >/srv/page; exec httpd -f -p 8000 -h /srv
"""
TRACES = """
ls /left /tmp/left /dev/shm/left /dev/left /srv/visited 2>/dev/null
grep -h left /etc/passwd; dmesg | grep -w left; grep -x sleep /proc/[0-9]*/comm 2>/dev/null
grep -x 77 /proc/sys/kernel/msgmni /proc/sys/vm/swappiness; true
"""
AGENTS = "for each in /proc/[0-9]*; do [ $each/exe -ef /proc/1/exe ] && echo ${each#/proc/}; done; true"


def prepared_member(template):
    """Gives the template one hot member, and leaves that the time to map its pages and to fork."""
    brood("pool", "set", template, "--hot", 1)
    full_pool(template)
    time.sleep(2)


def test_a_rehearsal_leaves_nothing_in_a_sandbox_or_its_server():
    ready = "wget -qO- http://127.0.0.1:8000/page"
    build("littered", TINY, "--start", SERVE, "--ready", ready, "--rehearse", LITTER)
    prepared_member("littered")
    for rung in ("hot", "restore"):
        sandbox = brood("create", "littered", "--source", rung)
        assert sh(sandbox, TRACES) == ""
    # The same script does leave all that behind as a command.
    sh(sandbox, LITTER)
    assert {"/left", "/dev/left", "/srv/visited"} <= set(sh(sandbox, TRACES).split())


def test_what_a_rehearsal_reads_is_in_every_clones_page_cache():
    # The program is read only if the writes before it succeed.
    script = "echo a >/etc/scratch && echo b >/dev/null && perl -e 1"
    build("reader", get("/v1/templates/base")["image"], "--rehearse", script)

    def bytes_read(template, *argv):
        sandbox = brood("create", template, "--source", "restore")
        brood("exec", sandbox, *argv)
        return get(f"/v1/sandboxes/{sandbox}/usage")["disk_read_bytes"]

    assert bytes_read("reader", "perl", "-e", "1") < 128 << 10
    assert bytes_read("base", "perl", "-e", "1") > 1 << 20
    assert bytes_read("base", "/bin/bash", "-l", "-c", ":") < 128 << 10


def test_a_saved_template_has_its_working_set_apart_and_runs_with_a_damaged_one(tiny):
    original = brood("create", "tiny")
    sh(original, "echo kept >/dev/shm/mark")
    brood("save", original, "kept")
    assert brood("run", "kept", "cat", "/dev/shm/mark") == "kept"
    until(lambda: list((STATE / "working-sets").iterdir()))
    prepared_member("kept")
    assert brood("run", "--source", "hot", "kept", "cat", "/dev/shm/mark") == "kept"
    (working_set,) = (STATE / "working-sets").iterdir()
    assert working_set.stat().st_size > 100
    working_set.write_bytes(b"damaged")
    assert brood("run", "--source", "restore", "kept", "cat", "/dev/shm/mark") == "kept"


def run_hot(template, script, sandbox=None, **command):
    """Unlike the CLI, it sends no idempotency key, so the command goes out with the lease."""
    prepared_member(template)
    order = {"template": template, "source": "hot", **(sandbox or {})}
    status, answer = api(
        "POST", "/v1/run", {"sandbox": order, "command": {"argv": ["sh", "-c", script], **command}}
    )
    assert status == 200, answer
    return answer["stdout"].split()


def test_the_waiting_child_becomes_the_first_command_or_is_gone_before_that(tiny):
    # The 22nd field is when the process was forked, in hundredths of a second.
    age = "echo $(($(tr -d . </proc/uptime | cut -d' ' -f1) - $(cut -d' ' -f22 /proc/$$/stat)))"
    hundredths, *agents = run_hot("tiny", f"{age}; {AGENTS}")
    assert int(hundredths) > 100 and agents == ["1"]
    assert run_hot("tiny", f"cat; {AGENTS}", input="fed ") == ["fed", "1"]
    assert run_hot("tiny", AGENTS, tty={"rows": 24, "columns": 80}) == ["1"]
    assert run_hot("tiny", f"echo ${{#LONG}}; {AGENTS}", env={"LONG": "x" * 100_000}) == ["100000", "1"]
    limit = "read most </sys/fs/cgroup/commands/pids.max; echo $most"
    assert run_hot("tiny", limit, {"limits": {"processes": 1}}) == ["1"]


def test_a_start_up_that_stops_the_waiting_child_does_not_hang_the_first_command():
    # Only the waiting child is still the agent's program in two looks, half a second apart.
    look = f'now=$({AGENTS}); [ "$now" = "$before" ] && kill -STOP ${{now#1}}; before=$now'
    stop = f"while sleep 0.5; do {look}; done 2>/dev/null"
    build("hostile", TINY, "--start", stop, "--ready", "true")
    prepared_member("hostile")
    assert run_hot("hostile", "echo ran") == ["ran"]


def test_a_member_that_has_run_nothing_forks_and_pauses(tiny):
    prepared_member("tiny")
    sandbox = brood("create", "tiny", "--source", "hot")
    child = brood("fork", sandbox)
    brood("pause", sandbox)
    brood("resume", sandbox)
    assert [sh(each, AGENTS) for each in (sandbox, child)] == ["1", "1"]


def test_a_command_that_came_with_its_lease_has_the_time_and_its_network(tiny):
    gateway = "$(ip route | awk '/default/ { print $3 }')"
    script = f"date +%s; ping -c1 -W2 {gateway} >/dev/null; cat /sys/class/net/eth0/statistics/tx_packets"
    date, sent = run_hot("tiny", script)
    assert abs(int(date) - time.time()) < 60 and int(sent) > 0
