"""In a lab that booted with the files of `lab-first` from describe.nix. The last test leaves those behind."""

import json
import os
import re
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
from host import CONFIG, attempt, background, brood, full_pool, get, inspect, main_pid, sh, systemctl, until

GC_ROOTS = Path("/nix/var/nix/gcroots/brood")
SECRET = Path("/etc/secrets/100%token")


def output(*command):
    return subprocess.check_output(command, text=True)


def warm(template):
    until(lambda: template in [pool["template"] for pool in get("/v1/pools")])
    return full_pool(template)


def test_the_boot_ran_the_rendered_units():
    systemctl("start", "multi-user.target")
    assert systemctl("list-units", "--failed", "--no-legend") == ""
    assert os.readlink(f"/proc/{main_pid('brood.service')}/exe").startswith("/nix/store/")
    assert re.fullmatch("brood-[0-9a-f]{10}", os.uname().nodename)
    assert Path("/run/brood-ssh-keys/root").read_text() == Path("/boot/authorized_keys").read_text()


def test_a_declared_template_runs_with_its_secret_through_a_declared_listener():
    assert warm("declared")["hot"] == 1
    command = ("run", "--source", "hot", "declared", "sh", "-c", 'printf "%s\\n" "$PLAIN" "$TOKEN"')
    client = {"user": "nobody", "group": "users", "extra_groups": [], "cwd": "/"}
    seen = brood("--socket", "/run/ci/brood.sock", *command, **client)
    assert seen.splitlines() == ['"ü" \\ 100%', SECRET.read_text().strip()]
    assert attempt(*command, **client).returncode == 125
    assert attempt("--socket", "/run/ci/brood.sock", "ls", **{**client, "group": "nogroup"}).returncode == 125


def test_the_pools_socket_the_limits_and_the_metrics_are_as_declared():
    with socket.create_connection(("127.0.0.1", 9000)) as client:
        client.sendall(b"quiet")
        client.shutdown(socket.SHUT_WR)
        assert client.makefile().read() == "QUIET"
    limits = {"cpus": 1.5, "processes": 99, "disk_mib_per_second": 100, "disk_iops": 5000, "console_kib": 8}
    assert get("/v1/sandboxes?all=true")[-1]["limits"] == limits
    assert (warm("declared")["max_hot"], warm("declared")["max_age_ms"]) == (2, None)
    assert 'brood_pool_minimum{template="declared",tier="hot"} 1' in output(
        "curl", "-sS", "127.0.0.1:7071/metrics"
    )


def status_over_tcp(scheme, *options):
    curl = ("curl", "-sS", "--cacert", "/etc/secrets/tls.crt", "-o", "/dev/null", "-w", "%{http_code}")
    return int(output(*curl, *options, f"{scheme}://localhost:7443/v1/sandboxes"))


def test_the_api_speaks_tls_with_files_that_only_root_can_read():
    assert Path("/etc/secrets/tls.key").stat().st_mode & 0o077 == 0
    key = brood("key", "create", "remote")
    assert (status_over_tcp("https"), status_over_tcp("https", "-H", f"X-API-Key: {key}")) == (401, 200)


