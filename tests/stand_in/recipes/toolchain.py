"""What stdenv is made of, and what else the guest kernels and the Rust packages are built with."""

import re
from pathlib import Path

from .. import debian
from ..commands import run
from ..debian import LIBRARIES
from ..package import Package, Recipe, needs
from .plain import copy_programs

TRIPLET = "x86_64-linux-gnu"
GCC_VERSION = "15"
GCC = [f"{it}-{GCC_VERSION}-x86-64-linux-gnu" for it in ("gcc", "g++", "cpp")]
GCC_FILES = [*GCC, f"libgcc-{GCC_VERSION}-dev", f"libstdc++-{GCC_VERSION}-dev"]
MUSL_PREFIX = "x86_64-unknown-linux-musl-"


def target_prefix(package: Package) -> str:
    return MUSL_PREFIX if package.derivation.name.startswith(MUSL_PREFIX) else ""


def copy_headers(package: Package, *packages: str) -> None:
    """Debian keeps the headers of each architecture apart, and nixpkgs does not."""
    for file in debian.files(*packages):
        for top in (f"/usr/include/{TRIPLET}", "/usr/include"):
            if file.is_relative_to(top):
                package.copy(file, package.output("dev") / "include" / file.relative_to(top))
                break


def copy_linux_headers(package: Package) -> None:
    for name in ("linux", "asm-generic", f"{TRIPLET}/asm"):
        package.copy(f"/usr/include/{name}", package.output("dev") / "include" / Path(name).name)


@needs("libc6", "libc6-dev", "libc-bin", "libc-gconv-modules-extra", "linux-libc-dev", "netbase")
def glibc(package: Package) -> None:
    libraries = [it for it in debian.files("libc6", "libc6-dev") if it.parent == LIBRARIES]
    # The empty archives belong to dynamic linking too.
    static = [it for it in libraries if re.fullmatch(r"lib(c|m|m-.*|mvec|resolv)\.a", it.name)]
    package.copy_into(package.lib, [it for it in libraries if it not in static])
    package.copy_into(package.output("static") / "lib", static)
    for script in (package.lib / "libc.so", package.lib / "libm.so", package.output("static") / "lib/libm.a"):
        script.write_text(re.sub(rf"{LIBRARIES}|/lib64", str(script.parent), script.read_text()))

    copy_headers(package, "libc6-dev")
    copy_linux_headers(package)

    # It loads this when a thread exits early.
    package.copy(LIBRARIES / "libgcc_s.so.1", "lib/libgcc_s.so.1")
    package.copy("/etc/rpc", "etc/rpc")
    # UTF-16 for SSH keys, and IBM850 for FAT.
    for name in ("gconv-modules", "gconv-modules.d", "UTF-16.so", "IBM850.so"):
        package.copy(LIBRARIES / "gconv" / name, f"lib/gconv/{name}")
    for name in ("getconf", "getent", "iconv", "locale"):
        package.copy(f"/usr/bin/{name}", package.bin / name)
    package.copy("/usr/bin/ldd", package.bin / "ldd")
    package.copy("/usr/sbin/ldconfig", package.bin / "ldconfig")
    package.copy("/usr/lib/locale/C.utf8", "lib/locale/C.utf8")
    if "getent" in package.derivation.outputs:
        package.copy("/usr/bin/getent", package.output("getent") / "bin/getent")
    # Not bash, which needs glibc first.
    package.wrap("iconv", before=f"export GCONV_PATH={package.lib}/gconv", shell=Path("/bin/sh"))


@needs("glibc-source")
def unsafe_variables(package: Package) -> None:
    """The one header of glibc's source that NixOS's setuid wrappers include."""
    (archive,) = Path("/usr/src/glibc").glob("glibc-*.tar.xz")
    header = run("tar", "--extract", "--to-stdout", "--wildcards", "--file", archive, "*/generic/unsecvars.h")
    package.write("unsecvars.h", header)


@needs("musl-dev")
def musl(package: Package) -> None:
    package.copy("/usr/include/x86_64-linux-musl", package.output("dev") / "include")
    package.copy_into("lib", Path("/usr/lib/x86_64-linux-musl").glob("*.[ao]"))


