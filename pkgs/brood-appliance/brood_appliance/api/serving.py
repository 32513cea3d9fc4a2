"""The files through which the daemon, its socket and the firewall learn of the API."""

import json
from pathlib import Path

from .. import places
from ..facts import Facts
from ..settings.merged import Settings
from . import certificates

PORT = 443


def tls_file() -> Path:
    """The socket listens only while this exists."""
    return places.RUNTIME / "tls.pem"


def is_on(settings: Settings, facts: Facts) -> bool:
    return settings.get("api") == "yes" and "api" not in facts.declared


def reject_replaced_keys(settings: Settings, facts: Facts) -> None:
    """A key that the flake has rotated would come back if the flake's were revoked, so its line has to go."""
    for key in settings.named("api_key"):
        name, sha256 = key.value.split()[:2]
        if name in facts.keys or sha256 in facts.keys.values():
            settings.reject(key, "the flake has taken this key over; delete the line, or it may come back")


def domain_names(settings: Settings) -> set[str]:
    return {f"*.{domain}" for domain in settings.all("api_domain")}


def certificate(settings: Settings, facts: Facts) -> str | None:
    given = certificates.given(settings)
    if not is_on(settings, facts):
        return None
    addresses = [it.partition("/")[0] for it in settings.all("address")]
    return given or certificates.own(domain_names(settings), also=["localhost", *addresses])


def included_configuration(settings: Settings, facts: Facts) -> str:
    """The keys stay in force beside a flake's API, since to drop one is to revoke it."""
    lines = []
    if is_on(settings, facts):
        lines += [f"{name} = {json.dumps(str(tls_file()))}" for name in ("tls_certificate", "tls_key")]
        if "preview_url" not in facts.declared:
            lines += [f'preview_url = "https://{domain}"' for domain in settings.all("api_domain")]
    for key in settings.all("api_key"):
        name, sha256, *flags = key.split()
        lines += [f'[keys."{name}"]', f'sha256 = "{sha256}"']
        lines += [f"{flag.replace('-', '_')} = true" for flag in flags]
    return "".join(f"{line}\n" for line in lines)


def firewall_rule(settings: Settings, facts: Facts) -> str:
    return f"tcp dport {PORT} accept\n" if is_on(settings, facts) else ""
