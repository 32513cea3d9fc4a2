"""What somebody at the console needs to know."""

import json
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import apply, links, places
from ..api import serving
from ..facts import Facts
from ..system import attempt
from .checks import Check
from .condition import Condition

HOST_KEY = Path("/etc/ssh/ssh_host_ed25519_key.pub")
# Wherever sshd looks for root's keys.
KEY_FILES = (
    "/run/brood-appliance/ssh/root",
    "/run/brood-ssh-keys/root",
    "/root/.ssh/authorized_keys",
    "/etc/ssh/authorized_keys.d/root",
)


@dataclass(frozen=True)
class Summary:
    name: str
    version: str
    health: str
    addresses: list[str]
    fingerprint: str
    api: str
    data: str
    problems: list[Check]
    # These change all the time on a busy host, which is no reason to fill a serial console's log.
    load: str = field(compare=False)
    pools: list[str] = field(compare=False)


def gather(facts: Facts, condition: Condition, checks: list[Check]) -> Summary:
    addresses = links.addresses()
    reachable_at = addresses[0].ip if addresses else "ADDRESS"
    host = ask("host")
    pools = (ask("pool", "ls") if host else None) or []
    problems = [
        *problems_of_access(addresses),
        *(it for it in checks if it.status != "passed"),
        *problems_of_daemon(host, pools),
    ]
    return Summary(
        name=socket.gethostname(),
        version=facts.version,
        health=health(host),
        # With no other, a neighbour can still come in by a link-local one.
        addresses=[f"{it.ip}/{it.prefix_length} on {it.link}" for it in addresses or links.addresses("link")],
        fingerprint=fingerprint(),
        api=api(facts, reachable_at),
        data=data(condition),
        problems=problems,
        load=load(host),
        pools=[pool_line(it) for it in pools],
    )


def ask(*arguments: str) -> Any:
    """Gives None if the daemon does not run. A request would start it, even if the operator had stopped it."""
    if attempt("systemctl", "is-active", "--quiet", "brood.service").returncode:
        return None
    answer = attempt("timeout", "10", "brood", *arguments, "--json")
    return None if answer.returncode else json.loads(answer.stdout)


def health(host: Any) -> str:
    if host is None:
        return "brood is not running; see `systemctl status brood` if this lasts"
    return {"warming": "building templates and filling pools"}.get(host["state"], str(host["state"]))


def load(host: Any) -> str:
    if host is None:
        return ""
    capacity = host["capacity"]
    memory = f"{capacity['memory_available_mib'] / 1024:.1f} GiB of memory"
    return (
        f"{capacity['sandboxes']} sandboxes; {memory} and {capacity['disk_free_mib'] >> 10} GiB of disk free"
    )


def pool_line(pool: Any) -> str:
    ready = pool["hot"] + pool["parked"]
    return f"{pool['template']}: {ready} of {pool['target_hot'] + pool['target_parked']} ready"


def fingerprint() -> str:
    words = attempt("ssh-keygen", "-l", "-f", HOST_KEY).stdout.split()
    return f"{words[1]} (ED25519)" if words else "no host key yet"


def api(facts: Facts, address: str) -> str:
    if "api" in facts.declared:
        return "as this host's flake declares"
    if not serving.tls_file().exists():
        return f"off; turn it on with: ssh root@{address} brood-appliance api on"
    domain = apply.last_report().api_domain
    return f"on, at https://api.{domain}" if domain else f"on, at port {serving.PORT}"


def data(condition: Condition) -> str:
    if not places.DATA.is_mount():
        return "not mounted"
    encryption = "encrypted" if condition.data.encrypted_device else "not encrypted"
    return f"{encryption}, mirrored" if condition.mirror else encryption


def problems_of_access(addresses: list[links.Address]) -> Iterator[Check]:
    settings = f"{places.SETTINGS_NAME} on the first partition"
    if not addresses:
        ports = [
            f"{it.name} ({it.mac_address}, {'up' if it.has_cable else 'no link'})" for it in links.ports()
        ]
        found = f"this host has no address; its ports are: {', '.join(ports) or 'none'}"
        yield Check("network", "warning", found, f"connect it to DHCP, or set address in {settings}")
    if not any(Path(it).exists() and Path(it).stat().st_size for it in KEY_FILES):
        yield Check("ssh", "warning", "root has no SSH key", f"set ssh_key in {settings}")


def problems_of_daemon(host: Any, pools: list[Any]) -> Iterator[Check]:
    # /dev/kvm is made ahead of the driver, and so proves nothing.
    if not Path("/sys/class/misc/kvm").exists():
        yield Check("kvm", "failed", "KVM is missing", "turn on virtualisation in the firmware's setup")
    for error in host["config_errors"] if host else []:
        yield Check("config", "warning", error, "see `brood doctor`")
    if host and host["capacity"]["disk_free_mib"] < host["capacity"]["disk_reserve_mib"]:
        yield Check("disk", "warning", "the data disk is full", "see `brood df`")
    for pool in pools:
        if pool["last_error"]:
            yield Check(
                "pool", "warning", f"the pool of {pool['template']} fails to fill", "see `brood pool ls`"
            )
    listed = attempt("systemctl", "list-units", "--failed", "--output=json").stdout
    if units := [it["unit"] for it in json.loads(listed or "[]")]:
        yield Check("units", "warning", f"{', '.join(units)} failed", f"see `journalctl -u {units[0]}`")
