"""Programs that have their paths compiled in, and so are built for NixOS's from Debian's source."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import debian, store
from ..commands import run
from ..libraries import loaded_later, needs_of
from ..package import Package, edit, needs

MESON = ["gcc", "libc6-dev", "meson", "ninja-build", "pkgconf"]
BOOTED_MODULES = "/run/booted-system/kernel-modules/lib/modules"


@contextmanager
def source_of(name: str) -> Iterator[Path]:
    folder = Path("/tmp/source") / name
    store.erase(folder)
    folder.mkdir(parents=True)
    debian.unpack_source(name, folder)
    yield folder
    shutil.rmtree(folder)


def build(package: Package, source: Path, options: dict[str, object]) -> Path:
    """Installs it in its output, and returns a folder with whatever it would install elsewhere."""
    settings = {
        "prefix": package.out,
        "libdir": "lib",
        "sysconfdir": "/etc",
        "optimization": 1,
        "debug": "false",
    }
    arguments = [f"-D{name}={value}" for name, value in (settings | options).items()]
    run("meson", "setup", "--auto-features=disabled", *arguments, "build", folder=source)
    staged = source / "staged"
    run("meson", "install", "-C", "build", "--strip", "--destdir", staged, folder=source)
    shutil.move(staged / package.out.relative_to("/"), package.out)
    return staged


@needs(*MESON, "liblzma-dev", "libzstd-dev")
def kmod(package: Package) -> None:
    with source_of("kmod") as source:
        # A booted NixOS has its modules there. Its initrd has them at the usual place, and a builder's VM says where.
        edit(
            source / "libkmod/libkmod.c",
            "dirname_default_prefix, u.release",
            f'getenv("MODULE_DIR") ?: access("{BOOTED_MODULES}", F_OK) ? dirname_default_prefix : "{BOOTED_MODULES}",'
            " u.release",
        )
        edit(source / "tools/static-nodes.c", "MODULE_DIRECTORY", f'"{BOOTED_MODULES}"')
        options: dict[str, object] = {
            "xz": "enabled",
            "zstd": "enabled",
            "manpages": "false",
            "sbindir": "bin",
        }
        options |= {"zlib": "disabled", "openssl": "disabled"}
        build(package, source, options)
    if package.lib != package.out / "lib":
        shutil.move(package.out / "lib", package.place(package.lib))


@needs(*MESON, "gettext", "libcrypt-dev")
def pam(package: Package) -> None:
    with source_of("pam") as source:
        # Only this copy of the helper is setuid.
        edit(
            source / "modules/pam_unix/meson.build",
            "sbindir / 'unix_chkpwd'",
            "'/run/wrappers/bin/unix_chkpwd'",
        )
        build(
            package, source, {"pam_unix": "enabled", "i18n": "enabled", "sbindir": "bin", "examples": "false"}
        )
    package.library_folders.append(package.lib)


@needs(*MESON, "libexpat1-dev", "libsystemd-dev", "systemd-dev")
def dbus_broker(package: Package) -> None:
    with source_of("dbus-broker") as source:
        edit(source / "src/launch/launcher.c", '"/usr/share/dbus-1/s', '"/etc/dbus-1/s')
        staged = build(package, source, {})
        package.copy(staged / "usr/lib/systemd", "lib/systemd")


@needs("gcc", "libc6-dev", "libpam0g-dev", "make")
def sudo(package: Package) -> None:
    """It loads its policy from a folder that is compiled in."""
    with source_of("sudo") as source:
        options = ["--with-pam", "--with-rundir=/run/sudo", "--with-vardir=/var/db/sudo", "--sysconfdir=/etc"]
        options += ["--disable-log-server", "--disable-log-client", "--disable-openssl", "--disable-nls"]
        options += [f"--prefix={package.out}", f"--sbindir={package.bin}", "--disable-static", "CFLAGS=-O0"]
        run("./configure", *options, folder=source)
        run("make", folder=source)
        run("make", "install", f"DESTDIR={source}/staged", folder=source)
        shutil.move(source / "staged" / package.out.relative_to("/"), package.out)
    # Nothing in the store may be setuid.
    (package.bin / "sudo").chmod(0o755)
    package.library_folders.append(package.input("linux-pam").lib)


SYSTEMD_LIBRARIES = """
    libacl1-dev libarchive-dev libblkid-dev libcrypt-dev libcryptsetup-dev libcurl4-openssl-dev libfdisk-dev libfido2-dev
    libkmod-dev liblzma-dev libmount-dev libpam0g-dev libpcre2-dev libseccomp-dev libssl-dev libtss2-dev libzstd-dev
    zlib1g-dev
