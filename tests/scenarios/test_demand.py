"""Pools with a socket of their own."""

import contextlib
import random
import socket
import threading

from host import (
    IMAGES,
    PATIENCE,
    events,
    get,
    inspect,
    reload,
    restarted_with,
    systemctl,
    units,
    until,
)

TCP, UNIX = ("127.0.0.1", 7171), "/run/brood-test-pool.sock"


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
