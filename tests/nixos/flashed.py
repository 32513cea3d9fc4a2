"""Goes after host.py in the cases that import flashed.nix, which has set FACTS."""

import base64
import mmap
import os
import subprocess
from pathlib import Path

STOCK = FACTS["stock"]
SYSTEMS = FACTS["systems"]
GIB = 1 << 30
SSH_PORT = 2222
SSH = [
    *("ssh", "-n", "-F", "none", "-i", "key", "-p", str(SSH_PORT), "-oBatchMode=yes", "-oLogLevel=error"),
    *("-oConnectTimeout=30", "-oServerAliveInterval=60"),
    # A login is slow under emulation, so commands share one.
    *("-oControlMaster=auto", "-oControlPath=connection", "-oControlPersist=yes"),
    # Each flashed disk has a host key of its own.
    *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "root@127.0.0.1"),
]

os.environ["PATH"] += f":{FACTS['path']}"
subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"], check=True)


def flash(name, with_key=True):
    disk = Path(f"{name}.img").absolute()
    subprocess.run(["cp", "--sparse=always", "--no-preserve=mode", FACTS["image"], disk], check=True)
    os.truncate(disk, 100 * GIB)
    if with_key:
        subprocess.run(["mcopy", "-i", f"{disk}@@8M", "key.pub", "::authorized_keys"], check=True)
    return disk


def blank_disk(name, gib):
    disk = Path(f"{name}.img").absolute()
    disk.touch()
    os.truncate(disk, gib * GIB)
    return disk


def put_settings(disk, content, offset="8M"):
    """Saves these bytes over the settings file of a disk's first partition."""
    command = ["mcopy", "-o", "-i", f"{disk}@@{offset}", "-", "::brood-settings.txt"]
    subprocess.run(command, input=content, check=True)


def holds(disk, secret, end=None):
    """Whether those bytes are anywhere on the disk, in a file or not."""
    with disk.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        end = end or len(content)
        position = 0
        while position < end:
            try:
                start = os.lseek(file.fileno(), position, os.SEEK_DATA)
            except OSError:
                break
            position = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            if content.find(secret, start, min(position, end)) >= 0:
                return True
    return False


def credential(name, content):
    """QEMU's option for a systemd credential."""
    return f" -smbios type=11,value=io.systemd.credential.binary:{name}={base64.b64encode(content).decode()}"


@contextmanager
def tpm(name):
    """QEMU's options for a TPM, which is the same one each time for the same name."""
    folder = Path(f"tpm-{name}").absolute()
    folder.mkdir(exist_ok=True)
    socket = folder / "socket"
    socket.unlink(missing_ok=True)
    options = ["--tpm2", "--tpmstate", f"dir={folder}", "--ctrl", f"type=unixio,path={socket}"]
    with subprocess.Popen(["swtpm", "socket", *options]) as emulator:
        try:
            eventually(socket.exists, "swtpm listens")
            yield f" -chardev socket,id=tpm,path={socket} -tpmdev emulator,id=tpm,chardev=tpm -device tpm-crb,tpmdev=tpm"
        finally:
            emulator.kill()


def drive(disk, device):
    """QEMU's options for that disk, as that device."""
    backend = f"if=none,id={disk.stem},format=raw,cache=unsafe,discard=unmap,detect-zeroes=unmap,file={disk}"
    return f" -drive {backend} -device {device},drive={disk.stem}"


def boot_drive(disk):
    return drive(disk, "nvme,serial=brood,bootindex=0")


def ssh(command):
    return subprocess.run([*SSH, command], capture_output=True, text=True)


def succeed_over_ssh(command):
    result = ssh(command)
    print(f"appliance: {command}\n{result.stderr}", end="")
    assert result.returncode == 0, f"{command} ended with {result.returncode}: {result.stdout}"
    return result.stdout


class Appliance(Host):
    def __init__(self, vm):
        super().__init__(succeed_over_ssh)
        self.vm = vm

    def console(self):
        """All that the serial port has shown, with each run of blanks and line ends as one space."""
        return " ".join(self.vm.get_console_log().split())

    def wait_for_console(self, text):
        eventually(lambda: text in self.console(), f"the console shows {text!r}")

    def refusal(self, command):
        result = ssh(command)
        assert result.returncode != 0, f"{command} succeeded"
        return result.stdout + result.stderr

    def checks(self):
        """What `brood doctor` has of the appliance itself, by name."""
        self.sh("brood-appliance status >&2")
        return {it["name"]: it for it in json.loads(self.sh("cat /run/brood-appliance/checks.json"))}

    def metrics(self):
        self.sh("brood-appliance status >&2")
        lines = self.sh("curl -fsS http://localhost:9100/metrics | grep ^brood_appliance").splitlines()
        return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}

    def write(self, path, content):
        self.sh(f"echo {base64.b64encode(content).decode()} | base64 -d >{path}")

    def power_off(self):
        self.sh("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl poweroff")
        self.wait_for_console("reboot: Power down")
        self.vm.wait_for_shutdown()

    def wait_until(self, command):
        def holds():
            # Polling takes time from the host's one CPU.
            time.sleep(5)
            return ssh(command).returncode == 0

        eventually(holds, command)

    def wait_for_blessing(self):
        self.wait_until("systemctl is-active systemd-bless-boot.service")

    def reboot(self):
        """Returns once a later boot answers."""
        boot_id = self.sh("cat /proc/sys/kernel/random/boot_id")
        self.sh("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot")
        self.wait_until(f"! grep {boot_id} /proc/sys/kernel/random/boot_id")

    def system(self):
        return self.sh("realpath /run/current-system")

    def entries(self, system):
        """The names of its entries in the boot menu."""
        return self.sh(f"grep -l {system}/init /boot/loader/entries/*").split()

    def has_passed(self, system):
        return not any("+" in entry for entry in self.entries(system))

    def new_sandbox(self):
        sandbox = self.sh("brood create base")
        self.sh(f"brood exec {sandbox} -- sh -c 'echo kept >/dev/shm/file'")
        return sandbox

    def has_its_memory(self, sandbox):
        return self.sh(f"brood exec {sandbox} -- cat /dev/shm/file") == "kept"

    def check_no_unit_failed(self):
        self.sh("systemctl is-system-running --wait || { systemctl status --failed --no-pager; false; }")


@contextmanager
def machine_with(options, kernel_params=()):
    if extra := " ".join([*FACTS["kernelParams"], *kernel_params]):
        options += f" -smbios 'type=11,value=io.systemd.boot.kernel-cmdline-extra={extra}'"
    network = f"-netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{SSH_PORT}-:22"
    vm = create_machine(
        f"{FACTS['qemu']} {network} -device virtio-net-pci,netdev=net {options}", name="appliance"
    )
    vm.start(allow_reboot=True)
    try:
        yield vm
    finally:
        vm.crash()


@contextmanager
def powered(options):
    """The power is cut at the end."""
    with machine_with(options) as vm:
        host = Appliance(vm)
        host.wait_until("true")
        yield host


def boot_operator():
    boot(operator)
    operator.succeed(
        f"umask 077 && mkdir -p /root/.ssh && echo {shlex.quote(Path('key').read_text())} >/root/.ssh/id_ed25519"
    )


def rebuild(arguments):
    operator.succeed(f"nixos-rebuild {arguments} --no-reexec --target-host root@appliance </dev/null >&2")
