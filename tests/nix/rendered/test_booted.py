"""In a lab that booted with the files of `lab-first` from describe.nix. The last test leaves those behind."""

import json
import os
import re
import socket
import subprocess
import tomllib
from pathlib import Path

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
    assert tables == {"brood", "nixos-fw", "operators"}


def test_a_workers_uid_can_send_nothing():
    def sends(uid):
        code = "import socket as s; it = s.socket(type=s.SOCK_DGRAM); it.bind(('127.0.0.1', 0)); it.sendto(b'', it.getsockname())"
        return subprocess.run(["python3", "-Sc", code], user=uid, cwd="/").returncode == 0

    worker = full_pool()["members"][0]["worker_pid"]
    assert (sends(65534), sends(os.stat(f"/proc/{worker}").st_uid)) == (True, False)


def test_the_health_check_gates_the_boot_and_a_failure_outside_a_trial_reboots_nothing():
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
            *Path("/etc/systemd/system").glob("brood-listener-*"),
            *Path("/etc/systemd/system").glob("brood-pool-*"),
        ]:
            systemctl("stop", gone.name)
            for file in list(Path("/etc/systemd/system").rglob(gone.name)):
                file.unlink()
        output("cp", "-a", "--remove-destination", "/hosts/lab-next/.", "/etc")
        systemctl("daemon-reload")
        systemctl("restart", "brood.service")
        systemctl("start", "sockets.target")

        sh(sandbox, "touch /go")
        assert (client.stdout.read(), client.wait()) == (SECRET.read_bytes(), 0)

    assert (inspect(sandbox)["worker_pid"], os.listdir("/run/ci")) == (worker, ["moved.sock"])
    assert brood("--socket", "/run/ci/moved.sock", "run", "base", "echo", "stock") == "stock"
    assert warm("base")["hot"] == 4
    until(lambda: [template["name"] for template in get("/v1/templates")] == ["base"])
