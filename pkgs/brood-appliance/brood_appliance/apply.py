"""Puts the settings in force, as files under /run that the system's own services read."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import facts, network, places
from .api import serving
from .facts import Facts
from .settings import secrets, sources
from .settings.merged import Settings
from .settings.text import Entry, Mistake
from .system import attempt, exclusively, read_json, remove_file, run, write_file


@dataclass(frozen=True)
class File:
    path: Path
    # With none, the file is removed.
    content: str
    # The units that have to hear of a change.
    readers: tuple[str, ...] = ()
    is_secret: bool = False


@dataclass(frozen=True)
class Report:
    """What the console needs of the settings. It has no secret."""

    mistakes: list[Mistake] = field(default_factory=list)
    ports: list[Entry] = field(default_factory=list)
    api_domain: str | None = None


def settings_file() -> Path:
    return places.BOOT / places.SETTINGS_NAME


def current_settings() -> Settings:
    return sources.load(settings_file(), places.STATE, facts.load().settings)


def last_report() -> Report:
    stored = read_json(places.RUNTIME / "settings.json")
    if stored is None:
        return Report()
    mistakes = [Mistake(**it) for it in stored["mistakes"]]
    return Report(mistakes, [Entry(**it) for it in stored["ports"]], stored["api_domain"])


def collect() -> list[Mistake]:
    """Takes in what the sources have now. A source that fails must not keep the others out."""
    places.STATE.mkdir(mode=0o700, exist_ok=True)
    mistakes = []
    sources.keep_credential(places.STATE)
    if sources.follows_nocloud(places.STATE):
        sources.keep_seed(places.STATE)
    try:
        sources.take_secrets(settings_file(), places.STATE)
    except OSError as error:
        mistakes.append(Mistake(places.SETTINGS_NAME, f"its secrets cannot be moved: {error}", "secret"))
    return mistakes


def put_in_force(waits: bool) -> list[Mistake]:
    """A unit must not wait for the services that it restarts, since they wait for it."""
    with exclusively("settings"):
        mistakes = collect()
        settings = current_settings()
        settings.mistakes += mistakes
        flake = facts.load()
        serving.reject_replaced_keys(settings, flake)
        readers: list[str] = []
        for file in render(settings, flake):
            if update(file):
                readers += file.readers
        report = Report(settings.mistakes, settings.named("port"), settings.get("api_domain"))
        write_file(places.RUNTIME / "settings.json", json.dumps(asdict(report)))
        # Last, since a slow disk takes minutes over it, and the host must get its address and keys regardless.
        secrets.finish_erasing(places.BOOT)
    tell(set(readers), waits)
    return settings.mistakes


def render(settings: Settings, flake: Facts) -> list[File]:
    def unless_declared(name: str) -> list[str]:
        return [] if name in flake.declared else settings.all(name)

    def servers(section: str, key: str, name: str) -> str:
        listed = " ".join(unless_declared(name))
        return f"[{section}]\n{key}=\n{key}={listed}\n" if listed else ""

    exceptions = ",".join(["localhost", "127.0.0.1", "::1", *settings.all("no_proxy")])
    proxy = "".join(
        f"http_proxy={it}\nhttps_proxy={it}\nno_proxy={exceptions}\n" for it in unless_declared("proxy")
    )
    own = places.RUNTIME
    systemd = places.SYSTEMD_RUNTIME
    return [
        File(own / "ssh/root", "".join(f"{key}\n" for key in settings.all("ssh_key"))),
        *network_files(settings),
        File(own / "hostname", "".join(unless_declared("hostname")), ("brood-hostname",)),
        File(systemd / "resolved.conf.d/brood.conf", servers("Resolve", "DNS", "dns"), ("systemd-resolved",)),
        File(
            systemd / "timesyncd.conf.d/brood.conf",
            servers("Time", "NTP", "time_server"),
            ("systemd-timesyncd",),
        ),
        File(own / "proxy.env", proxy, ("brood", "nix-daemon"), is_secret=True),
        File(serving.tls_file(), serving.certificate(settings, flake) or "", ("brood",), is_secret=True),
        File(own / "brood.toml", serving.included_configuration(settings, flake), ("brood",)),
        File(own / "firewall/api.nft", serving.firewall_rule(settings, flake), ("nftables",)),
    ]


def network_files(settings: Settings) -> list[File]:
    folder = places.SYSTEMD_RUNTIME / "network"
    earlier = {file.name: "" for file in folder.glob(f"{network.PREFIX}*")}
    wanted = earlier | network.files(settings)
    return [File(folder / name, content, ("systemd-networkd",)) for name, content in wanted.items()]


def update(file: File) -> bool:
    """Returns whether it has changed."""
    if not file.content:
        return remove_file(file.path)
    has_changed = write_file(file.path, file.content, mode=0o400 if file.is_secret else 0o644)
    if file.is_secret:
        shutil.chown(file.path, "brood")
    return has_changed


def tell(units: set[str], waits: bool) -> None:
    """At a boot none of them runs yet, and this does nothing."""
    systemctl = ["systemctl"] if waits else ["systemctl", "--no-block"]
    if "brood" in units and not serving.tls_file().exists():
        # A flake that declares its API has no such unit.
        attempt(*systemctl, "stop", "brood-https.socket")
    for unit in sorted(units):
        # One that is starting may have read its files already.
        state = attempt("systemctl", "is-active", f"{unit}.service").stdout.strip()
        if state in ("active", "activating", "reloading"):
            # The daemon takes a new socket or proxy only as it starts.
            run(*systemctl, "restart" if unit == "brood" else "reload-or-restart", f"{unit}.service")
