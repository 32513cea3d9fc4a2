"""Which values each setting takes. What passes here is safe to put into a configuration file as it is."""

import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass

from ..system import attempt

LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
DNS_NAME = rf"(?=.{{1,253}}$){LABEL}(\.{LABEL})*"
MAC_ADDRESS = r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}"
BOND_MODES = ("active-backup", "802.3ad", "balance-alb", "balance-rr", "balance-tlb", "balance-xor")

# Returns the value in its usual form, or raises ValueError.
Check = Callable[[str], str]


@dataclass(frozen=True)
class Rule:
    check: Check
    # Completes "NAME must be".
    expected: str
    # Whether the setting may have several lines.
    repeats: bool = False
    # Whether one line may have several values, between commas or spaces.
    is_list: bool = False


def matching(pattern: str, keeps_case: bool = False) -> Check:
    def check(value: str) -> str:
        value = value if keeps_case else value.lower()
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError
        return value

    return check


def one_of(*words: str) -> Rule:
    return Rule(matching("|".join(map(re.escape, words))), f"one of {', '.join(words)}")


def list_of(check: Check, expected: str) -> Rule:
    return Rule(check, expected, repeats=True, is_list=True)


def switch(value: str) -> str:
    word = matching("yes|on|true|no|off|false")(value)
    return "yes" if word in ("yes", "on", "true") else "no"


def ip_address(value: str) -> str:
    # Python would take any text after a %.
    return str(ipaddress.ip_address(matching(r"[0-9a-f:.]+")(value)))


def address_with_prefix(value: str) -> str:
    return str(ipaddress.ip_interface(matching(r"[0-9a-f:.]+/[0-9.]+")(value)))


def server(value: str) -> str:
    return ip_address(value) if ":" in value else matching(DNS_NAME)(value)


def domain(value: str) -> str:
    # The daemon takes a name that ends in a digit for an address.
    return matching(rf"{DNS_NAME}(?<=[a-z])")(value.removeprefix("*."))


def port(value: str) -> str:
    if re.fullmatch(MAC_ADDRESS, value.lower()):
        return value.lower().replace("-", ":")
    return matching(r"[A-Za-z][\w.-]{0,14}", keeps_case=True)(value)


def number(low: int, high: int) -> Rule:
    def check(value: str) -> str:
        if not low <= int(value) <= high:
            raise ValueError
        return str(int(value))

    return Rule(check, f"a number from {low} to {high}")


def ssh_key(value: str) -> str:
    # The comment is the only part that can be in a code page, and nothing reads it.
    line = value.encode(errors="replace").decode()
    if not line.isprintable() or attempt("ssh-keygen", "-l", "-f", "-", stdin=line).returncode:
        raise ValueError
    return line


def api_key(value: str) -> str:
    words = " ".join(value.split())
    return matching(r"[a-z0-9][a-z0-9._-]{0,63} [0-9a-f]{64}( admin)?( take-over)?")(words)


SWITCH = Rule(switch, "yes or no")
DISK = matching(r"[\w /.:#+=@-]{1,200}", keeps_case=True)
DISK_EXPECTED = "a disk's serial number, or its path in /dev"

RULES = {
    "hostname": Rule(matching(LABEL), "up to 63 letters, digits and hyphens, with no domain"),
    "ssh_key": Rule(ssh_key, "an OpenSSH public key on one line, like ssh-ed25519 AAAA...", repeats=True),
    "port": list_of(port, "a network port's name or MAC address"),
    "bond": one_of(*BOND_MODES),
    "vlan": number(1, 4094),
    "mtu": number(1280, 9216),
    "address": list_of(address_with_prefix, "an address with its prefix length, like 192.0.2.7/24"),
    "gateway": list_of(ip_address, "an IP address"),
    "dns": list_of(ip_address, "an IP address"),
    "time_server": list_of(server, "a host name or an IP address"),
    "proxy": Rule(
        matching(r"https?://([\w.~%!*+=,:-]+@)?[\w.:\[\]-]+/?", keeps_case=True),
        "a URL like http://proxy.example.com:3128, with a password's symbols written as %XX",
    ),
    "no_proxy": list_of(matching(r"[\w.:/*-]+"), "a host name, a domain or an address range"),
    "api": Rule(switch, "on or off"),
    "api_domain": Rule(domain, "a domain like sandboxes.example.com"),
    "api_key": Rule(api_key, "a name, and then the hash that `brood key generate` prints", repeats=True),
    "certificate": Rule(str, "", repeats=True),
    "private_key": Rule(str, ""),
    "data_disk": Rule(DISK, DISK_EXPECTED, repeats=True),
    "mirror": SWITCH,
    "erase_data_disks": SWITCH,
    "encrypt": SWITCH,
    "install_disk": Rule(DISK, DISK_EXPECTED),
    "reinstall": Rule(
        matching(r"(keep|erase)-data( [\w.-]{1,64})?"), "keep-data or erase-data, and then any one word"
    ),
}
