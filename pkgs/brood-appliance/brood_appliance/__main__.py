"""Looks after this appliance: its settings, its API, and the disks that hold its data."""

import argparse
import os
import sys
from pathlib import Path

from . import apply
from .api import commands as api
from .data import commands as data
from .data import opening, state
from .installer import session
from .settings.text import Mistake
from .status import smart, watch
from .system import Refusal


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="brood-appliance", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("status", help="show what the console shows")
    commands.add_parser("apply", help="put the settings in force now, and name their mistakes")

    switch = commands.add_parser("api", help="turn the API on or off").add_subparsers(
        dest="switch", required=True
    )
    on = switch.add_parser("on", help="serve the API over TLS, make a key, and print a client's variables")
    on.add_argument("--address", help="the name or address by which clients reach this host")
    on.add_argument("--domain", help="serve below this domain, whose wildcard points at this host")
    on.add_argument("--key", metavar="NAME", help="the name of the new key")
    switch.add_parser("off", help="stop serving the API; keys and sandboxes stay")

    recovery = commands.add_parser(
        "recovery-key", help="print the key that unlocks the data without the TPM, once"
    )
    recovery.add_argument("--replace", action="store_true", help="make a new one, and retire the old one")
    commands.add_parser("unlock", help="unlock the data with the recovery key on standard input")

    mirror = commands.add_parser("mirror", help="mend the mirror").add_subparsers(
        required=True, dest="action"
    )
    add = mirror.add_parser("add", help="copy the data to a disk, in place of one that is missing")
    add.add_argument("disk", help="its serial number or path")
    add.add_argument("--erase", action="store_true", help="even if it is not blank")

    # The units run these. Without a help text, they are not listed.
    for name in ("settings-service", "data-service", "smart-service"):
        commands.add_parser(name)
    commands.add_parser("status-service").add_argument("--console", action="store_true")
    installer = commands.add_parser("installer-service")
    installer.add_argument("image", type=Path)
    installer.add_argument("layout", type=Path)
    installer.add_argument("stick_guid")
    return top


def name_mistakes(mistakes: list[Mistake]) -> None:
    for mistake in mistakes:
        print(f"{mistake.place}: {mistake.why}", file=sys.stderr)


def apply_now() -> None:
    mistakes = apply.put_in_force(waits=True)
    name_mistakes(mistakes)
    if state.load().problem:
        opening.bring_up(apply.current_settings())
        data.start_brood()
    if mistakes:
        raise Refusal("the other settings are in force")


def run_service(options: argparse.Namespace) -> None:
    match options.command:
        case "settings-service":
            name_mistakes(apply.put_in_force(waits=False))
        case "data-service":
            opening.bring_up(apply.current_settings())
        case "smart-service":
            smart.examine()
        case "status-service":
            watch.watch(options.console)
        case "installer-service":
            session.main(options.image, options.layout, options.stick_guid)


def run_command(options: argparse.Namespace) -> None:
    match options.command:
        case "status":
            watch.print_status()
        case "apply":
            apply_now()
        case "api" if options.switch == "on":
            api.turn_on(options.address, options.domain, options.key)
        case "api":
            api.turn_off()
        case "recovery-key":
            data.print_recovery_key(options.replace)
        case "unlock":
            data.unlock(apply.current_settings())
        case "mirror":
            data.add_to_mirror(options.disk, options.erase)


def main() -> None:
    options = parser().parse_args()
    if os.geteuid() != 0:
        sys.exit("brood-appliance: only root can do that")
    # The daemon, sshd and networkd must get into the folders that are made for them.
    os.umask(0o022)
    try:
        if options.command.endswith("-service"):
            run_service(options)
            return
        try:
            run_command(options)
        finally:
            # So that `brood doctor` has the outcome at once.
            watch.publish()
    except Refusal as error:
        sys.exit(f"brood-appliance: {error}")


main()
