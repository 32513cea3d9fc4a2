"""What a sandbox reaches. `world.py` plays the internet, and what must not arrive is looked for at its receiver."""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import time

import pytest
from host import (
    IMAGES,
    PATIENCE,
    api,
    attempt,
    background,
    brood,
    build,
    eventually,
    failure,
    get,
    inspect,
    main_pid,
    sh,
    systemctl,
    until,
    worker_pids,
)
from world import DIGEST, ECHO, FAR, MTU, NEAR, OTHER, PRIVATE, World, echoes, noise

# Each argument is `tcp ADDRESS`, `udp ADDRESS` or `udp ADDRESS SOURCE`. It prints those that were echoed.
PROBE = f"""
import select, socket, sys, time
waiting = {{}}
for probe in sys.argv[1:]:
    kind, address, *source = probe.split()
    it = socket.socket(type=socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM)
    it.setblocking(False)
    it.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    if source:
        it.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        it.bind((source[0], 0))
    it.connect_ex((address, {ECHO}))
    waiting[it] = probe
    if kind == "udp":
        it.send(probe.encode())
unsent = [it for it in waiting if it.type == socket.SOCK_STREAM]
deadline = time.monotonic() + 3
while (left := deadline - time.monotonic()) > 0:
    readable, writable, _ = select.select(waiting, unsent, [], left)
    for it in {{*readable, *writable}}:
        try:
            if it in unsent:
                unsent.remove(it)
                it.send(b"?")
                continue
            if it.recv(100):
                print(waiting[it])
        except OSError:
            pass
        del waiting[it]
"""


@pytest.fixture(scope="module", autouse=True)
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("world")) as world:
        world.start()
        yield world


def reached(sandbox, *hosts):
    """Those of the addresses and names whose web server answers a BusyBox guest. Refusals come at once."""
    script = f"for it in {' '.join(hosts)}; do wget -q -O /dev/null http://$it/ 2>/dev/null && echo $it; done"
    return sh(sandbox, f"{script}; true").split()


def address_of(sandbox):
    return sh(sandbox, "ip -4 -o address show eth0").split()[3].partition("/")[0]


def packets_received(sandbox):
    return int(sh(sandbox, "grep eth0: /proc/net/dev").partition(":")[2].split()[1])


def use_up_blank_workers():
    """Those that are waiting may have got their taps long ago."""
    for _ in get("/v1/host")["blank_workers"]:
        brood("run", "tiny", "--", "true")


class Connection:
    """From a BusyBox guest to an echo server."""

    def __init__(self, sandbox, host):
        self.nc = background("exec", "-i", sandbox, "--", "nc", host, str(ECHO), stdin=subprocess.PIPE)
        assert self.echoes()

    def echoes(self):
        self.nc.stdin.write(b"hello\n")
        self.nc.stdin.flush()
        return self.nc.stdout.readline() == b"hello\n"

    def wait_for_reset(self):
        """It sends nothing meanwhile, and the server never hangs up."""
        self.nc.wait(PATIENCE)
        self.close()

    def close(self):
        self.nc.communicate(timeout=PATIENCE)


@contextlib.contextmanager
def brood_net_frozen():
    pid = main_pid("brood-net.service")
    assert pid > 0
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def _own_firewall_restored():
    yield
    for unit in ("nftables.service", "firewall.service"):
        if systemctl("show", "--value", "-p", "ActiveState", unit) == "active":
            systemctl("reload", unit)


@pytest.mark.differs_on_nixos
def test_pip_installs_by_name_and_the_package_serves_a_preview(sandbox):
    pip = "python3 -m pip install --no-cache-dir --disable-pip-version-check --break-system-packages"
    pip += " --index-url http://far.test/simple --trusted-host far.test greeter"
    installed = attempt("exec", sandbox, "--", *pip.split())
    assert installed.returncode == 0, installed.stderr
    server = {"argv": ["python3", "-m", "greeter"]}
    assert api("POST", f"/v1/sandboxes/{sandbox}/commands", server)[0] == 201
    curl = ["curl", "-sSL", "--cookie", "", brood("preview", sandbox, 8000)]

    def check():
        assert subprocess.run(curl, capture_output=True, timeout=PATIENCE).stdout == b"hello from a wheel"

    eventually(check)


def test_the_uplinks_mtu_large_transfers_and_the_bandwidth_limit(tiny):
    def seconds_each_way(sandbox, mib):
        digest, began = hashlib.sha256(noise(mib)).hexdigest(), time.monotonic()
        sh(sandbox, f"wget -q -O /noise http://{FAR}/noise/{mib}")
        middle = time.monotonic()
        assert sh(sandbox, f"nc {FAR} {DIGEST} </noise") == digest
        return middle - began, time.monotonic() - middle

    use_up_blank_workers()
    sandbox = brood("create", "tiny")
    assert f" mtu {MTU} " in sh(sandbox, "ip link show eth0")
    seconds_each_way(sandbox, 16)
    # 1 MiB takes 4.2 seconds at this rate, less a first burst.
    brood("network", sandbox, "--bandwidth", 2)
    assert min(seconds_each_way(sandbox, 1)) > 3


