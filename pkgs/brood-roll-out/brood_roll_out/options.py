"""The command line."""

import argparse
import re
from dataclasses import dataclass

# Neither part can start with a dash, which ssh would take for an option.
TARGET = re.compile(r"(\w[\w.-]*@)?[\w:\[][\w.:%\[\]-]*", re.ASCII)


@dataclass(frozen=True)
class Options:
    hosts: list[str]
    flake: str
    dry_run: bool
    yes: bool
    canary: str | None
    batch: int
    keep_updated: bool
    target: list[tuple[str, str]]
    template: str | None
    # These are in seconds.
    revert_after: int
    switch_timeout: int
    drain_timeout: int
    boot_timeout: int
    health_timeout: int


def duration(text: str) -> int:
    if (
        not (match := re.fullmatch(r"([1-9][0-9]{0,4})([smh])", text))
        or (seconds := int(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]) > 24 * 3600
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 10m or 1h, of at most a day")
    return seconds


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 up")
    return int(text)


def target(text: str) -> tuple[str, str]:
    name, _, where = text.partition("=")
    if not name or not TARGET.fullmatch(where):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=USER@ADDRESS")
    return name, where


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="brood-roll-out",
        description="Updates a flake's brood hosts and gateways in turn, and rolls back if one fails.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("hosts", nargs="*", metavar="HOST", help="names in nixosConfigurations (default: the whole fleet)")
    add("--flake", default=".", help="the fleet's flake (default: .)")
    add("--dry-run", action="store_true", help="build, say the plan, and change no host")
    add("--yes", action="store_true", help="do not ask before starting")
    add("--canary", metavar="NAME", help="the host that goes first, alone")
    add("--batch", type=count, default=1, metavar="N", help="hosts at a time after the canary (default: 1)")
    add("--keep-updated", action="store_true", help="after a failure, roll back only what failed")
    add(
        "--target",
        type=target,
        action="append",
        default=[],
        metavar="NAME=USER@ADDRESS",
        help="where to log in; a user other than root needs sudo, and Nix's trust",
    )
    add("--template", metavar="NAME", help="the template in which the health check runs /bin/sh")
    for flag, default, purpose in [
        ("--revert-after", "2m", "without contact, before a host goes back by itself"),
        ("--switch-timeout", "15m", "for nixos-rebuild to activate a system"),
        ("--drain-timeout", "10m", "for sandboxes to end before a reboot, after which they are paused"),
        ("--boot-timeout", "15m", "for a host to answer after a reboot"),
        ("--health-timeout", "15m", "for templates and pools to be ready"),
    ]:
        add(flag, type=duration, default=default, metavar="TIME", help=f"{purpose} (default: {default})")
    return Options(**vars(parser.parse_intermixed_args()))
