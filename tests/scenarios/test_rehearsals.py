"""What a template rehearses, and what a pool's member prepares while it waits."""

import time

from host import IMAGES, STATE, brood, build, full_pool, get, sh, until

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
