"""The fleet as its flake declares it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .commands import Failure, run, say
from .options import TARGET, Options

NIX = ["nix", "--extra-experimental-features", "nix-command flakes"]
EVALUATION_SECONDS = 3600
# A build may include kernels.
BUILD_SECONDS = 12 * 3600


@dataclass(frozen=True)
class Machine:
    name: str
    # USER@ADDRESS
    target: str
    is_gateway: bool
    # Where its health check runs. None on a machine that is only a gateway.
    template: str | None
    derivation: str


def evaluate(installable: str, function: str) -> Any:
    command = [*NIX, "eval", "--json", "--apply", function, "--", installable]
    return json.loads(run(f"evaluating {installable}", command, EVALUATION_SECONDS, show_progress=True))


def read(options: Options) -> list[Machine]:
    if "#" in options.flake:
        raise Failure(f"--flake {options.flake} names an output; give the flake alone, and hosts after it")
    configurations = f"{options.flake}#nixosConfigurations"
    names = evaluate(configurations, "builtins.attrNames")
    for name in [*options.hosts, *dict(options.target)]:
        if name not in names:
            raise Failure(f"{configurations} has no {name}; it has {', '.join(names)}")

    inventory = Path(__file__).with_name("inventory.nix").read_text()
    machines = []
    # One evaluation each, since Nix frees little of the memory that a system takes.
    for name in dict.fromkeys(options.hosts or names):
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
            raise Failure(f"{name!r} in {configurations} is not a host name; rename it, or name the others")
        say(f"{name}: evaluating")
        if declared := evaluate(f'{configurations}."{name}".config', inventory):
            machines.append(machine(name, declared, options))
        elif options.hosts:
            raise Failure(f"{name} is neither a brood host nor a gateway; update it with nixos-rebuild")
    if not machines:
        raise Failure(f"{configurations} has no brood host and no gateway; give the fleet's with --flake")
    return machines


def machine(name: str, declared: dict[str, Any], options: Options) -> Machine:
    target = dict(options.target).get(name) or declared["address"] or name
    if not TARGET.fullmatch(target):
        raise Failure(f"{name}'s address, {target!r}, is of no use to ssh; give --target {name}=USER@ADDRESS")
    template = None
    if declared["isHost"]:
        template = options.template or next(iter(declared["templates"]), None)
        if template is None:
            raise Failure(f"{name} declares no template to check its health in; name one with --template")
    target = target if "@" in target else f"root@{target}"
    return Machine(name, target, declared["isGateway"], template, declared["derivation"])


def build(machine: Machine, roots: Path) -> str:
    """Returns the system's path, which a link in `roots` keeps from the garbage collector."""
    say(f"{machine.name}: building")
    link = roots / machine.name
    command = [*NIX, "build", "--out-link", str(link), f"{machine.derivation}^out"]
    run(f"building {machine.name}", command, BUILD_SECONDS, show_progress=True)
    return str(link.readlink())
