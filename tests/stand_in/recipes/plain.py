"""Packages for which a copy of Debian's programs will do, or nothing at all."""

from collections.abc import Mapping

from .. import debian
from ..package import Package, Recipe, needs


def copy_programs(package: Package, *packages: str) -> None:
    package.copy_into(package.bin, debian.programs(*packages))


def programs(*packages: str, links: Mapping[str, str] = {}, files: Mapping[str, str] = {}) -> Recipe:
    """`links` gives further names to programs. `files` maps Debian's paths to places in the output."""

    def make(package: Package) -> None:
        copy_programs(package, *packages)
        for name, program in links.items():
            package.link(package.bin / name, program)
        for source, target in files.items():
            package.copy(source, target)

    return Recipe(packages, make)


def data(source_package: str, files: Mapping[str, str]) -> Recipe:
    def make(package: Package) -> None:
        for source, target in files.items():
            package.copy(source, target)

    return Recipe([source_package], make)


def blank(*files: str) -> Recipe:
    def make(package: Package) -> None:
        for file in files:
            package.write(file, "")

    return Recipe([], make)


def idle_programs(*names: str) -> Recipe:
    """They succeed and do nothing."""

    def make(package: Package) -> None:
        for name in names:
            package.copy("/usr/bin/true", package.bin / name)

    return Recipe([], make)


@needs()
def no_firmware(package: Package) -> None:
    (package.out / "lib/firmware/amd-ucode").mkdir(parents=True)


def library(source_package: str, soname: str) -> Recipe:
    return data(source_package, {str(debian.LIBRARIES / soname): f"lib/{soname}"})


SAME_NAME = """
    acl attr bc btrfs-progs cpio dash diffutils dosfstools e2fsprogs ed erofs-utils findutils git gzip haproxy hello
    iproute2 jq kexec-tools less logrotate mdadm nftables parted patch patchelf pigz podman procps restic rsync
    scdoc skopeo smartmontools socat strace swtpm umoci unzip wget xfsprogs zip
""".split()

# Nothing that is built or tested here runs these.
NEVER_RUN = """
    bash-completion bind brotli dhcpcd fortify-headers glibc-locales gmp gmp-with-cxx gnupg grafana grub
    hicolor-icon-theme isl libidn2 libmpc libressl libunistring man-db mkpasswd mpfr nano netpbm
    nix-bash-completions nixos-configuration-reference-manpage nixos-manual-html pcre2 simple-dark-gray-bootloader
    sound-theme-freedesktop texinfo texinfo-interactive time tpm2-tss vhost-device-vsock w3m xauth xwininfo
""".split()

RECIPES = {
    **{name: programs(name) for name in SAME_NAME},
    **{name: blank() for name in NEVER_RUN},
    "*-firmware*": no_firmware,
    "wireless-regdb": no_firmware,
    "microcode-intel": blank("intel-ucode.img"),
    "kmod-blacklist": blank("modprobe.conf"),
    "kmod-debian-aliases.conf": blank("."),
    "alertmanager": programs("prometheus-alertmanager", links={"alertmanager": "prometheus-alertmanager"}),
    "bash": programs("bash", links={"sh": "bash"}),
    "bash-interactive": programs("bash", links={"sh": "bash"}),
    "bash-static": programs("bash", links={"sh": "bash"}),
    "bzip2*": programs("bzip2"),
    "cargo": programs("cargo"),
    "cargo-auditable": programs("cargo-auditable"),
    "conntrack-tools": programs("conntrack"),
    "cryptsetup": programs("cryptsetup-bin"),
    "curl": programs("curl"),
    "diffutils-static": programs("diffutils"),
    "distribution": programs("docker-registry", links={"registry": "docker-registry"}),
    "dnsmasq": programs("dnsmasq-base"),
    "expat": library("libexpat1", "libexpat.so.1"),
    "findutils-static": programs("findutils"),
    "fontconfig": programs("fontconfig", files={"/etc/fonts": "etc/fonts"}),
    "gawk*": programs("gawk", links={"awk": "gawk"}),
    "gnu-config": data(
        "autotools-dev", {f"/usr/share/misc/{it}": it for it in ("config.guess", "config.sub")}
    ),
    "gnugrep*": programs("grep"),
    "gnumake*": programs("make"),
    "gnupatch-static": programs("patch"),
    "gnused*": programs("sed"),
    "gnutar*": programs("tar"),
    "gptfdisk": programs("gdisk"),
    "gzip-static": programs("gzip"),
    "hostname-debian": programs("hostname"),
    "iana-etc": data("netbase", {"/etc/protocols": "etc/protocols", "/etc/services": "etc/services"}),
    "iputils": programs("iputils-ping"),
    "libarchive": programs("libarchive-tools"),
    "libcap": programs("libcap2-bin"),
    "libfido2": library("libfido2-1", "libfido2.so.1"),
    "libisoburn": programs("xorriso"),
    "libxcrypt": library("libcrypt1", "libcrypt.so.1"),
    "libxslt": programs("xsltproc"),
    "lndir": data("xutils-dev", {"/usr/bin/lndir": "bin/lndir"}),
    "ncurses": programs("ncurses-bin", "ncurses-base", files={"/usr/share/terminfo": "share/terminfo"}),
    "node_exporter": programs(
        "prometheus-node-exporter", links={"node_exporter": "prometheus-node-exporter"}
    ),
    "nsncd": data("nsncd", {"/usr/libexec/nsncd": "bin/nsncd"}),
    "patchelf-static": programs("patchelf"),
    "pkg-config": programs(
        "pkgconf-bin",
        "pkgconf",
        links={"pkg-config": "pkgconf"},
        files={"/usr/share/aclocal/pkg.m4": "share/aclocal/pkg.m4"},
    ),
    "policy": data("golang-github-containers-common", {"/etc/containers/policy.json": "default-policy.json"}),
    "redis": programs("redis-tools", links={"redis-server": "redis-check-rdb"}),
    "ShellCheck": programs("shellcheck"),
    "squashfs": programs("squashfs-tools"),
    "systemd-minimal": programs("systemd", "udev"),
    "bcache-tools": idle_programs("make-bcache"),
    "shared-mime-info": idle_programs("update-mime-database"),
    "desktop-file-utils": idle_programs("desktop-file-validate", "update-desktop-database"),
    # No machine here has a keyboard.
    "kbd": idle_programs("loadkeys", "setfont"),
    "tinyxxd": programs("xxd"),
    "tzdata": data("tzdata", {"/usr/share/zoneinfo": "share/zoneinfo"}),
    "vde2": programs("vde-switch", "vde2"),
    "virtiofsd": data("virtiofsd", {"/usr/libexec/virtiofsd": "bin/virtiofsd"}),
    "which": data("debianutils", {"/usr/bin/which": "bin/which"}),
    "xz": programs("xz-utils", files={f"{debian.LIBRARIES}/liblzma.so.5": "lib/liblzma.so.5"}),
    "zlib": library("zlib1g", "libz.so.1"),
    "zstd": programs("zstd", files={f"{debian.LIBRARIES}/libzstd.so.1": "lib/libzstd.so.1"}),
}
