"""Whether a machine does its job."""

import json
from collections.abc import Callable

from .commands import Failure, polls
from .flake import Machine

# Runs a command on the machine, and returns its output.
Shell = Callable[[list[str]], str]


def check(machine: Machine, shell: Shell, seconds: int, has_gone_back: bool = False) -> None:
    if machine.template is not None:
        wait_for_templates(shell, seconds)
        shell(["brood", "doctor"])
        if has_template(shell, machine.template):
            shell(["brood", "run", "--entrypoint=", machine.template, "--", "/bin/sh", "-c", ":"])
        # The template may have come with the update. The doctor's guest then has to do.
        elif not has_gone_back:
            raise Failure(f"it has no template {machine.template} to check its health in; see --template")
    if machine.is_gateway:
        wait_for_haproxy(shell, seconds)


def has_template(shell: Shell, name: str) -> bool:
    """`brood run` would take any other name for an image's, and pull a stranger's."""
    answer = shell(["brood", "template", "ls", "--json"])
    try:
        return any(template["name"] == name for template in json.loads(answer))
    except (ValueError, KeyError, TypeError):
        raise Failure(f"`brood template ls --json` did not give a list: {answer.strip()!r}") from None


def wait_for_templates(shell: Shell, seconds: int) -> None:
    # Until the new templates are built, a sandbox would come from the old ones.
    for _ in polls(seconds):
        answer = shell(["brood", "host", "--json"])
        try:
            host = json.loads(answer)
            state, applying, errors = host["state"], host["applying"], host["config_errors"]
        except (ValueError, KeyError, TypeError):
            raise Failure(f"`brood host --json` did not give a host's state: {answer.strip()!r}") from None
        if errors and not applying:
            raise Failure(f"its configuration was not applied: {'; '.join(map(str, errors))}")
        if state == "draining":
            raise Failure("it was drained during its update, and so cannot run the check's sandbox")
        if state == "ready" and not applying:
            return
    why = host.get("why_not_ready") or "its templates are still being built"
    raise Failure(f"it was not ready within {seconds} s (see --health-timeout): {why}")


def wait_for_haproxy(shell: Shell, seconds: int) -> None:
    # HAProxy tells systemd that it is active only once it has loaded its certificates and bound its ports.
    for _ in polls(seconds):
        state = shell(["systemctl", "show", "--property=ActiveState", "--value", "haproxy.service"]).strip()
        if state == "active":
            return
        if state == "failed":
            break
    raise Failure(f"haproxy.service is {state}; see `journalctl -u haproxy` there")
