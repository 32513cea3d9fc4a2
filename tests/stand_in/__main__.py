"""Fills the store with what those derivations need from third parties, so that Nix can build the rest."""

import argparse
import os
import sys
from pathlib import Path

from .filler import Filler
from .graph import Graph, NoStandIn
from .package import Materials


def main() -> None:
    parser = argparse.ArgumentParser(prog="stand_in", description=__doc__)
    parser.add_argument("--qemu", type=Path, required=True, help="the lab's QEMU, with its firmware")
    parser.add_argument("--host-kernel", type=Path, required=True, help="Debian's kernel package, unpacked")
    parser.add_argument("--linux-source", type=Path, required=True, help="the guest kernels' source")
    parser.add_argument("--node", type=Path, required=True, help="the prefix of conda-forge's Node.js")
    parser.add_argument("derivations", nargs="+")
    options = parser.parse_args()

    os.umask(0o022)
    graph = Graph.load(options.derivations)
    materials = Materials(options.qemu, options.host_kernel, options.linux_source, options.node)
    filler = Filler(graph, materials)
    try:
        filler.provide_for([graph[path] for path in options.derivations])
    except NoStandIn as error:
        sys.exit(f"stand_in: {error}")


main()
