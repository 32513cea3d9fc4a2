"""System programs of Debian's that need more than a copy: other outputs, units, or a hint at where their files are."""

from pathlib import Path

from .. import debian
from ..commands import run
from ..debian import LIBRARIES
from ..package import Package, edit, needs
from .plain import copy_programs, idle_programs
from .toolchain import copy_headers

UTIL_LINUX = ["util-linux", "util-linux-extra", "mount", "fdisk", "bsdutils", "bsdextrautils", "lastlog2"]
DBUS = ["dbus-bin", "dbus-daemon", "dbus-system-bus-common", "dbus-session-bus-common", "libdbus-1-dev"]


@needs(*UTIL_LINUX, "login", "libpam-lastlog2")
def util_linux(package: Package) -> None:
    # On NixOS, su comes from shadow.
    package.copy_into(package.bin, [it for it in debian.programs(*UTIL_LINUX) if it.name != "su"])
    elsewhere = {"mount": ["mount", "umount"], "login": ["sulogin", "nologin"], "swap": ["swapon", "swapoff"]}
    for output, names in elsewhere.items():
        for name in names:
            (source,) = (it / name for it in debian.PROGRAM_FOLDERS if (it / name).exists())
            package.copy(source, package.output(output) / "bin" / name)
            package.link(package.bin / name, package.output(output) / "bin" / name)
    units = package.output("bin") / "lib/systemd/system"
    for unit in ("fstrim.service", "fstrim.timer"):
        package.copy(f"/usr/lib/systemd/system/{unit}", units / unit)
    edit(units / "fstrim.service", "/sbin/fstrim", f"{package.bin}/fstrim")
    if lastlog := package.derivation.outputs.get("lastlog"):
        package.copy(LIBRARIES / "security/pam_lastlog2.so", lastlog / "lib/security/pam_lastlog2.so")
        package.copy_below("/usr/lib/tmpfiles.d", lastlog / "lib/tmpfiles.d", ["libpam-lastlog2"])
        # Debian leaves this unit out, and NixOS starts it. There is never an old log to import.
        package.write(
            lastlog / "lib/systemd/system/lastlog2-import.service",
            "[Unit]\nConditionPathExists=/var/log/lastlog.old\n[Service]\nType=oneshot\nExecStart=/bin/sh -c :\n",
        )


@needs("passwd", "login", "uidmap", "util-linux-extra")
def shadow(package: Package) -> None:
    copy_programs(package, "passwd", "login", "uidmap")
    for name in ("newgrp", "sg"):
        package.copy(f"/usr/bin/{name}", f"bin/{name}")
    package.copy("/usr/bin/su", package.output("su") / "bin/su")


def copy_busybox(package: Package, program: Path) -> None:
    package.copy(program, "bin/busybox")
    for applet in run(program, "--list").split():
        if applet != "busybox":
            package.link(f"bin/{applet}", "busybox")


@needs()
def busybox(package: Package) -> None:
    # Unpacked, since it and the static one cannot both be installed.
    copy_busybox(package, debian.unpack("busybox") / "usr/bin/busybox")


@needs()
def static_busybox(package: Package) -> None:
    copy_busybox(package, debian.unpack("busybox-static") / "usr/bin/busybox")


@needs(*DBUS, "dbus", "dbus-user-session")
def dbus(package: Package) -> None:
    copy_programs(package, *DBUS)
    package.copy_below("/usr/share/dbus-1", "share/dbus-1", DBUS)
    for unit in ("dbus.socket", "dbus.service"):
        package.copy(f"/usr/lib/systemd/system/{unit}", f"lib/systemd/system/{unit}")
    package.relocate("lib/systemd/system/dbus.service")
    package.copy("/usr/lib/systemd/user/dbus.socket", "lib/systemd/user/dbus.socket")
    package.copy(LIBRARIES / "libdbus-1.so.3", package.lib / "libdbus-1.so.3")
    package.link(package.lib / "libdbus-1.so", "libdbus-1.so.3")
    copy_headers(package, "libdbus-1-dev")
    package.write(
        package.output("dev") / "lib/pkgconfig/dbus-1.pc",
        f"Name: dbus\nDescription: D-Bus\nVersion: 1.16\nLibs: -L{package.lib} -ldbus-1\n",
    )


@needs("nix-bin")
def nix(package: Package) -> None:
    copy_programs(package, "nix-bin")
    # Unpacked, since installing it would change the Nix that runs here.
    setup = debian.unpack("nix-setup-systemd") / "usr"
    for name in ("lib/systemd", "lib/tmpfiles.d"):
        package.copy(setup / name, name)
    package.relocate("lib/systemd/system/nix-daemon.service")
    edit(package.out / "lib/tmpfiles.d/nix-daemon.conf", "770 root nix-users", "755 root root")


@needs("openssh-common", "openssh-client", "openssh-server", "openssh-sftp-server")
def openssh(package: Package) -> None:
    copy_programs(package, "openssh-common", "openssh-client", "openssh-server")
    package.copy("/etc/ssh/moduli", "etc/ssh/moduli")
    helpers = package.out / "libexec"
    for name in ("sshd-session", "sshd-auth", "sftp-server"):
        package.copy(f"/usr/lib/openssh/{name}", helpers / name)
    package.copy("/usr/bin/mkdir", helpers / "mkdir")
    package.wrap(
        "sshd",
        f"-oSshdSessionPath={helpers}/sshd-session",
        f"-oSshdAuthPath={helpers}/sshd-auth",
        # Debian's shuts its unprivileged half into this folder.
        before=f"[[ ! -w /run ]] || {helpers}/mkdir -p /run/sshd",
    )
    # It executes its own name again for each connection.
    edit(package.bin / "sshd", 'exec -a "$0" ', "exec ")