@pytest.fixture
def outside():
    """A neighbour of the host at 203.0.113.2 and .3, which greets one caller after another on port 80."""
    output(
        "sh",
        "-ec",
        """ip netns add outside
        ip link add uplink type veth peer name eth0 netns outside
        ip address add 203.0.113.1/24 dev uplink
        ip link set uplink up
        ip -n outside address add 203.0.113.2/24 dev eth0
        ip -n outside address add 203.0.113.3/24 dev eth0
        ip -n outside link set eth0 up""",
    )
    code = (
        "import socket; server = socket.create_server(('', 80)); print(flush=True)\n"
        "while True:\n"
        "    with server.accept()[0] as caller: caller.sendall(b'hello')"
    )
    with subprocess.Popen(
        ["ip", "netns", "exec", "outside", "python3", "-Sc", code], stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        yield
        server.kill()
    output("sh", "-ec", "ip link delete uplink; ip netns delete outside")


def test_a_declared_policy_holds_behind_the_hosts_firewall_and_across_its_reload(outside):
    warm("declared")
    sandbox = brood("create", "declared")
    assert inspect(sandbox)["network"] == {
        "enabled": True,
        "allow": ["203.0.113.0/24", "*.example.com"],
        "deny": ["203.0.113.3"],
        "mbit_per_second": 100,
        "connections": 50,
    }

    def greetings():
        return [
            attempt("exec", sandbox, "busybox", "nc", "-w", "5", f"203.0.113.{it}", "80").stdout
            for it in (2, 3)
        ]

    assert {"forward", "rpfilter"} <= set(
        re.findall(r"chain (\S+)", output("nft", "list table inet nixos-fw"))
    )
    assert greetings() == [b"hello", b""]
    systemctl("reload", "nftables.service")
    systemctl("restart", "brood-net.service")
    assert greetings() == [b"hello", b""]
    brood("rm", sandbox)


def test_a_sandbox_is_a_gc_root_while_it_lives():
    sandbox = brood("create", "declared")
    assert os.readlink(GC_ROOTS / sandbox) == tomllib.loads(CONFIG.read_text())["gc_root"]
    brood("rm", sandbox)
    until(lambda: not (GC_ROOTS / sandbox).is_symlink())


def test_the_ruleset_loads_and_a_reload_spares_other_tables():
    for host in ("appliance", "builder"):
        unit = Path(f"/hosts/{host}/systemd/system/nftables.service").read_text()
        output("nft", "-c", "-f", re.search(r"/nix/store/\S+-nftables-rules", unit)[0])
    output("nft", "add table inet operators; delete table inet brood")
    systemctl("reload", "nftables.service")
    tables = {it["table"]["name"] for it in json.loads(output("nft", "-j", "list", "tables"))["nftables"][1:]}
    assert tables == {"brood", "brood-net", "nixos-fw", "operators"}


def test_a_workers_uid_can_send_nothing():
    def sends(uid):
        code = "import socket as s; it = s.socket(type=s.SOCK_DGRAM); it.bind(('127.0.0.1', 0)); it.sendto(b'', it.getsockname())"
        return subprocess.run(["python3", "-Sc", code], user=uid, cwd="/").returncode == 0

    worker = full_pool()["members"][0]["worker_pid"]
    assert (sends(65534), sends(os.stat(f"/proc/{worker}").st_uid)) == (True, False)


def test_the_health_check_gates_the_boot_and_a_failure_outside_a_trial_reboots_nothing():
    for name in ("booted-system", "current-system"):
        Path("/run", name).symlink_to("/hosts/lab-first")
    systemctl("start", "boot-complete.target")
    assert systemctl("is-active", "brood-health.service") == "active"

    systemctl("stop", "brood-health.service")
    hidden = Path("/dev/kvm").rename("/dev/kvm.hidden")
    try:
        assert subprocess.run(["systemctl", "start", "boot-complete.target"]).returncode != 0
    finally:
        hidden.rename("/dev/kvm")
    until(lambda: "not rebooting: this boot is not a trial" in output("journalctl", "-u", "brood-fall-back"))


def test_a_switch_to_the_stock_template_and_another_listener_disturbs_no_command():
    sandbox = brood("create", "declared")
    worker = inspect(sandbox)["worker_pid"]
    brood("template", "rm", "base")
    script = "echo before; until [ -e /go ]; do sleep 1; done; echo $TOKEN"
    with background("exec", sandbox, "sh", "-c", script) as client:
        assert client.stdout.readline() == b"before\n"

        # The steps of switch-to-configuration, in its order.
        for gone in [
            *Path("/etc/systemd/system").glob("brood-api-*"),
            *Path("/etc/systemd/system").glob("brood-listener-*"),
            *Path("/etc/systemd/system").glob("brood-pool-*"),
        ]:
            systemctl("stop", gone.name)
            for file in list(Path("/etc/systemd/system").rglob(gone.name)):
                file.unlink()
        output("cp", "-a", "--remove-destination", "/hosts/lab-next/.", "/etc")
        systemctl("daemon-reload")
        systemctl("restart", "brood.service", "brood-net.service")
        systemctl("start", "sockets.target")

        sh(sandbox, "touch /go")
        assert (client.stdout.read(), client.wait()) == (SECRET.read_bytes(), 0)

    assert (inspect(sandbox)["worker_pid"], os.listdir("/run/ci")) == (worker, ["moved.sock"])
    assert brood("--socket", "/run/ci/moved.sock", "run", "base", "echo", "stock") == "stock"
    assert status_over_tcp("http") == 401
    assert warm("base")["hot"] == 4
    until(lambda: [template["name"] for template in get("/v1/templates")] == ["base"])