@needs("binutils-x86-64-linux-gnu")
def binutils(package: Package) -> None:
    for program in debian.programs("binutils-x86-64-linux-gnu"):
        name = program.name.removeprefix(f"{TRIPLET}-")
        package.copy(program, package.bin / f"{target_prefix(package)}{name}")


@needs(*GCC_FILES, "binutils")
def gcc(package: Package) -> None:
    # It finds its parts relative to its program, so the layout below /usr stays.
    unused = re.compile(r"lto1|lto-dump|plugin/|san\b|san_|libgomp|libitm|quadmath|/share/")
    for file in debian.files(*GCC_FILES):
        if not unused.search(str(file)) and file.name != "libstdc++.so":
            package.copy(file, file.relative_to("/usr"))
    prefix = target_prefix(package)
    for name, program in {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++", "cpp": "cpp"}.items():
        package.link(f"bin/{prefix}{name}", f"{TRIPLET}-{program}-{GCC_VERSION}")
    if prefix:
        # Debian's compiler does not know that it is a cross compiler here, and so asks for these by their plain names.
        for name in ("as", "ld"):
            package.copy(f"/usr/bin/{name}", f"libexec/gcc/{TRIPLET}/{GCC_VERSION}/{name}")
    for soname in ("libgcc_s.so.1", "libstdc++.so.6"):
        package.copy(LIBRARIES / soname, package.lib / soname)
        package.link(package.lib / soname.rpartition(".")[0], soname)
    package.library_folders.append(package.lib)


@needs("coreutils", "procps")
def coreutils(package: Package) -> None:
    copy_programs(package, "coreutils")
    package.copy("/usr/bin/kill", "bin/kill")


@needs("file")
def file_type(package: Package) -> None:
    copy_programs(package, "file")
    package.copy("/usr/lib/file/magic.mgc", "share/magic.mgc")
    package.wrap("file", before=f"export MAGIC={package.out}/share/magic.mgc")


@needs("bison", "m4")
def bison(package: Package) -> None:
    package.copy("/usr/bin/bison", "bin/bison")
    package.copy("/usr/bin/m4", "libexec/m4")
    package.copy("/usr/share/bison", "share/bison")
    package.wrap(
        "bison", before=f"export M4={package.out}/libexec/m4 BISON_PKGDATADIR={package.out}/share/bison"
    )


@needs("flex", "m4")
def flex(package: Package) -> None:
    package.copy("/usr/bin/flex", "bin/flex")
    package.copy("/usr/bin/m4", "libexec/m4")
    package.wrap("flex", before=f"export M4={package.out}/libexec/m4")


@needs("libelf-dev")
def elfutils(package: Package) -> None:
    copy_headers(package, "libelf-dev")
    package.copy(LIBRARIES / "libelf.so.1", "lib/libelf.so.1")
    package.link("lib/libelf.so", "libelf.so.1")


@needs("rustc", "libstd-rust-dev")
def rustc(package: Package) -> None:
    copy_programs(package, "rustc")
    # It takes the folder above this library for its sysroot.
    package.copy_into("lib", LIBRARIES.glob("librustc_driver-*.so"))
    package.copy("/usr/lib/rustlib", "lib/rustlib")
    package.library_folders.append(package.lib)


@needs("rust-clippy")
def clippy(package: Package) -> None:
    copy_programs(package, "rust-clippy")
    wrapper = package.supplier.graph.input(package.derivation, "rustc-wrapper")
    package.library_folders.append(Package(wrapper, package.supplier).input("rustc").lib)
    # Debian's is newer than the one that NixOS's tools were written against, and knows more lints.
    package.wrap("clippy-driver", before='set -- "$@" --cap-lints=warn')


RECIPES = {
    "binutils": binutils,
    "binutils-static": binutils,
    "bison": bison,
    "clippy": clippy,
    "coreutils*": coreutils,
    "elfutils": elfutils,
    "file": file_type,
    "flex": flex,
    "gcc": gcc,
    "glibc": glibc,
    "linux-headers*": Recipe(["linux-libc-dev"], copy_linux_headers),
    "musl*": musl,
    "rustc": rustc,
    "xgcc": gcc,
    f"{MUSL_PREFIX}binutils": binutils,
    f"{MUSL_PREFIX}gcc": gcc,
}
