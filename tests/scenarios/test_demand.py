"""Pools that follow demand, and pools with a socket of their own."""

import contextlib
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from host import (
    IMAGES,
    PATIENCE,
    api,
    brood,
    events,
    failure,
    full_pool,
    get,
    inspect,
    member_ids,
    pool,
    reload,
    restarted_with,
    settings,
    systemctl,
    units,
    until,
)

TCP, UNIX = ("127.0.0.1", 7171), "/run/brood-test-pool.sock"


def test_a_burst_grows_the_pool_to_its_maximum_and_quiet_shrinks_it(tiny):
    with settings(shrink_interval="1h"):
        brood("pool", "set", "tiny", "--hot", 1, "--max-hot", 2, "--max-parked", 2)
        full_pool("tiny")
        with ThreadPoolExecutor(12) as clients:
            answers = clients.map(lambda _: api("POST", "/v1/sandboxes", {"template": "tiny"}), range(12))
            assert [status for status, _ in answers] == [201] * 12
        grown = full_pool("tiny")
        assert [grown[key] for key in ("hot", "parked", "min_hot", "why_not_full")] == [2, 2, 1, None]
    with restarted_with(shrink_interval="1s"):
        until(lambda: (pool("tiny")["hot"], pool("tiny")["parked"]) == (1, 0))
    assert "below its minimum" in failure("pool", "set", "tiny", "--hot", 3, "--max-hot", 2)


def test_a_pool_scales_to_zero_and_back():
    brood("template", "build", "sleepy", "--image", f"oci:{IMAGES}/tiny", "--memory", 64)
    brood("pool", "set", "sleepy", "--hot", 1, "--idle-timeout", "1h")
    assert "scaled to zero until the next create" in brood("pool", "ls")
    with events() as expect:
        assert inspect(brood("create", "sleepy"))["source"] == "restore"
        assert full_pool("sleepy")["hot"] == 1
        brood("pool", "set", "sleepy", "--idle-timeout", 1)
        expect(kind="member_reaped", template="sleepy", cause="idle")
    until(lambda: (pool("sleepy")["members"], len(get("/v1/host")["blank_workers"])) == ([], 1))


def test_a_member_is_replaced_at_its_maximum_age(tiny):
    with events() as expect:
        brood("pool", "set", "tiny", "--hot", 1, "--max-age", 3)
        aged = expect(kind="member_reaped", template="tiny", cause="aged")["id"]
    assert aged not in until(lambda: member_ids("tiny"))


def declaration(script, more=""):
    return f"""
        [templates.served]
        image = "oci:{IMAGES}/tiny"
        hot = 1
        socket = {{ command = ["sh", "-c", '{script}'] {more} }}
    """


@contextlib.contextmanager
def serving(script):
    listen = f"ListenStream={TCP[0]}:{TCP[1]}\nListenStream={UNIX}\nRemoveOnStop=yes"
    files = {
        "brood-test.socket": f"[Socket]\n{listen}\nFileDescriptorName=pool.served\nService=brood.service\n",
        "brood.service.d/test.conf": "[Service]\nSockets=brood.socket brood-test.socket\n",
    }
    with units(files), restarted_with(declaration(script)):
        systemctl("start", "brood-test.socket")
        yield


def connect(address):
    client = socket.socket(socket.AF_UNIX if address == UNIX else socket.AF_INET)
    client.settimeout(PATIENCE)
    client.connect(address)
    return client


def ended(sandbox):
    return until(lambda: inspect(sandbox.decode().strip())["end_reason"])


def test_each_connection_to_a_pools_socket_gets_a_fresh_vm_that_ends_with_it():
    data, seen = random.Random(4).randbytes(2 << 20), set()

    def send(client):
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)

    with serving("hostname; echo hidden >&2; cat; exit 3"):
        # The first connection also wakes the daemon.
        for address in (TCP, UNIX):
            with connect(address) as client, client.makefile("rb") as output:
                seen.add(sandbox := output.readline())
                threading.Thread(target=send, args=[client]).start()
                assert output.read() == data
            assert ended(sandbox) == "its command exited with status 3"
        assert len(seen) == 2

        with connect(TCP) as client, client.makefile("rb") as output:
            output.readline()
            systemctl("restart", "brood.service")
            client.sendall(b"still here\n")
            assert output.readline() == b"still here\n"
            assert len(get("/v1/sandboxes")) == 1

        reload(declaration("hostname; sleep 999"))
        with connect(UNIX) as client:
            sandbox = client.recv(100)
        assert ended(sandbox) == "its client left"

        reload(declaration("sleep 999", ', timeout = "2s"'))
        with events() as expect, connect(TCP) as client:
            assert client.recv(100) == b""
            expect(kind="sandbox_ended", cause="timed_out")

        reload(declaration("hostname"), disk_reserve_mib=1 << 30)
        with connect(TCP) as client:
            assert client.recv(100) == b""