@needs("openssl")
def openssl(package: Package) -> None:
    package.copy("/usr/bin/openssl", package.bin / "openssl")
    package.copy("/etc/ssl/openssl.cnf", "etc/ssl/openssl.cnf")
    package.wrap("openssl", before=f"export OPENSSL_CONF={package.out}/etc/ssl/openssl.cnf")


@needs("git")
def git(package: Package) -> None:
    package.copy("/usr/bin/git", "bin/git")
    helpers = [it for it in debian.files("git") if it.parent == Path("/usr/lib/git-core")]
    package.copy_into("libexec/git-core", helpers)
    package.copy("/usr/share/git-core/templates", "share/git-core/templates")
    folders = f"GIT_EXEC_PATH={package.out}/libexec/git-core GIT_TEMPLATE_DIR={package.out}/share/git-core/templates"
    package.wrap("git", before=f"export {folders}")


@needs("ca-certificates")
def certificates(package: Package) -> None:
    package.copy("/etc/ssl/certs/ca-certificates.crt", "etc/ssl/certs/ca-bundle.crt")
    (package.output("p11kit") / "etc/ssl/trust-source").mkdir(parents=True)


@needs("fakeroot")
def fakeroot(package: Package) -> None:
    package.copy("/usr/bin/fakeroot-sysv", "bin/fakeroot")
    package.copy("/usr/bin/faked-sysv", "bin/faked-sysv")
    package.copy("/usr/bin/getopt", "libexec/getopt")
    package.copy(LIBRARIES / "libfakeroot", "lib")
    package.moved[Path("/usr/bin")] = package.bin
    package.relocate("bin/fakeroot")
    edit(package.bin / "fakeroot", "`getopt ", f"`{package.out}/libexec/getopt ")
    # Nix's sandbox has one user, and refuses a real change of owner with an error that fakeroot would pass on.
    package.wrap("fakeroot", before="export FAKEROOTDONTTRYCHOWN=1")


@needs("iptables")
def iptables(package: Package) -> None:
    package.copy("/usr/sbin/xtables-nft-multi", "bin/xtables-nft-multi")
    package.copy(LIBRARIES / "xtables", package.lib / "xtables")
    package.wrap("xtables-nft-multi", before=f"export XTABLES_LIBDIR={package.lib}/xtables")
    for family in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            package.link(f"bin/{family}{suffix}", "xtables-nft-multi")


@needs("mtools", "libc-gconv-modules-extra")
def mtools(package: Package) -> None:
    copy_programs(package, "mtools")
    for name in ("gconv-modules", "gconv-modules.d", "IBM850.so"):
        package.copy(LIBRARIES / "gconv" / name, f"lib/gconv/{name}")
    package.wrap("mtools", before=f"export GCONV_PATH={package.lib}/gconv")


@needs()
def openresolv(package: Package) -> None:
    # Unpacked, since installing it would take over this root's resolv.conf.
    root = debian.unpack("openresolv")
    package.copy(root / "usr/sbin/resolvconf", "bin/resolvconf")
    package.copy(root / "usr/lib/resolvconf", "libexec/resolvconf")
    edit(package.bin / "resolvconf", "/usr/lib/resolvconf", f"{package.out}/libexec/resolvconf")


@needs("prometheus", "promtool")
def prometheus(package: Package) -> None:
    package.copy("/usr/bin/prometheus", "bin/prometheus")
    package.copy("/usr/bin/promtool", package.output("cli") / "bin/promtool")


@needs()
def envsubst(package: Package) -> None:
    # Unpacked, since gettext has a program of this name too.
    (program,) = (debian.unpack("envsubst") / "usr/bin").iterdir()
    package.copy(program, "bin/envsubst")


@needs("dmsetup")
def lvm(package: Package) -> None:
    """cryptsetup waits for these rules. No host here has logical volumes, but NixOS copies the other files."""
    package.copy("/usr/sbin/dmsetup", package.bin / "dmsetup")
    package.copy_below("/usr/lib/udev", "lib/udev", ["dmsetup"])
    for rules in (package.out / "lib/udev/rules.d").iterdir():
        package.relocate(rules)
    idle_programs("lvm").make(package)
    package.write("lib/tmpfiles.d/lvm2.conf", "")
    package.write(package.output("scripts") / "libexec/lvresize_fs_helper", "")


RECIPES = {
    "busybox": busybox,
    "busybox-static-*": static_busybox,
    "dbus": dbus,
    "envsubst": envsubst,
    "fakeroot": fakeroot,
    "git-minimal": git,
    "iptables": iptables,
    "lvm2": lvm,
    "mtools": mtools,
    "nix": nix,
    "nss-cacert": certificates,
    "openresolv": openresolv,
    "openssh": openssh,
    "openssl": openssl,
    "prometheus": prometheus,
    "shadow": shadow,
    "util-linux*": util_linux,
}
