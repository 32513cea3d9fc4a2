"""`brood-appliance api on` and `off`."""

import os
import secrets
import shlex
import socket
import sys
from collections.abc import Callable

from .. import apply, facts, links
from ..data import state as data_state
from ..settings import sources, values
from ..system import Refusal, run
from . import certificates, serving

# Where Debian, macOS and Fedora keep the authorities that they trust.
SYSTEM_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt /etc/ssl/cert.pem /etc/pki/tls/certs/ca-bundle.crt"


def turn_on(address: str | None, domain: str | None, key_name: str | None) -> None:
    if data_state.load().problem:
        raise Refusal("the host's data is not mounted", "see `brood doctor`")
    changes = {"api": "on"}
    if domain:
        changes["api_domain"] = checked(values.domain, domain, "--domain must be like sandboxes.example.com")
    address = checked(
        values.server, address or reached_at(), "--address must be a host name or an IP address"
    )
    change(changes)

    settings = apply.current_settings()
    domain = settings.get("api_domain")
    authority = None
    if not certificates.given(settings):
        served = certificates.own_file().read_text() if certificates.own_file().exists() else None
        needed = serving.domain_names(settings) or {address}
        also = [address, *(it.ip for it in links.addresses())]
        own = certificates.own(needed, also, renew=True)
        if served not in (None, own):
            print("The host has a new certificate, which earlier clients need too.", file=sys.stderr)
        authority = certificates.authority_in(own)
    apply.put_in_force(waits=True)
    if not serving.tls_file().exists():
        raise Refusal("the option appliance.settings keeps the API off")

    key_name = key_name or f"client-{secrets.token_hex(2)}"
    key = run("brood", "key", "create", "--", key_name).strip()
    print(f"The API is on. Paste this into a client's shell. It has the new key {key_name}.", file=sys.stderr)
    print(client_script(address, domain, key, authority), end="")


def turn_off() -> None:
    change({"api": "off"})
    apply.put_in_force(waits=True)
    if serving.tls_file().exists():
        raise Refusal("the option appliance.settings keeps the API on")


def change(changes: dict[str, str]) -> None:
    if "api" in facts.load().declared:
        raise Refusal("this host's flake declares its API", "change services.brood.api there")
    sources.change(apply.settings_file(), changes)


def checked(check: Callable[[str], str], value: str, complaint: str) -> str:
    try:
        return check(value)
    except ValueError:
        raise Refusal(complaint) from None


def reached_at() -> str:
    """The address by which the operator came in is the likeliest to work for a client too."""
    connection = os.environ.get("SSH_CONNECTION", "").split()
    # A link-local address has a %, and no place in a URL.
    candidates = [it for it in connection[2:3] if "%" not in it] + [it.ip for it in links.addresses()]
    if not candidates:
        raise Refusal("this host has no address", "give one with --address")
    return candidates[0]


def client_script(address: str, domain: str | None, key: str, authority: str | None) -> str:
    """It has no comments, which zsh would try to run when they are pasted."""
    variables = {"E2B_API_KEY": key, "BROOD_API_KEY": key}
    if domain:
        variables |= {"E2B_DOMAIN": domain, "BROOD_HOST": f"https://api.{domain}"}
    else:
        url = f"https://[{address}]" if ":" in address else f"https://{address}"
        variables |= dict.fromkeys(
            ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "BROOD_HOST"), url
        )
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    if authority is None:
        return script
    file = f"~/.config/brood/{shlex.quote(socket.gethostname())}"
    return script + (
        "mkdir -p ~/.config/brood\n"
        f"cat >{file}.crt <<END\n{authority}END\n"
        f"export BROOD_CA_FILE={file}.crt NODE_EXTRA_CA_CERTS={file}.crt\n"
        # Python takes this file in place of the usual authorities, which the client's other requests need.
        f"cat {SYSTEM_AUTHORITIES} {file}.crt >{file}.bundle 2>/dev/null || true\n"
        f"export SSL_CERT_FILE={file}.bundle\n"
    )
