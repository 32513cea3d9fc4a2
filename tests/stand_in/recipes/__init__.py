"""Which recipe stands in for which of nixpkgs' packages."""

from fnmatch import fnmatchcase

from ..graph import Derivation, NoStandIn
from ..package import Recipe
from . import compiled, downloads, languages, machines, system, toolchain
from .plain import RECIPES as PLAIN
from .plain import blank

# By a pattern for the name without its version. The first match counts.
RECIPES: dict[str, Recipe] = {
    **PLAIN,
    **compiled.RECIPES,
    **languages.RECIPES,
    **machines.RECIPES,
    **system.RECIPES,
    **toolchain.RECIPES,
}


def recipe_for(derivation: Derivation) -> Recipe:
    if derivation.output_hash:
        return downloads.recipe_for(derivation)
    # matplotlib has it for windows, which nothing here opens. It is part of Python's source, and not in the index.
    if derivation.package.endswith("-tkinter"):
        return blank()
    # Only Python's packages have this output.
    if "dist" in derivation.outputs:
        return languages.python_package
    if derivation.name.endswith("-source-unsecvars"):
        return toolchain.unsafe_variables
    if derivation.name.startswith("perl5."):
        return languages.perl_module(derivation)
    for pattern, recipe in RECIPES.items():
        if fnmatchcase(derivation.package, pattern):
            return recipe
    raise NoStandIn(
        f"{derivation.name} has no stand-in; add {derivation.package!r} in tests/stand_in/recipes"
    )
