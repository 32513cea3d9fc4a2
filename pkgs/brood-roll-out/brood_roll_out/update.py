"""One machine's update, and the way back.

    copy -> arm -> nixos-rebuild switch ----------------------> check -> disarm
                -> nixos-rebuild boot -> drain -> reboot -----> check -> disarm

From `arm` on, the machine's guard goes back by itself unless it keeps hearing from us. A rollback only tells the
guard not to wait, so both take the same path, and neither needs the connection to last.
"""

import contextlib
import secrets
import shlex
from collections.abc import Callable

from . import health
from .commands import Failure, polls, say
from .options import Options
from .plan import Action, Step, is_draining
from .remote import Facts, Remote, Unreachable

CHECK_SECONDS = 180
# More than host.sh allows a drain beyond its deadline.
PAUSE_SECONDS = 700


class Update:
    def __init__(self, step: Step, options: Options) -> None:
        self.step = step
        self.options = options
        self.name = step.machine.name
        self.remote = Remote(step.machine.target)
        self.reboots = step.action is Action.REBOOT
        self.how = "boot" if self.reboots else "switch"
        # Names the guard, so that two roll-outs never act on each other's.
        self.run = ""
        self.is_touched = False
        # Whether it has passed its check on the new system.
        self.passed = False

    def say(self, line: str) -> None:
        say(f"{self.name}: {line}")

    def apply(self) -> None:
        step, options = self.step, self.options
        self.say("copying")
        self.remote.copy(step.new)
        # The plan may be hours old.
        facts = self.remote.facts()
        if facts["current"] != step.previous:
            raise Failure("its system has changed since the plan was made; start again for a new plan")
        if is_draining(facts):
            self.say(Action.SKIP.value)
            return

        self.arm(step.previous)
        self.is_touched = True
        self.say(f"nixos-rebuild {self.how}")
        self.remote.rebuild(self.how, step.new, options.switch_timeout)
        if self.reboots:
            self.drain(facts)
            self.say("rebooting")
            # The connection may go down before it has brought the answer.
            with contextlib.suppress(Unreachable):
                self.guarded("asking for a reboot", "restart")
            now = self.wait("come back", options.boot_timeout, lambda now: now["boot"] != facts["boot"])
        else:
            now = self.wait("answer after the switch", options.revert_after, lambda _: True)
        if now["current"] != step.new:
            raise Failure(f"it has left the new system by itself, and runs {now['current']}")

        self.say("checking its health")
        health.check(step.machine, self.shell, options.health_timeout)
        self.passed = True
        self.guarded("confirming the update", "disarm")
        self.say("updated")

    def roll_back(self) -> None:
        step, options = self.step, self.options
        self.say("rolling back")
        # After a switch it may be out of reach for a while, and after a reboot for longer.
        patience = options.revert_after + options.switch_timeout + 2 * options.boot_timeout * self.reboots
        facts = self.wait("answer", patience, lambda _: True)
        # Judged by the host, since a confirmation may have arrived although its answer was lost.
        if self.passed and facts.get("run") != self.run and facts["profile"] == step.new:
            self.guard_again()
        elif self.passed and facts["profile"] not in (step.new, step.previous, step.bootable):
            raise Failure(f"someone else has since given it {facts['profile']}, so it is left alone")
        # This fails if the guard is already at work or done, and then it needs no telling.
        with contextlib.suppress(Failure):
            self.guarded("abandoning the update", "abandon")

        def is_back(now: Facts) -> bool:
            if now.get("run") == self.run:
                return False
            if "failure" in now:
                raise Failure(f"{now['failure']}; see `journalctl -u 'brood-revert-*'` there")
            return now["current"] == now["profile"] and now["current"] in (step.previous, step.bootable)

        now = self.wait("go back", patience, is_back)
        self.run = ""
        if is_draining(self.remote.facts()):
            self.say(f"back on {now['current']}, and draining, so unchecked")
            return
        try:
            health.check(step.machine, self.shell, options.health_timeout, has_gone_back=True)
        except Failure as error:
            raise Failure(f"it is back on {now['current']}, but not healthy: {error}") from None
        self.say(f"back on {now['current']}, and healthy")

    def guard_again(self) -> None:
        """Readies a machine whose update was confirmed for going back."""
        facts = self.remote.facts()
        if self.reboots and is_draining(facts):
            raise Failure("it has been drained since its update, and a reboot would end that drain")
        self.arm(self.step.bootable if self.reboots else self.step.previous)
        if self.reboots:
            try:
                self.drain(facts)
            except Failure:
                # It is healthy, so its sandboxes matter more than its version.
                self.guarded("keeping the update", "disarm")
                self.remote.call(
                    "`brood drain --cancel`", "brood", "drain", "--cancel", seconds=PAUSE_SECONDS
                )
                raise

    def arm(self, previous: str) -> None:
        options = self.options
        self.run = secrets.token_hex(4)
        seconds = options.revert_after, options.switch_timeout, options.boot_timeout
        systems = self.step.new, previous, self.step.bootable
        self.remote.call("arming its guard", "arm", self.run, *map(str, seconds), self.how, *systems)

    def drain(self, facts: Facts) -> None:
        if "brood" in facts:
            self.say("draining")
            seconds = self.options.drain_timeout
            self.guarded("`brood drain`", "drain", str(seconds), seconds=seconds + PAUSE_SECONDS)

    def guarded(self, what: str, *command: str, seconds: float = 90) -> str:
        return self.remote.call(what, "as", self.run, *command, seconds=seconds)

    def shell(self, command: list[str]) -> str:
        # The host keeps the deadline too, since its guard waits for the command.
        bounded = ["timeout", "--verbose", "--kill-after=10", str(CHECK_SECONDS), *command]
        guard = ["as", self.run] if self.run else []
        return self.remote.call(f"`{shlex.join(command)}`", *guard, *bounded, seconds=CHECK_SECONDS + 60)

    def wait(self, what: str, seconds: int, is_reached: Callable[[Facts], bool]) -> Facts:
        """Watches without renewing the guard's lease."""
        for _ in polls(seconds):
            try:
                now = self.remote.progress()
            except Failure as error:
                last = f"look at its console: {error}"
                continue
            if is_reached(now):
                return now
            last = f"it runs {now['current']}; see `journalctl -u 'brood-revert-*'` there"
        raise Failure(f"it did not {what} within {seconds} s; {last}")