@pytest.mark.usefixtures("_own_firewall_restored")
@pytest.mark.differs_on_nixos
def test_a_guest_stays_in_before_during_and_after_a_flush(world, tiny):
    guest, neighbour = brood("create", "--deny", "198.51.100.0/24", "base"), brood("create", "tiny")
    links = json.loads(subprocess.check_output(["ip", "-j", "-4", "address"]))
    own = [it["local"] for link in links for it in link["addr_info"] if it["scope"] != "host"]
    assert all(map(echoes, [*own, *PRIVATE, FAR]))
    assert len(world.take_arrivals()) == len(own) + len(PRIVATE) + 1

    next_door = address_of(neighbour)
    allowed = [f"tcp {NEAR}", f"udp {NEAR}"]
    forbidden = [f"{kind} {it}" for kind in ("tcp", "udp") for it in [*own, next_door, *PRIVATE, FAR]]
    forbidden += ["udp 203.0.113.255", *(f"udp {NEAR} {source}" for source in [next_door, OTHER, *own])]

    def check(expected):
        echoed = brood("exec", "-u", "root", guest, "--", "python3", "-c", PROBE, *allowed, *forbidden)
        assert (sorted(echoed.splitlines()), world.take_arrivals()) == (expected, expected)

    quiet = packets_received(neighbour)
    check(allowed)
    with brood_net_frozen():
        subprocess.run(["nft", "flush", "ruleset"], check=True)
        check([])
    until(lambda: b"table netdev brood-net" in subprocess.check_output(["nft", "list", "tables"]))
    check(allowed)
    assert packets_received(neighbour) == quiet
    assert reached(neighbour, FAR) == [FAR]
    assert packets_received(neighbour) > quiet


def test_lists_of_a_template_of_a_sandbox_and_of_a_change(world):
    build("tiny", f"oci:{IMAGES}/tiny", "--allow", "203.0.113.0/24", "--deny", OTHER)
    addresses = [NEAR, OTHER, FAR, *PRIVATE]
    sandbox = brood("create", "tiny")
    assert reached(sandbox, *addresses, "near.test") == [NEAR]

    sandbox = brood("create", "--no-network", "tiny")
    assert reached(sandbox, *addresses, "secret.test") == []

    # A name opens its address once it has been resolved, and never a private one.
    brood("network", sandbox, "--allow", "*.other.test", "--allow", "private.test")
    hosts = [OTHER, "a.other.test", OTHER, NEAR, "secret.test", "private.test"]
    assert reached(sandbox, *hosts) == ["a.other.test", OTHER]
    assert (world.was_asked_for("private.test"), world.was_asked_for("secret.test")) == (True, False)

    brood("network", sandbox, "--deny", "far.test", "--deny", "203.0.113.3/32")
    assert reached(sandbox, "near.test", "far.test", "a.other.test", *PRIVATE) == ["near.test"]

    brood("network", sandbox, "--allow", "0.0.0.0/0", "--allow", "10.77.0.0/16")
    assert "is not an IPv4 address" in failure("network", sandbox, "--allow", "203.0.113")
    assert reached(sandbox, *addresses) == [NEAR, OTHER, FAR, PRIVATE[0]]


def test_what_a_name_opened_or_closed_stays_so_after_a_pause_and_in_a_fork(tiny):
    sandbox = brood("create", "tiny")
    assert reached(sandbox, "near.test", "far.test") == ["near.test", "far.test"]
    brood("network", sandbox, "--allow", "near.test", "--allow", FAR, "--deny", "far.test")
    brood("pause", sandbox)
    child = brood("fork", sandbox)
    brood("resume", sandbox)
    assert [reached(each, NEAR, OTHER, FAR) for each in (sandbox, child)] == [[NEAR], [NEAR]]


def test_tightening_cuts_open_connections_and_a_limit_refuses_new_ones(tiny):
    sandbox = brood("create", "tiny")
    near, other, far = (Connection(sandbox, host) for host in ("near.test", "a.other.test", FAR))
    brood("network", sandbox, "--deny", "198.51.100.0/24")
    far.wait_for_reset()
    brood("network", sandbox, "--deny", "*.other.test")
    other.wait_for_reset()
    brood("network", sandbox, "--allow", "near.test")
    assert near.echoes()
    brood("network", sandbox, "--allow", "far.test")
    near.wait_for_reset()

    brood("network", sandbox, "--connections", 2)
    first, second = Connection(sandbox, NEAR), Connection(sandbox, FAR)
    assert reached(sandbox, NEAR) == []
    first.close()
    assert reached(sandbox, NEAR) == [NEAR]
    brood("network", sandbox, "--no-network")
    second.wait_for_reset()


def test_a_restart_loses_nothing_and_a_reused_address_inherits_nothing(world, tiny):
    # A restart puts the lowest free addresses first, so this one's turn comes again soon.
    systemctl("restart", "brood-net.service")
    use_up_blank_workers()
    sandbox = brood("create", "--allow", "near.test", "--allow", "far.test", "--connections", 2, "tiny")
    connections = [Connection(sandbox, "near.test")]
    pid = main_pid("brood-net.service")
    systemctl("kill", "--signal=KILL", "brood-net.service")
    until(lambda: main_pid("brood-net.service") not in (0, pid))
    systemctl("start", "brood-net.service")
    assert connections[0].echoes()
    assert reached(sandbox, NEAR, OTHER, "far.test", "a.other.test") == [NEAR, "far.test"]
    connections.append(Connection(sandbox, FAR))
    assert reached(sandbox, NEAR) == []

    address, worker = address_of(sandbox), inspect(sandbox)["worker_pid"]
    brood("rm", sandbox)
    for connection in connections:
        connection.close()
    until(lambda: worker not in worker_pids())
    systemctl("restart", "brood-net.service")
    for _ in range(100):
        if address_of(heir := brood("create", "tiny")) == address:
            break
        brood("rm", heir)
    assert address_of(heir) == address

    quiet = packets_received(heir)
    world.last_connection.sendall(b"for the sandbox that has gone")
    time.sleep(1)
    assert packets_received(heir) == quiet
    assert reached(heir, NEAR, OTHER, FAR) == [NEAR, OTHER, FAR]
    assert packets_received(heir) > quiet
