"""Python, Perl and Node.js, with their libraries."""

import shutil
from pathlib import Path

from .. import debian
from ..commands import run
from ..graph import Derivation, NoStandIn
from ..package import Package, Recipe, edit, needs

VERSION = "3.13"
PYTHON = f"python{VERSION}"
SITE = f"lib/{PYTHON}/site-packages"

# Debian's Python looks in dist-packages. nixpkgs' wrappers expect site-packages, and name further folders in a variable.
SITE_CUSTOMIZE = f"""\
import os, site, sys

site.addsitedir(os.path.join(sys.prefix, "{SITE}"))
for folder in filter(None, os.environ.pop("NIX_PYTHONPATH", "").split(":")):
    site.addsitedir(folder)
"""


def compile_bytecode(folder: Path) -> None:
    # Bytecode that goes by the source's time would be stale in the store, where all times are 1.
    run(
        PYTHON,
        "-m",
        "compileall",
        "-f",
        "-qq",
        "--invalidation-mode=unchecked-hash",
        "-x",
        "tests?/|templ",
        folder,
    )


def add_ensurepip(package: Package, library: Path) -> None:
    """`python -m venv` needs it. Debian keeps it, and the wheel that it installs, in packages of their own."""
    package.copy_below(f"/usr/lib/{PYTHON}", library, [f"{PYTHON}-venv"])
    wheels = library / "ensurepip/_bundled"
    package.copy_below("/usr/share/python-wheels", wheels, ["python3-pip-whl"])
    edit(library / "ensurepip/__init__.py", "sysconfig.get_config_var('WHEEL_PKG_DIR')", f"'{wheels}'")


def add_headers(package: Package) -> None:
    package.copy(f"/usr/include/{PYTHON}", f"include/{PYTHON}")
    # The one that was copied only includes this.
    package.copy(f"/usr/include/x86_64-linux-gnu/{PYTHON}/pyconfig.h", f"include/{PYTHON}/pyconfig.h")


@needs(PYTHON, f"{PYTHON}-venv", f"lib{PYTHON}-dev", "python3-pip-whl")
def python(package: Package) -> None:
    if not package.derivation.attributes["version"].startswith(f"{VERSION}."):
        raise NoStandIn(f"nixpkgs has {package.derivation.name}, and the stand-in has {PYTHON}")
    library = package.out / "lib" / PYTHON
    package.copy(f"/usr/bin/{PYTHON}", f"bin/{PYTHON}")
    package.link("bin/python3", PYTHON)
    package.link("bin/python", PYTHON)
    package.copy_below(f"/usr/lib/{PYTHON}", library, [f"lib{PYTHON}-minimal", f"lib{PYTHON}-stdlib"])
    package.write(library / "sitecustomize.py", SITE_CUSTOMIZE)
    package.write(f"{SITE}/README.txt", "")
    (library / "EXTERNALLY-MANAGED").unlink(missing_ok=True)
    edit(library / "sysconfig/__init__.py", "prefix_scheme = 'posix_local'", "prefix_scheme = 'posix_prefix'")
    add_ensurepip(package, library)
    add_headers(package)
    compile_bytecode(library)


def install_wheel(package: Package, site: Path) -> None:
    """Debian has other versions, so these come from Python's own index. Its programs end up in bin."""
    attributes = package.derivation.attributes
    requirement = f"{attributes['pname']}=={attributes['version']}"
    run(PYTHON, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, requirement)
    if (site / "bin").exists():
        shutil.move(site / "bin", package.bin)


@needs(PYTHON)
def python_package(package: Package) -> None:
    graph = package.supplier.graph
    dependencies = graph.frontier(graph.python_dependencies(package.derivation)).packages
    for dependency in dependencies:
        package.supplier.fill(dependency)
    install_wheel(package, package.out / SITE)
    # The libraries that a wheel brings need each other, and do not all say where.
    package.library_folders += (package.out / SITE).glob("*.libs")
    if package.derivation.attributes["pname"] == "installer":
        # nixpkgs' hook names the interpreter, which here is always the running one.
        option = '    parser.add_argument("--executable")\n'
        edit(
            package.out / SITE / "installer/__main__.py",
            "    return parser\n",
            f"{option}    return parser\n",
        )
    compile_bytecode(package.out / SITE)

    interpreter = package.input("python3").bin / PYTHON
    path = ":".join(str(it.outputs["out"] / SITE) for it in [package.derivation, *dependencies])
    for program in list(package.bin.glob("*")):
        first_line, _, script = program.read_bytes().partition(b"\n")
        if first_line.startswith(b"#!"):
            program.write_bytes(f"#!{interpreter}\n".encode() + script)
            package.wrap(program.name, before=f"export NIX_PYTHONPATH={path}")


@needs(PYTHON)
def program_in_wheel(package: Package) -> None:
    install_wheel(package, package.out / SITE)
    shutil.rmtree(package.out / "lib")


@needs("perl")
def perl(package: Package) -> None:
    core = package.out / "lib/perl5/core"
    version = run("perl", "-e", "printf '%vd', $^V").rpartition(".")[0]
    package.copy("/usr/bin/perl", "bin/perl")
    package.copy(f"/usr/share/perl/{version}", core)
    package.copy(debian.LIBRARIES / "perl" / version, core)
    package.wrap("perl", before=f"export PERL5LIB=${{PERL5LIB:+$PERL5LIB:}}{core}")


def perl_module(derivation: Derivation) -> Recipe:
    name = f"lib{derivation.attributes['pname'].lower()}-perl"

    def make(package: Package) -> None:
        compiled = run("perl", "-MConfig", "-e", "print $Config{vendorarch}")
        for top in ("/usr/share/perl5", compiled):
            package.copy_below(top, "lib/perl5/site_perl", [name])

    return Recipe(["perl", name], make)


@needs()
def node(package: Package) -> None:
    """Debian's needs files in /usr/share and has changed npm, so this is conda-forge's."""
    prefix = package.supplier.materials.node
    package.copy(prefix / "bin/node", "bin/node")
    package.library_folders.append(prefix / "lib")
    # Its OpenSSL would look below that prefix, which not every user may enter.
    package.wrap("node", before="export OPENSSL_CONF=/dev/null")
    npm = package.output("npm") / "lib/node_modules/npm"
    package.copy(prefix / "lib/node_modules/npm", npm)
    for name in ("npm", "npx"):
        edit(npm / f"bin/{name}-cli.js", "#!/usr/bin/env node", f"#!{package.bin}/node")
        package.link(package.output("npm") / "bin" / name, npm / f"bin/{name}-cli.js")


RECIPES = {
    "nodejs-slim": node,
    "perl": perl,
    "python3": python,
    "ruff": program_in_wheel,
    "ty": program_in_wheel,
}
