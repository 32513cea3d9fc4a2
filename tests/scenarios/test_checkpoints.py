"""Checkpoints, rollbacks and undo with a real guest. The daemon's own tests have the failures and the limits."""

import json
import socket
import time
from urllib.parse import urlsplit

from host import PATIENCE, TCP, api, background, brood, failure, get, inspect, sh, spawn, systemctl, until

# It keeps the last word that it was sent in its own memory, and writes that to a file when it is asked to.
MEMORY = "while read -r word; do if [ $word = tell ]; then echo $kept >/dev/shm/told; else kept=$word; fi; done <>/fifo"
SERVER = (
    'while read -r line && [ ${#line} -gt 1 ]; do :; done; printf "HTTP/1.0 200 OK\\r\\n\\r\\n"; cat /page'
)


def write(sandbox, word):
    sh(sandbox, f"echo {word} | tee /file /dev/shm/file /fifo >/dev/null")


def read(sandbox):
    """What its disk, its tmpfs and its process hold."""
    ask = "rm -f /dev/shm/told; echo tell >/fifo; until [ -s /dev/shm/told ]; do sleep 0.1; done"
    drop_cache = "sync; echo 3 >/proc/sys/vm/drop_caches"
    return sh(sandbox, f"{ask}; {drop_cache}; cat /file /dev/shm/file /dev/shm/told").split()


def checkpoints(sandbox):
    return json.loads(brood("checkpoints", "ls", sandbox, "--json"))


def test_disk_memory_and_processes_go_back_with_a_fresh_seed_and_the_right_time(tiny):
    sandbox = brood("create", "tiny", "--timeout", "1h")
    sh(sandbox, "mkfifo /fifo")
    keeper = spawn(sandbox, MEMORY)
    write(sandbox, "first")
    first = brood("checkpoint", sandbox)
    write(sandbox, "second")
    brood("checkpoint", sandbox, "--name", "second")
    brood("kill", sandbox, keeper)
    expires_at = inspect(sandbox)["expires_at"]

    with background("exec", sandbox, "sh", "-c", "echo running; sleep 1000") as client:
        assert client.stdout.readline() == b"running\n"
        assert brood("rollback", sandbox, first) == first
        assert b"was rolled back" in client.stderr.read()
    assert read(sandbox) == ["first"] * 3
    assert (sh(sandbox, "hostname"), inspect(sandbox)["expires_at"]) == (sandbox, expires_at)

    systemctl("restart", "brood.service")
    draws = set()
    for _ in range(2):
        began = int(time.time())
        brood("rollback", sandbox)
        draw, now = sh(sandbox, "cat /proc/sys/kernel/random/uuid; date +%s").split()
        draws.add(draw)
        assert began - 1 <= int(now) <= time.time() + 1
        assert read(sandbox) == ["second"] * 3
        write(sandbox, "lost")
    assert len(draws) == 2

    brood("checkpoints", "rm", sandbox, "second")
    assert [each["id"] for each in checkpoints(sandbox)] == [first]


def test_a_preview_and_a_published_port_lead_to_the_server_of_the_checkpoint(tiny):
    sandbox = brood("create", "tiny", "-p", "127.0.0.1:0:9000")
    brood("file", "write", sandbox, "/serve", input=SERVER.encode())
    sh(sandbox, "echo 1 >/page")
    server = spawn(sandbox, "nc -ll -p 9000 -e sh /serve")
    until(lambda: sh(sandbox, "grep :2328 /proc/net/tcp /proc/net/tcp6; :"))
    url = urlsplit(brood("preview", sandbox, 9000))
    port = inspect(sandbox)["ports"][0]["host_port"]
    brood("checkpoint", sandbox)
    sh(sandbox, "echo 2 >/page")
    brood("kill", sandbox, server)

    brood("rollback", sandbox)
    assert api("GET", f"/?{url.query}", headers={"Host": url.netloc}, address=TCP) == (200, 1)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as client, client.makefile("rb") as answer:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert answer.read().endswith(b"\r\n\r\n1\n")


def test_undo_reverts_one_step_at_a_time_while_a_writer_runs_on(tiny):
    sandbox = brood("create", "tiny", "--undoable")
    writer = spawn(sandbox, "n=0; while :; do n=$((n + 1)); echo $n | tee -a /counted; sleep 0.2; done")
    sh(sandbox, "echo first >/file")
    brood("file", "write", sandbox, "/file", input=b"second")
    sh(sandbox, "rm /file")
    assert brood("undo", sandbox) == "sh -c rm /file"
    assert brood("file", "cat", sandbox, "/file") == "second"
    assert brood("undo", sandbox) == "write /file"
    assert brood("file", "cat", sandbox, "/file") == "first"

    before = len(brood("logs", sandbox, writer).split())
    until(lambda: len(brood("logs", sandbox, writer).split()) > before)
    counted = brood("file", "cat", sandbox, "/counted").split()
    assert counted == [str(number + 1) for number in range(len(counted))]
    brood("undo", sandbox)
    brood("undo", sandbox)
    assert "nothing left to undo" in failure("undo", sandbox)


def test_blocks_that_checkpoints_share_count_once(tiny):
    sandbox = brood("create", "tiny")
    # Past the guest's cache. A guest gives a dropped cache back seconds later, which is a change of its memory.
    sh(sandbox, "dd if=/dev/urandom of=/large bs=1M count=32 oflag=direct 2>/dev/null; sync")
    brood("checkpoint", sandbox)
    brood("checkpoint", sandbox)
    first, second = checkpoints(sandbox)
    assert first["bytes"] >= 32 << 20 and second["bytes"] < 8 << 20

    brood("checkpoints", "rm", sandbox, first["id"])
    (shown,) = (each for each in get("/v1/disk") if each["kind"] == "checkpoints")
    assert shown["bytes"] == checkpoints(sandbox)[0]["bytes"] >= 32 << 20
