"""Who reaches whom on a private network, and by which names."""

import subprocess

import pytest
from host import brood, inspect, main_pid, sh, spawn, systemctl, until, worker_pids
from test_keys import remote
from test_network import (
    PROBE,
    Connection,
    address_of,
    brood_net_frozen,
    packets_received,
    reached,
    use_up_blank_workers,
)
from world import ECHO, NEAR

# It answers with the address that the datagram came from.
MIRROR = f"""
import socket
it = socket.socket(type=socket.SOCK_DGRAM)
it.bind(("", {ECHO}))
while True:
    _, sender = it.recvfrom(100)
    it.sendto(sender[0].encode(), sender)
"""
ASK_MIRROR = f"""
import socket
it = socket.socket(type=socket.SOCK_DGRAM)
it.sendto(b"?", ("mirror", {ECHO}))
print(it.recv(100).decode())
"""


pytestmark = pytest.mark.usefixtures("world")


def serve(sandbox):
    """Starts a web server and an echo server in a BusyBox guest."""
    sh(sandbox, "mkdir /www && echo hello >/www/index.html && httpd -h /www")
    spawn(sandbox, f"nc -ll -p {ECHO} -e cat")
    until(lambda: f":{ECHO} " in sh(sandbox, "netstat -ltn 2>/dev/null; true"))
    return sandbox


def member(*options, network="shop", template="tiny", **key):
    return brood("create", "--private-network", network, *options, template, **key)


def resolved(sandbox, name):
    """By glibc, in a guest of `base`."""
    return sorted({line.split()[0] for line in sh(sandbox, f"getent ahosts {name}; true").splitlines()})


def test_members_reach_each_other_by_alias_and_nobody_else_does(hot_pool, world, tiny):
    db, replica = serve(member("--alias", "DB", "--alias", "all")), member("--alias", "all")
    web, address = member("--alias", "mirror", template="base"), address_of(db)
    assert reached(replica, "db", "Db.", address, NEAR) == ["db", "Db.", address, NEAR]
    sh(replica, "ping -c 1 db")
    assert resolved(web, "all") == sorted([address, address_of(replica)])
    assert not world.was_asked_for("db") and not world.was_asked_for("all")
    sh(web, "echo search a.test b.test >>/etc/resolv.conf", "-u", "root")
    assert resolved(web, "db") == [address]

    brood("exec", "-d", web, "--", "python3", "-c", MIRROR)
    until(lambda: f":{ECHO:X} " in sh(web, "cat /proc/net/udp"))
    client = member("--alias", "client", template="base")
    assert [brood("exec", client, "--", "python3", "-c", ASK_MIRROR)] == resolved(web, "client")

    quiet, ann = packets_received(db), remote(brood("key", "create", "ann"))
    outsiders = [brood("create", "tiny"), member(network="other"), member(**ann)]
    assert [reached(each, "db", address) for each in outsiders] == [[], [], []]
    assert world.was_asked_for("db")
    # Neither an outsider nor a member can pass for another member.
    for forger in (brood("create", "base"), web):
        probe = f"udp {address} {address_of(replica)}"
        brood("exec", "-u", "root", forger, "--", "python3", "-c", PROBE, probe)
    assert packets_received(db) == quiet
    assert reached(db, address_of(serve(outsiders[0]))) == []


def test_a_policy_limits_members_connections_and_cuts_none(world, tiny):
    serve(member("--no-network", "--alias", "db"))
    web = member("--no-network")
    assert reached(web, "db", NEAR, "inner.test") == ["db"]
    assert not world.was_asked_for("inner.test")

    connections = [Connection(web, "db")]
    for policy in (["--reset"], ["--deny", "db", "--deny", "0.0.0.0/0"], ["--no-network"]):
        brood("network", web, *policy)
        assert connections[0].echoes() and reached(web, "db") == ["db"]
    brood("network", web, "--connections", 1)
    connections.append(Connection(web, "db"))
    assert reached(web, "db") == []
    brood("rm", web)
    for connection in connections:
        connection.close()


def test_membership_outlasts_a_restart_a_flush_and_a_pause(tiny):
    db, web = serve(member("--alias", "db")), member()
    connection, address, pid = Connection(web, "db"), address_of(db), main_pid("brood-net.service")
    systemctl("kill", "--signal=KILL", "brood-net.service")
    until(lambda: main_pid("brood-net.service") not in (0, pid))
    systemctl("start", "brood-net.service")
    assert connection.echoes() and reached(web, "db") == ["db"]

    with brood_net_frozen():
        subprocess.run(["ip", "netns", "exec", "brood", "nft", "flush", "ruleset"], check=True)
        assert reached(web, address) == []
    until(lambda: reached(web, "db"))

    connection.close()
    connection = Connection(web, "db")
    brood("pause", db)
    connection.wait_for_reset()
    assert reached(web, "db") == []
    child = brood("fork", db)
    brood("resume", db)
    assert reached(web, "db", address_of(child)) == ["db"]
    assert reached(child, "db", address_of(db)) == []


def test_a_reused_address_is_no_member(tiny):
    # A restart puts the lowest free addresses first, so this one's turn comes again soon.
    systemctl("restart", "brood-net.service")
    use_up_blank_workers()
    db, web = serve(member("--alias", "db")), serve(member())
    connection, address, worker = Connection(web, "db"), address_of(db), inspect(db)["worker_pid"]
    brood("rm", db)
    connection.wait_for_reset()
    until(lambda: worker not in worker_pids())
    tracked = ["ip", "netns", "exec", "brood", "cat", "/proc/net/nf_conntrack"]
    until(lambda: f"dst={address} " not in subprocess.check_output(tracked, text=True))

    systemctl("restart", "brood-net.service")
    for _ in range(100):
        if address_of(heir := brood("create", "tiny")) == address:
            break
        brood("rm", heir)
    assert address_of(serve(heir)) == address
    quiet = packets_received(heir)
    assert reached(web, "db", address) == []
    assert packets_received(heir) == quiet
    assert reached(heir, address_of(web), address) == [address]
