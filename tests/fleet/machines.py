"""The fleet's machines. Hosts are labs on a bridge, and the rest are processes in this network namespace."""

import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

REPO, WORK = Path(__file__).parents[2], Path.cwd()
PROGRAMS = Path(os.environ["BROOD_TEST_PROGRAMS"])
KIT = Path(os.environ["BROOD_TEST_KIT"])
HOSTS = json.loads((REPO / "tests/fleet/hosts.json").read_text())
DOMAIN = "brood.test"
KEYS = {"client": "e2b_" + "1" * 40, "other": "e2b_" + "2" * 40, "admin": "e2b_" + "3" * 40}
# In seconds. It only ends a test that would otherwise hang.
PATIENCE = 300
SHELL, METRICS, NODE = 7022, 7071, 9100


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return value


def is_open(address, port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((address, port)) == 0


def certify(name, subject, authority=None):
    """Makes NAME.pem and NAME.pem.key."""
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    command += ["-days", "2", "-subj", f"/CN={name}", "-out", f"{name}.pem", "-keyout", f"{name}.pem.key"]
    if authority:
        command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.pem.key"]
        command += ["-addext", f"subjectAltName=DNS:{subject}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)


def make_link():
    commands = ["link add fleet type bridge", "address add 192.0.2.254/24 dev fleet", "link set fleet up"]
    commands += ["link set fleet address 02:00:00:00:00:fe"]
    for name in HOSTS:
        commands += [f"tuntap add dev {name} mode tap", f"link set dev {name} master fleet up"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def start(program, *arguments):
    """One of Debian 13's, with its own libraries."""
    libraries = PROGRAMS / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    with open(f"{Path(program).name}.log", "a") as log:
        return subprocess.Popen([*loader, PROGRAMS / program, *arguments], stdout=log, stderr=log)


class Gateway:
    process = None

    def start(self, *arguments):
        self.process = start("usr/sbin/haproxy", "-db", "-f", "haproxy.cfg", *arguments)
        until(lambda: self.process.poll() is not None or is_open("127.0.0.1", 443))
        assert self.process.poll() is None, Path("haproxy.log").read_text()

    def reload(self):
        """As HAProxy's master does it: the new process takes the sockets over, and the old one finishes its work."""
        old = self.process
        self.start("-x", "haproxy.sock", "-sf", str(old.pid))
        return old

    def crash(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


def listener(name, address):
    return (
        f"[Socket]\nService=brood.service\nListenStream={address}\nFileDescriptorName={name}\nNoDelay=yes\n"
    )


class Host:
    def __init__(self, name, template):
        self.name, self.id, self.template = name, HOSTS[name]["id"], template
        self.address = HOSTS[name]["address"].split(":")[0]
        self.lab = None

    def configuration(self):
        lines = [
            (REPO / "tests/harness/lab/guest/config.toml").read_text(),
            f'preview_url = "https://{DOMAIN}"\ndrain_timeout = "3s"',
            f'[templates.python]\nimage = "oci:/srv/python"\n{self.template}',
            f'[fleet]\nname = "{self.name}"\ntimeout = "15s"',
            'ca = "/etc/brood/ca.pem"\ncertificate = "/etc/brood/host.pem"\nkey = "/etc/brood/host.key"',
            *(
                f'hosts.{name} = {{ id = "{it["id"]}", address = "{it["address"]}" }}'
                for name, it in HOSTS.items()
            ),
        ]
        for name, key in KEYS.items():
            lines += [f'[keys.{name}]\nsha256 = "{hashlib.sha256(key.encode()).hexdigest()}"']
            lines += ["admin = true"] * (name == "admin")
        return "\n".join(lines) + "\n"

    def lay_out(self, root, has_image):
        units = {
            "fleet-host.service": "[Unit]\nBefore=brood.service\n[Service]\nType=oneshot\nRemainAfterExit=yes\n"
            "ExecStart=-modprobe -qa kvm_amd kvm_intel\nExecStart=modprobe virtio_net\n"
            f"ExecStart=ip address add {self.address}/24 dev eth0\nExecStart=ip link set eth0 up\n",
            "fleet-api.socket": listener("fleet", 7073),
            "fleet-metrics.socket": listener("metrics", METRICS),
            "fleet-node.service": "[Service]\nExecStart=/usr/bin/prometheus-node-exporter --collector.disable-defaults"
            " --collector.cpu --collector.meminfo --collector.filesystem --collector.diskstats --collector.netdev"
            " --collector.loadavg --collector.pressure\n",
            "fleet-shell.socket": f"[Socket]\nListenStream={SHELL}\nAccept=yes\n",
            "fleet-shell@.service": "[Service]\nExecStart=-/bin/bash\nStandardInput=socket\n",
        }
        folder = root / "etc/systemd/system"
        for name in ("sockets.target.wants", "multi-user.target.wants"):
            (folder / name).mkdir(parents=True)
        for name, text in units.items():
            (folder / name).write_text(text)
        for name in {*units, "brood.service"} - {"fleet-shell@.service"}:
            target = "sockets" if name.endswith(".socket") else "multi-user"
            (folder / f"{target}.target.wants" / name).symlink_to(f"../{name}")
        # It would cut the power at the start of a shutdown.
        (folder / "lab.service").symlink_to("/dev/null")

        for name in ("etc/brood", "usr/bin", "srv"):
            (root / name).mkdir(parents=True)
        (root / "etc/brood/config.toml").write_text(self.configuration())
        for source, name in [
            ("ca.pem", "ca.pem"),
            (f"{self.name}.pem", "host.pem"),
            (f"{self.name}.pem.key", "host.key"),
        ]:
            shutil.copyfile(source, root / "etc/brood" / name)
        shutil.copy(PROGRAMS / "usr/bin/prometheus-node-exporter", root / "usr/bin")
        if has_image:
            (root / "srv/python").symlink_to("/images/base")

    def boot(self, has_image=True):
        root = WORK / f"{self.name}.root"
        shutil.rmtree(root, ignore_errors=True)
        self.lay_out(root, has_image)
        options = ["--kit", KIT, "--overlay", root, "--disk", WORK / f"{self.name}.img", "--tap", self.name]
        with open(f"{self.name}.log", "a") as log:
            self.lab = subprocess.Popen(
                [REPO / "dev", "lab", *options, "--", "true"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_up(self):
        until(lambda: self.lab.poll() is not None or is_open(self.address, SHELL))
        assert self.lab.poll() is None, Path(f"{self.name}.log").read_text()

    def sh(self, script):
        """The output of a script that root runs there, and that must succeed."""
        with socket.create_connection((self.address, SHELL), PATIENCE) as shell:
            shell.sendall(f"(set -e\n{script}\n) </dev/null 2>&1; printf '\\n%d' $?; exit\n".encode())
            output, _, status = shell.makefile().read().rpartition("\n")
        assert status == "0", output
        return output.strip()

    def go_down(self, command):
        with socket.create_connection((self.address, SHELL), PATIENCE) as shell:
            shell.sendall(f"{command}\n".encode())
            self.lab.wait(PATIENCE)

    def shut_down(self):
        self.go_down("systemctl poweroff")

    def lose_power(self):
        self.go_down("echo b >/proc/sysrq-trigger")
