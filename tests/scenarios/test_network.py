"""What a sandbox reaches. `world.py` plays the internet, and what must not arrive is looked for at its receiver."""

import contextlib
import hashlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from host import (
    IMAGES,
    PATIENCE,
    TCP,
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
    spawn,
    systemctl,
    until,
    worker_pids,
)
from release import released_host
from world import DIGEST, ECHO, FAR, HOST, MTU, NEAR, OTHER, PRIVATE, echoes, inside, ip, noise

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

# Opens connections to an address and port until one is refused, says how many, and keeps them.
HOARD = """
import resource, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
held = []
try:
    while True:
        held.append(socket.create_connection(sys.argv[1:]))
except ConnectionRefusedError:
    print(len(held), flush=True)
time.sleep(3600)
"""
SYSCTLS = Path("/proc/sys/net")


pytestmark = pytest.mark.usefixtures("world")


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


@contextlib.contextmanager
def sysctl(name, value):
    before = (SYSCTLS / name).read_text()
    (SYSCTLS / name).write_text(str(value))
    try:
        yield
    finally:
        (SYSCTLS / name).write_text(before)


@pytest.fixture
def is_routed():
    """Gives the host a second network. The function says whether a machine there gets an answer from the world."""

    def probe():
        with inside("lan"), socket.socket(type=socket.SOCK_DGRAM) as it:
            it.settimeout(2)
            it.sendto(b"from the lan", (NEAR, ECHO))
            with contextlib.suppress(TimeoutError):
                return it.recv(100) == b"from the lan"
        return False

    with contextlib.ExitStack() as cleanup:
        ip("netns add lan")
        cleanup.callback(ip, "netns delete lan")
        ip("link add lan0 type veth peer name eth0 netns lan")
        cleanup.callback(ip, "link delete lan0")
        ip("address add 10.78.0.1/24 dev lan0", "link set lan0 up")
        ip("address add 10.78.0.2/24 dev eth0", "link set eth0 up", namespace="lan")
        ip("route add default via 10.78.0.1", namespace="lan")
        ip(f"route replace 10.78.0.0/24 via {HOST}", namespace="world")
        yield probe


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
def test_a_guest_stays_in_before_during_and_after_a_flush(hot_pool, world, tiny):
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


@pytest.mark.usefixtures("_own_firewall_restored")
@pytest.mark.differs_on_nixos
def test_the_host_routes_for_others_only_if_it_would_without_brood(world, is_routed, tiny):
    def check_only_guests_pass():
        until(lambda: reached(sandbox, NEAR) == [NEAR])
        world.take_arrivals()
        assert (is_routed(), world.take_arrivals()) == (False, [])

    sandbox = brood("create", "tiny")
    check_only_guests_pass()
    assert {it.read_text() for it in SYSCTLS.glob("ipv6/conf/*/forwarding")} <= {"0\n"}
    # From here on, no firewall of the host's own has a say.
    subprocess.run(["nft", "flush", "ruleset"], check=True)
    until(lambda: b"table netdev brood-net" in subprocess.check_output(["nft", "list", "tables"]))
    check_only_guests_pass()
    systemctl("restart", "brood-net.service")
    check_only_guests_pass()
    systemctl("stop", "brood-net.service")
    check_only_guests_pass()
    systemctl("start", "brood-net.service")

    # As Docker does when it starts.
    with sysctl("ipv4/ip_forward", 1):
        until(is_routed)
        systemctl("restart", "brood-net.service")
        assert (is_routed(), reached(sandbox, NEAR)) == (True, [NEAR])
    check_only_guests_pass()

    with sysctl("ipv4/conf/lan0/forwarding", 1), sysctl("ipv4/conf/world0/forwarding", 1):
        until(is_routed)
    until(lambda: not is_routed())
    world.take_arrivals()


@pytest.mark.needs_release
def test_the_upgrade_step_ends_the_releases_routing_and_its_sandboxes_stay_online(world, is_routed):
    with released_host():
        build("small", f"oci:{IMAGES}/tiny", "--memory", "64M", "--disk", "32M")
        sandbox = brood("create", "--deny", OTHER, "small")
        connection = Connection(sandbox, NEAR)
        assert is_routed()

    assert connection.echoes()
    connection.close()
    assert reached(sandbox, "near.test", OTHER, *PRIVATE) == ["near.test"]
    world.take_arrivals()
    assert (is_routed(), world.take_arrivals()) == (False, [])


def test_a_key_gets_only_its_share_of_conntrack(world, tiny):
    def create(key, template):
        remote = {"BROOD_HOST": f"http://{TCP[0]}:{TCP[1]}", "BROOD_API_KEY": key}
        return brood("create", template, env={**os.environ, **remote})

    def hoarded_on_host():
        return Path("/proc/net/nf_conntrack").read_text().count(f" dport={port} ")

    ann, bob = (brood("key", "create", name) for name in ("ann", "bob"))
    hoarder, sibling, stranger = create(ann, "base"), create(ann, "tiny"), create(bob, "tiny")
    with inside("world"):
        listener = socket.create_server((NEAR, 0), backlog=4096)
    port = listener.getsockname()[1]

    with listener, sysctl("netfilter/nf_conntrack_max", 2048):
        command = spawn(hoarder, f"python3 -c '{HOARD}' {NEAR} {port}", "-u", "root")
        assert 2048 // 4 <= int(until(lambda: brood("logs", hoarder, command))) < 2048
        assert (reached(sibling, NEAR), reached(stranger, NEAR), echoes(NEAR)) == ([], [NEAR], True)

        # Beyond three eighths of the table, connections are cut. A new process knows whose they are.
        systemctl("restart", "brood-net.service")
        with sysctl("netfilter/nf_conntrack_max", 1024):
            until(lambda: hoarded_on_host() <= 1024 * 3 // 8)
            assert (reached(sibling, NEAR), reached(stranger, NEAR)) == ([], [NEAR])

        # Closing it resets the connections that it never accepted.
        listener.close()
        until(lambda: reached(sibling, NEAR) == [NEAR])
    world.take_arrivals()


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
