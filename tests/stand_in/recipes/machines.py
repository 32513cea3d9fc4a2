"""What virtual machines and disk images are made with."""

import shutil
from pathlib import Path

from ..commands import run
from ..package import Package, needs

FILES = Path(__file__).with_name("files")
# No machine here has these, and without them the image is built sooner.
UNUSED_MODULES = """
    sound drivers/comedi drivers/gpu/drm/amd drivers/gpu/drm/i915 drivers/gpu/drm/nouveau drivers/gpu/drm/radeon
    drivers/gpu/drm/xe drivers/iio drivers/infiniband drivers/media drivers/net/wireless drivers/staging
""".split()


@needs("kmod")
def linux(package: Package) -> None:
    root = package.supplier.materials.host_kernel
    (modules,) = (root / "usr/lib/modules").iterdir()
    package.copy(root / f"boot/vmlinuz-{modules.name}", "bzImage")
    package.copy(root / f"boot/System.map-{modules.name}", "System.map")
    target = package.output("modules") / "lib/modules" / modules.name
    package.copy(modules, target)
    for name in UNUSED_MODULES:
        shutil.rmtree(target / "kernel" / name)
    # The machine that installs the boot loader loads modules straight from this output.
    run("depmod", "--basedir", package.output("modules"), modules.name)


@needs()
def linux_config(package: Package) -> None:
    (config,) = (package.supplier.materials.host_kernel / "boot").glob("config-*")
    package.copy(config, package.out)


@needs("qemu-utils", "libslirp0", "libvdeplug2t64", "libfdt1")
def qemu(package: Package) -> None:
    """The lab's own, since Debian's cannot run KVM's guests under emulation."""
    built = package.supplier.materials.qemu
    package.copy(built / "qemu-system-x86_64", "bin/qemu-system-x86_64")
    package.copy_into("share/qemu", built.glob("*.bin"))
    package.copy("/usr/bin/qemu-img", "bin/qemu-img")
    package.loads.append("libvdeplug_vde.so")
    package.wrap(
        "qemu-system-x86_64", "-L", f"{package.out}/share/qemu", "-global", "virtio-net-pci.romfile="
    )


@needs("ovmf-generic")
def ovmf(package: Package) -> None:
    for part in ("CODE", "VARS"):
        package.copy(f"/usr/share/OVMF/OVMF_{part}_4M.fd", package.output("fd") / f"FV/OVMF_{part}.fd")


@needs("gcc", "libc6-dev")
def lkl(package: Package) -> None:
    """Debian lacks Linux as a library, so two small programs do what NixOS uses it for."""
    script = (FILES / "cptofs.sh").read_text()
    package.write_program("bin/cptofs", f"#!{package.supplier.shell()}\n{script}")
    run(
        "gcc",
        "-shared",
        "-fPIC",
        "-o",
        package.place(package.lib / "liblkl-hijack.so"),
        FILES / "own-network.c",
    )


RECIPES = {
    "linux": linux,
    "linux-config": linux_config,
    "lkl": lkl,
    "OVMF": ovmf,
    "qemu-host-cpu-only*": qemu,
}
