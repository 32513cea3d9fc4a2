"""Published ports: TCP ports of the host that lead to a sandbox's."""

import socket
from pathlib import Path

import pytest
from host import PATIENCE, TCP, api, brood, get, inspect, sh, spawn, systemctl, until

# Below the range from which Linux picks free ones.
CHOSEN, OTHER = 18080, 18081


def serving(*options):
    """A sandbox whose port 9000 says how many bytes it was sent."""
    sandbox = brood("create", "tiny", *options)
    spawn(sandbox, "nc -ll -p 9000 -e wc -c")
    until(lambda: sh(sandbox, "grep :2328 /proc/net/tcp /proc/net/tcp6; :"))
    return sandbox


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


def count(port, size=3):
    with connect(port) as client, client.makefile() as answer:
        client.sendall(bytes(size))
        client.shutdown(socket.SHUT_WR)
        return int(answer.read())


def assert_closed(port):
    with pytest.raises(ConnectionRefusedError):
        connect(port)


def test_a_server_answers_on_its_published_ports_after_a_restart_and_a_pause(tiny):
    sandbox = serving("--wake", "--no-network", "-p", f"127.0.0.1:{CHOSEN}:9000", "-p", "9000/tcp")
    chosen, free = ports = inspect(sandbox)["ports"]
    assert chosen == {"port": 9000, "host_port": CHOSEN, "host_address": "127.0.0.1"}
    assert f"0.0.0.0:{free['host_port']} -> 9000" in brood("inspect", sandbox)
    assert (count(CHOSEN, 1 << 20), count(free["host_port"])) == (1 << 20, 3)

    systemctl("restart", "brood.service")
    assert (count(CHOSEN), count(free["host_port"])) == (3, 3)
    brood("pause", sandbox)
    assert count(CHOSEN) == 3
    brood("pause", sandbox)
    systemctl("restart", "brood.service")
    assert inspect(sandbox)["state"] == "paused"
    assert count(free["host_port"]) == 3
    now = inspect(sandbox)
    assert (now["state"], now["ports"], now["warning"]) == ("running", ports, None)


def test_a_port_is_free_as_soon_as_its_sandbox_has_gone(tiny):
    publish = ("-p", f"127.0.0.1:{CHOSEN}:9000")
    first = serving(*publish)
    with connect(CHOSEN):
        assert count(CHOSEN) == 3
        brood("rm", first)
        assert_closed(CHOSEN)
        second = brood("create", "tiny", *publish, "--idempotency-key", "published")
    assert brood("create", "tiny", *publish, "--idempotency-key", "published") == second

    # Without --wake, it keeps its port and sleeps on.
    brood("pause", second)
    with connect(CHOSEN) as client:
        assert (client.recv(1), inspect(second)["state"]) == (b"", "paused")
    brood("rm", second)
    late = brood("create", "tiny", *publish, "--timeout", "5")
    until(lambda: inspect(late)["state"] == "ended")
    assert_closed(CHOSEN)


def test_a_port_that_cannot_be_had_is_refused_and_leaves_nothing(tiny):
    def refusal(port, **options):
        ports = [{"port": 80, "host_port": OTHER, "host_address": "127.0.0.1"}, {"port": 80, **port}]
        error = api("POST", "/v1/sandboxes", {"template": "tiny", "ports": ports}, **options)[1]
        assert_closed(OTHER)
        return f"{error['code']}: {error['message']}"

    holder = brood("create", "tiny", "-p", f"127.0.0.1:{CHOSEN}:80")
    assert refusal({"host_port": CHOSEN}) == (
        f"conflict: cannot publish 0.0.0.0:{CHOSEN}: the port is in use by the sandbox {holder}"
    )
    assert refusal({"host_address": "example.com"}).startswith('bad_request: "example.com" is not an IP')
    assert refusal({"host_address": "192.0.2.77"}).startswith("bad_request: cannot publish 192.0.2.77")
    assert refusal({"host_port": 1023}).startswith(
        "bad_request: cannot publish 0.0.0.0:1023: the daemon is not root"
    )
    tenant = {"X-API-Key": brood("key", "create", "ann")}
    status, error = api(
        "POST", "/v1/sandboxes", {"template": "base", "ports": [{"port": 80}]}, tenant, address=TCP
    )
    assert (status, error["code"]) == (403, "forbidden")
    assert [each["id"] for each in get("/v1/sandboxes")] == [holder]


def test_a_low_port_can_be_published_where_the_host_allows_it(tiny):
    lowest = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
    before = lowest.read_text()
    try:
        lowest.write_text("80")
        serving("-p", "127.0.0.1:80:9000")
        assert count(80) == 3
    finally:
        lowest.write_text(before)
