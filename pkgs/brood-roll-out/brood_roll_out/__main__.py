"""Build, look at every machine, say the plan, and only then change anything."""

import sys
import tempfile
from pathlib import Path

from . import flake, fleet, plan
from .commands import Failure, say
from .options import Options, parse
from .remote import Remote, describe

SURVEYS_AT_ONCE = 16


def survey(systems: dict[flake.Machine, str]) -> list[plan.Step]:
    steps = {}

    def look(machine: flake.Machine) -> None:
        system = systems[machine]
        steps[machine] = plan.decide(machine, system, describe(system), Remote(machine.target).facts())

    machines = list(systems)
    errors = []
    for start in range(0, len(machines), SURVEYS_AT_ONCE):
        errors += fleet.at_once(machines[start : start + SURVEYS_AT_ONCE], look)
    if errors:
        lines = [f"{machine.name}: {error}" for machine, error in errors]
        raise Failure("\n".join([*lines, "Nothing was changed. To go on regardless, name the other hosts."]))
    return [steps[machine] for machine in machines]


def confirm() -> None:
    if not sys.stdin.isatty():
        raise Failure("there is no terminal to ask on, so nothing was changed; pass --yes to go ahead")
    print("Go ahead? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure("nothing was changed")


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory(prefix="brood-roll-out-") as roots:
        steps = survey({machine: flake.build(machine, Path(roots)) for machine in flake.read(options)})
        waves = plan.waves(steps, options.canary, options.batch)
        say(f"\n{plan.table(steps, waves)}\n")
        if waves and not options.dry_run:
            if not options.yes:
                confirm()
            fleet.roll_out(waves, options)


if __name__ == "__main__":
    try:
        main(parse())
    except Failure as failure:
        sys.exit(f"brood-roll-out: {failure}")
    except KeyboardInterrupt:
        print(
            "brood-roll-out: interrupted. Updated hosts stay so, and one in mid-update goes back by itself.",
            file=sys.stderr,
        )
        sys.exit(130)