""".split()
# NixOS expects units or files from each of these.
SYSTEMD_FEATURES = """
    acl blkid bootloader fdisk importd kmod libarchive libcrypt libcryptsetup libcryptsetup-plugins libcurl libfido2
    libmount nspawn nss-mymachines nss-resolve openssl pam pcre2 repart seccomp tpm2 xz zlib zstd
""".split()
SYSTEMD_LEFT_OUT = """
    tests install-sysconfdir create-log-dirs translations firstboot kernel-install ldconfig mountfsd nsresourced
    storagetm sysext sysinstall split-bin
""".split()


def patch_systemd(source: Path, prefix: Path) -> None:
    # Its own rules, links and programs are in its output.
    edit(source / "src/basic/constants.h", '"/usr/lib/" n', f'"{prefix}/lib/" n')
    edit(source / "src/basic/path-util.h", 'PATH_SPLIT_BIN("/usr/local/")', f'"{prefix}/bin"')
    edit(source / "src/basic/path-util.h", 'PATH_MERGED_BIN("/usr/local/")', f'"{prefix}/bin"')
    # After the initrd, and after a switch, it must become the systemd of the system that is current.
    current = '"/run/current-system/systemd/lib/systemd/systemd"'
    edit(source / "src/core/main.c", "SYSTEMD_BINARY_PATH", current)
    # It runs from the store until the very end.
    edit(source / "src/shutdown/umount.c", '(path, "/", "/usr")', '(path, "/", "/usr", "/nix", "/nix/store")')
    edit(source / "src/shared/fstab-util.c", '"/etc"))', '"/etc", "/nix", "/nix/store"))')


def systemd_options(package: Package) -> dict[str, object]:
    util_linux = package.input("util-linux-minimal")
    keyboard = package.input("kbd")
    return {
        **dict.fromkeys(SYSTEMD_FEATURES, "enabled"),
        **dict.fromkeys(SYSTEMD_LEFT_OUT, "false"),
        "mode": "release",
        "sbat-distro": "",
        "tty-gid": 3,
        "dbus-interfaces-dir": package.out / "share/dbus-1/interfaces",
        "pamconfdir": "no",
        "sshdconfdir": "no",
        "kmod-path": package.input("kmod").bin / "kmod",
        "loadkeys-path": keyboard.bin / "loadkeys",
        "setfont-path": keyboard.bin / "setfont",
        **{f"{it}-path": util_linux.output("mount") / "bin" / it for it in ("mount", "umount")},
        **{f"{it}-path": util_linux.output("login") / "bin" / it for it in ("sulogin", "nologin")},
        **{f"{it}-path": util_linux.output("swap") / "bin" / it for it in ("swapon", "swapoff")},
    }


@needs(*MESON, *SYSTEMD_LIBRARIES, "gperf", "python3-jinja2")
def systemd(package: Package) -> None:
    options = systemd_options(package)
    print("compiling systemd, about 4 minutes", flush=True)
    with source_of("systemd") as source:
        patch_systemd(source, package.out)
        build(package, source, options)

    # NixOS picks from these what it wants, so systemd must not find them by itself.
    for name in ("systemd/system", "systemd/user", "binfmt.d", "sysctl.d", "sysusers.d", "tmpfiles.d"):
        shutil.move(package.lib / name, package.place(f"example/{name}"))
    # Debian's systemd is newer, and has dropped this unit. An empty one is masked.
    package.write("example/systemd/system/systemd-udevd-control.socket", "")
    # NixOS also copies this service, which draws QR codes.
    package.write("example/systemd/system/systemd-bsod.service", "")
    package.write("lib/systemd/systemd-bsod", "")

    package.library_folders += [package.input("kmod").lib, package.lib, package.lib / "systemd"]
    linked = [it for it in store.files(package.out) if not it.is_symlink() and needs_of(it)]
    optional = {name for file in linked for name in loaded_later(file)}
    package.loads += sorted(name for name in optional if (debian.LIBRARIES / name).exists())


RECIPES = {"dbus-broker": dbus_broker, "kmod": kmod, "linux-pam": pam, "sudo": sudo, "systemd": systemd}
