"""Flashes the appliance's image as an operator would, boots it, and runs a command there over SSH."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from machine import FAILURE, escaped, has_nested_kvm

DISK_BYTES = 100 << 30
FIRST_PARTITION = "8M"
# What QEMU's DHCP gives the appliance. This process has a network namespace to itself, where that address leads there.
ADDRESS = "10.0.2.15"
PORTS = (22, 443)
BOOT_SECONDS = 1800
FIRMWARE = Path("/usr/share/OVMF")


def flash(image: Path, run: Path) -> None:
    subprocess.run(["cp", "--sparse=always", "--no-preserve=mode", image, run / "disk.img"], check=True)
    os.truncate(run / "disk.img", DISK_BYTES)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", run / "key"], check=True)
    boot_partition = f"{run / 'disk.img'}@@{FIRST_PARTITION}"
    subprocess.run(["mcopy", "-i", boot_partition, run / "key.pub", "::authorized_keys"], check=True)
    shutil.copy(FIRMWARE / "OVMF_VARS_4M.fd", run / "variables.fd")


def processor() -> list[str]:
    if has_nested_kvm():
        return ["-accel", "kvm", "-cpu", "host", "-smp", "2"]
    return [
        # With time counted in instructions, the image's own time-outs hold however slow the emulation is.
        *("-accel", "tcg", "-cpu", "EPYC,check=off", "-smp", "1", "-icount", "shift=0"),
        # An emulated CPU does not speculate, and is very slow at the kernel's defences against that.
        *("-smbios", "type=11,value=io.systemd.boot.kernel-cmdline-extra=mitigations=off cryptomgr.notests"),
    ]


def qemu_command(qemu: Path, run: Path) -> list[str]:
    forwards = ",".join(f"hostfwd=tcp:{ADDRESS}:{port}-:{port}" for port in PORTS)
    return [
        *(str(qemu / "qemu-system-x86_64"), "-L", str(qemu), "-M", "q35", "-m", "6G", *processor()),
        *("-nodefaults", "-display", "none", "-serial", f"file:{run / 'console'}"),
        *("-drive", f"if=pflash,format=raw,readonly=on,file={FIRMWARE / 'OVMF_CODE_4M.fd'}"),
        *("-drive", f"if=pflash,format=raw,file={escaped(run / 'variables.fd')}"),
        *("-drive", f"if=none,id=disk,format=raw,cache=unsafe,file={escaped(run / 'disk.img')}"),
        *("-device", "nvme,drive=disk,serial=brood", "-device", "virtio-rng-pci"),
        *("-netdev", f"user,id=net,restrict=on,{forwards}"),
        *("-device", "virtio-net-pci,netdev=net,romfile=", "-no-reboot"),
    ]


def ssh_command(run: Path) -> list[str]:
    settings = {
        "BatchMode": "yes",
        "ConnectTimeout": "30",
        "IdentityFile": run / "key",
        "LogLevel": "error",
        "StrictHostKeyChecking": "accept-new",
        "UserKnownHostsFile": run / "known_hosts",
    }
    return ["ssh", *(f'-o{name}="{value}"' for name, value in settings.items()), f"root@{ADDRESS}"]


def comes_up(qemu: subprocess.Popen[bytes], ssh: list[str]) -> bool:
    deadline = time.monotonic() + BOOT_SECONDS
    while qemu.poll() is None and time.monotonic() < deadline:
        if subprocess.run([*ssh, "true"], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            return True
        time.sleep(2)
    return False


def run_beside(command: list[str], ssh: list[str], run: Path) -> int:
    variables = {"BROOD_TEST_SSH": shlex.join(ssh), "BROOD_TEST_CONSOLE": str(run / "console")}
    return subprocess.run(command, env=os.environ | variables).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("qemu", "image", "run"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--beside", action="store_true", help="run the command here, as a client's machine")
    parser.add_argument("command", nargs="*")
    options = parser.parse_args()

    flash(options.image, options.run)
    # QEMU passes a client at the loopback's address off as its gateway.
    subprocess.run(["ip", "route", "add", "local", ADDRESS, "dev", "lo", "src", "127.0.0.1"], check=True)
    ssh = ssh_command(options.run)
    with subprocess.Popen(qemu_command(options.qemu, options.run), stdin=subprocess.DEVNULL) as qemu:
        try:
            if comes_up(qemu, ssh):
                if options.beside:
                    return run_beside(options.command, ssh, options.run)
                remote = [shlex.join(options.command)] if options.command else []
                return subprocess.run([*ssh, *remote]).returncode
        finally:
            qemu.kill()
    console = options.run / "console"
    tail = console.read_text(errors="replace")[-6000:] if console.exists() else ""
    print(f"the appliance never answered over SSH; its console:\n{tail}", file=sys.stderr)
    return FAILURE


if __name__ == "__main__":
    sys.exit(main())
