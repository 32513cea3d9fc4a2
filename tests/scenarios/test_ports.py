"""The ways in to a server in a guest: forwarded ports, and preview URLs."""

import json
import socket
import time
from urllib.parse import urlsplit

import pytest
from host import PATIENCE, TCP, api, background, brood, inspect, request, sh, spawn, systemctl, until
from websockets.sync.client import connect

# On IPv6 alone. It says what it was asked, and echoes one short WebSocket message.
SERVER = """
import base64, hashlib, json, socket
listener = socket.create_server(("::1", 8000), family=socket.AF_INET6)
print("listening", flush=True)
while True:
    with listener.accept()[0] as client, client.makefile("rb") as stream:
        first, *lines = (line.decode().strip() for line in iter(stream.readline, b"\\r\\n"))
        headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        if key := headers.get("sec-websocket-key"):
            proof = base64.b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest())
            client.sendall(b"HTTP/1.1 101 \\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n")
            client.sendall(b"Sec-WebSocket-Accept: " + proof + b"\\r\\n\\r\\n")
            length, mask = stream.read(2)[1] & 127, stream.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(stream.read(length)))
            client.sendall(bytes([0x81, length]) + text.upper())
        else:
            body = stream.read(int(headers.get("content-length", 0)))
            client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + json.dumps([first, headers, len(body)]).encode())
"""


def preview(sandbox, port=8000, **options):
    status, made = api("POST", f"/v1/sandboxes/{sandbox}/previews", {"port": port, **options})
    assert status == 201, made
    return urlsplit(made["url"]).netloc, made["token"]


def visit(host, path, method="GET", body=None, **headers):
    return api(method, path, body, {"Host": host, **headers}, address=TCP)


@pytest.fixture
def serving():
    sandbox = brood("create", "base", "--no-network", "--wake")
    number = brood("exec", "-d", sandbox, "python3", "-c", SERVER)
    until(lambda: brood("logs", sandbox, number))
    return sandbox


def test_a_server_that_is_bound_to_the_hostname_or_to_eth0_is_reached(tiny):
    sandbox = brood("create", "tiny", "--no-network")
    eth0 = sh(sandbox, "ip -4 -o address show eth0").split()[3].partition("/")[0]
    # A static BusyBox does not read this file itself.
    own_name = sh(sandbox, "grep $HOSTNAME /etc/hosts").split()[0]
    sh(sandbox, "mkdir /www; echo 1 >/www/index.html")
    for port, address in ((8001, own_name), (8002, eth0)):
        sh(sandbox, f"httpd -h /www -p {address}:{port}")
        host, token = preview(sandbox, port)
        assert visit(host, f"/?brood_token={token}") == (200, 1)
    assert "0.0.0.0:800" not in sh(sandbox, "netstat -ltn")


def test_a_preview_passes_http_and_websockets_for_its_token_alone(serving):
    host, token = preview(serving)
    with request("GET", f"/a?x=1&brood_token={token}", headers={"Host": host}, address=TCP) as response:
        cookie, (first, headers, _) = response.headers["Set-Cookie"], json.load(response)
    assert (first, headers["host"]) == ("GET /a?x=1 HTTP/1.1", host) and "HttpOnly" in cookie
    systemctl("restart", "brood.service")
    status, (_, headers, length) = visit(
        host, "/", "POST", bytes(1 << 20), Cookie=f"own=1; {cookie.split(';')[0]}"
    )
    assert (status, headers["cookie"], length) == (200, "own=1", 1 << 20)
    with connect(
        f"ws://{host}/?brood_token={token}", sock=socket.create_connection(TCP), open_timeout=PATIENCE
    ) as client:
        client.send("hello")
        assert client.recv(PATIENCE) == "HELLO"

    expired = preview(serving, ttl_ms=1)[1]
    time.sleep(0.01)
    assert "expired" in visit(host, f"/?brood_token={expired}")[1]["message"]
    prolonged = f"{token.split('.')[0]}.{expired.split('.')[1]}"
    others = [preview(serving, 8001)[1], preview(brood("create", "base"))[1]]
    for wrong in ["", token[:-2], expired, prolonged, *others]:
        assert visit(host, f"/?brood_token={wrong}")[0] == 401
    key = brood("key", "create", "admin", "--admin")
    assert visit(host, "/v1/sandboxes", Authorization=f"Bearer {key}")[0] == 401
    closed, token = preview(serving, 8001)
    assert visit(closed, f"/?brood_token={token}")[1]["code"] == "port_closed"


def test_a_visit_wakes_a_paused_sandbox_only_with_its_token(serving):
    host, token = preview(serving)
    brood("pause", serving)
    assert (visit(host, "/")[0], inspect(serving)["state"]) == (401, "paused")
    assert visit(host, "/", **{"Brood-Preview-Token": token})[0] == 200
    assert inspect(serving)["state"] == "running"


def test_a_forwarded_port_carries_bytes_both_ways_and_passes_on_a_half_close(tiny):
    sandbox = brood("create", "tiny")
    spawn(sandbox, "nc -ll -p 9000 -e wc -c")
    until(lambda: sh(sandbox, "grep :2328 /proc/net/tcp /proc/net/tcp6; :"))
    with background("port-forward", sandbox, "0:9000", "0:9001") as forwarder:
        try:
            ports = [int(forwarder.stdout.readline().split()[0].split(b":")[1]) for _ in range(2)]
            with socket.create_connection(("127.0.0.1", ports[1]), PATIENCE) as refused:
                assert refused.recv(1) == b""
            assert b"Connection refused" in forwarder.stderr.readline()
            clients = [socket.create_connection(("127.0.0.1", ports[0]), PATIENCE) for _ in range(3)]
            for size, client in enumerate(clients):
                with client:
                    client.sendall(bytes(size << 20))
                    client.shutdown(socket.SHUT_WR)
                    assert int(client.makefile().read()) == size << 20
        finally:
            forwarder.terminate()
