"""The host's network ports and addresses, as they are now."""

import json
from dataclasses import dataclass
from typing import Any

from .system import run

# The loopback, and the link to the sandboxes.
INTERNAL = ("lo", "brood0")


@dataclass(frozen=True)
class Address:
    ip: str
    prefix_length: int
    link: str


@dataclass(frozen=True)
class Port:
    name: str
    mac_address: str
    other_names: list[str]
    has_cable: bool


def links() -> list[Any]:
    return [
        it for it in json.loads(run("ip", "-json", "-details", "address")) if it["ifname"] not in INTERNAL
    ]


def addresses(scope: str = "global") -> list[Address]:
    """IPv4 comes first."""
    found = [
        Address(it["local"], it["prefixlen"], link["ifname"])
        for link in links()
        for it in link["addr_info"]
        if it["scope"] == scope and not it.get("temporary")
    ]
    return sorted(found, key=lambda it: ":" in it.ip)


def ports() -> list[Port]:
    return [
        Port(
            it["ifname"], it.get("permaddr", it["address"]), it.get("altnames", []), "LOWER_UP" in it["flags"]
        )
        for it in links()
        if it["link_type"] == "ether" and "info_kind" not in it.get("linkinfo", {})
    ]
