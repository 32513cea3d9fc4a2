"""Derivations with a fixed hash."""

import base64
import hashlib
import urllib.request

from ..graph import Derivation, NoStandIn
from ..package import Package, Recipe, needs


@needs()
def crate(package: Package) -> None:
    """It is the real thing."""
    derivation = package.derivation
    with urllib.request.urlopen(derivation.attributes["urls"][0], timeout=60) as response:
        content = response.read()
    digest = base64.b64encode(hashlib.sha256(content).digest()).decode()
    if derivation.output_hash != f"sha256-{digest}":
        raise NoStandIn(f"{derivation.name} does not have the hash that its lock file gives")
    package.out.write_bytes(content)


@needs()
def linux_source(package: Package) -> None:
    package.copy(package.supplier.materials.linux_source, package.out)


def recipe_for(derivation: Derivation) -> Recipe:
    if derivation.is_crate:
        return crate
    if derivation.name.startswith("linux-6.12."):
        return linux_source
    raise NoStandIn(f"{derivation.name} is a download, for which there is no stand-in")
