"""Runs the lab's QEMU, and joins the command inside it to this process's streams and exit status."""

import argparse
import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

FAILURE = 125
# virtio-serial ports 1 to 4, which guest/run-command opens by number.
PORTS = ("stdin", "stdout", "stderr", "status")


def has_nested_kvm() -> bool:
    """/dev/kvm alone proves nothing: it can be a software back end that cannot boot Linux."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    nested = [path.read_text().strip() for path in Path("/sys/module").glob("kvm_*/parameters/nested")]
    return bool(flags & {"svm", "vmx"}) and bool({"1", "Y"} & set(nested)) and os.access("/dev/kvm", os.W_OK)


def processor(icount: bool) -> list[str]:
    # The model is pinned because it changes timings by a large factor.
    if icount:
        return ["-accel", "tcg", "-cpu", "EPYC,check=off", "-smp", "1", "-icount", "shift=0,sleep=off"]
    if has_nested_kvm():
        return ["-accel", "kvm", "-cpu", "host", "-smp", "2"]
    return ["-accel", "tcg,thread=multi", "-cpu", "EPYC,check=off", "-smp", "2"]


def escaped(path: Path) -> str:
    return str(path).replace(",", ",,")


def qemu_command(options: argparse.Namespace, ports: dict[str, socket.socket]) -> list[str]:
    clock = "instruction" if options.icount else "hardware" if has_nested_kvm() else "emulated"
    kernel_line = (
        "console=ttyS0 quiet panic=-1 mitigations=off nosoftlockup no_timer_check cryptomgr.notests"
        f" cgroup_favordynmods=true systemd.show_status=error systemd.setenv=BROOD_LAB_CLOCK={clock}"
    )
    # Debian's kernel samples all memory for statistics that nobody reads here, in bursts that would land in any timing.
    kernel_line += " damon_stat.enabled=0"
    if clock == "emulated":
        # No test needs these defences of the lab's own kernel, and they slow each boot, system call and page fault.
        kernel_line += " lsm=landlock,yama audit=0 init_on_alloc=0 randomize_kstack_offset=off"
    if options.tsc_khz:
        kernel_line += f" tsc_early_khz={options.tsc_khz}"
    command = [
        *(str(options.qemu / "qemu-system-x86_64"), "-L", str(options.qemu), "-M", "q35"),
        *("-m", options.memory),
        *processor(options.icount),
        *(("-smp", "sockets=2") if options.numa else ()),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-kernel", str(options.root / "vmlinuz"), "-initrd", str(options.run / "initramfs")),
        *("-append", kernel_line, "-serial", f"file:{options.run / 'console'}"),
        # QEMU polls two descriptors for each possible port.
        *("-device", "virtio-rng-pci", "-device", f"virtio-serial-pci,max_ports={len(PORTS) + 1}"),
    ]
    for disk, snapshot in (
        (options.root / "root.img", "on"),
        (options.data, "off" if options.lasting else "on"),
    ):
        command += ["-drive", f"file={escaped(disk)},format=raw,if=virtio,snapshot={snapshot}"]
    for node in (0, 1) if options.numa else ():
        command += ["-object", f"memory-backend-ram,id=node{node},size=3G"]
        command += ["-numa", f"node,cpus={node},memdev=node{node}"]
    for tag, folder in {"src": Path("/src"), "images": options.images, "share": options.share}.items():
        if folder:
            access = "" if tag == "share" else ",readonly=on"
            command += [
                "-virtfs",
                f"local,path={escaped(folder)},mount_tag={tag},security_model=none{access}",
            ]
    for number, (name, end) in enumerate(ports.items(), start=1):
        command += ["-chardev", f"socket,id={name},fd={end.fileno()}"]
        command += ["-device", f"virtserialport,chardev={name},nr={number}"]
    if options.tap:
        mac = "02:" + hashlib.sha256(options.tap.encode()).digest()[:5].hex(":")
        command += ["-netdev", f"tap,id=link,ifname={options.tap},script=no,downscript=no"]
        command += ["-device", f"virtio-net-pci,netdev=link,mac={mac},romfile="]
    if options.shell:
        command += ["-chardev", "stdio,id=shell,signal=off", "-device", "virtconsole,chardev=shell"]
    return command


def feed(port: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := os.read(0, 65536):
            port.sendall(chunk)
    with contextlib.suppress(OSError):
        port.shutdown(socket.SHUT_WR)


def drain(port: socket.socket, descriptor: int) -> None:
    with contextlib.suppress(BrokenPipeError), port, open(descriptor, "wb", closefd=False) as out:
        while chunk := port.recv(65536):
            out.write(chunk)
            out.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("qemu", "root", "data", "images", "run", "share"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("icount", "shell", "numa", "lasting"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--memory", default="6G")
    parser.add_argument("--tap")
    parser.add_argument("--tsc-khz", type=int)
    options = parser.parse_args()

    pairs = {name: socket.socketpair() for name in PORTS}
    ours, theirs = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    qemu = subprocess.Popen(
        qemu_command(options, theirs),
        stdin=None if options.shell else subprocess.DEVNULL,
        pass_fds=[end.fileno() for end in theirs.values()],
        # Where the disks' changes go.
        env={**os.environ, "TMPDIR": str(options.run)},
    )
    for end in theirs.values():
        end.close()
    if not options.shell:
        threading.Thread(target=feed, args=[ours["stdin"]], daemon=True).start()
    drains = [
        threading.Thread(target=drain, args=[ours[name], fd]) for fd, name in ((1, "stdout"), (2, "stderr"))
    ]
    for thread in drains:
        thread.start()
    status = ours["status"].makefile().readline()
    qemu.wait()
    for thread in drains:
        thread.join()
    if status:
        return int(status)
    console = options.run / "console"
    tail = console.read_text(errors="replace")[-6000:] if console.exists() else ""
    print(f"the lab stopped before its command ended; its console:\n{tail}", file=sys.stderr)
    return FAILURE


if __name__ == "__main__":
    sys.exit(main())
