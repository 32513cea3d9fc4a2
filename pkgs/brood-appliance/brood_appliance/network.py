"""The uplink's files for systemd-networkd.

A link goes by the first file that matches it. These sort after a flake's own and before NixOS's default of DHCP, so a
flake takes over each port that it speaks of, and a host never loses its address to a flake that is silent.
"""

import re

from .settings.merged import NETWORK, Settings
from .settings.values import MAC_ADDRESS

PREFIX = "90-brood-"
BOND = "bond0"


def files(settings: Settings) -> dict[str, str]:
    """By name."""
    if not any(settings.get(name) for name in NETWORK):
        return {}
    bond = settings.get("bond")
    vlan = settings.get("vlan")
    mtu = f"[Link]\nMTUBytes={settings.get('mtu')}\n" if settings.get("mtu") else ""
    found = {}

    # From the top down: each layer says what the one below it does.
    role = addressing(settings)
    if vlan:
        name = f"vlan{vlan}"
        found["vlan.netdev"] = f"[NetDev]\nName={name}\nKind=vlan\n[VLAN]\nId={vlan}\n"
        found["vlan.network"] = f"[Match]\nName={name}\n{mtu}{role}"
        role = carrying(settings, f"VLAN={name}")
    if bond:
        found["bond.netdev"] = f"[NetDev]\nName={BOND}\nKind=bond\n[Bond]\nMode={bond}\nMIIMonitorSec=100ms\n"
        found["bond.network"] = f"[Match]\nName={BOND}\n{mtu}{role}"
        role = f"[Network]\nBond={BOND}\n"
    for number, match in enumerate([match_port(it) for it in settings.all("port")] or [""]):
        # A port has no kind, whereas a bond or a VLAN may have its MAC address too.
        found[f"port-{number}.network"] = f"[Match]\nType=ether\nKind=!*\n{match}{mtu}{role}"
    return {PREFIX + name: content for name, content in found.items()}


def match_port(port: str) -> str:
    return f"PermanentMACAddress={port}\n" if re.fullmatch(MAC_ADDRESS, port) else f"Name={port}\n"


def is_in_doubt(settings: Settings) -> bool:
    """Then DHCP runs too, as one more chance for SSH."""
    return bool(settings.doubts(*NETWORK))


def addressing(settings: Settings) -> str:
    addresses = settings.all("address")
    has_ipv4 = any("." in it for it in addresses)
    text = f"[Network]\nDHCP={'no' if has_ipv4 and not is_in_doubt(settings) else 'yes'}\n"
    text += "".join(f"Address={it}\n" for it in addresses)
    # Hosting companies often give a gateway outside the address's own range.
    return text + "".join(f"[Route]\nGateway={it}\nGatewayOnLink=yes\n" for it in settings.all("gateway"))


def carrying(settings: Settings, line: str) -> str:
    if is_in_doubt(settings):
        return f"[Network]\n{line}\nDHCP=yes\n"
    return f"[Network]\n{line}\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n"
