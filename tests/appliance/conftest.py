"""`brood-appliance`'s logic, on a host in a folder. The tests in tests/nixos run it on real disks and links."""

import json
import subprocess

import pytest
from brood_appliance import apply, places
from brood_appliance.settings import secrets, text
from brood_appliance.settings.merged import merge


class Host:
    def __init__(self):
        self.file = apply.settings_file()
        self.told = set()
        self.declare()

    def declare(self, **facts):
        places.FACTS.write_text(json.dumps(facts))

    def boot(self, content=None):
        """Returns the mistakes, as the console has them."""
        if content is not None:
            self.file.write_bytes(content.encode() if isinstance(content, str) else content)
        return [f"{it.place}: {it.why}" for it in apply.put_in_force(waits=False)]

    def rendered(self, name):
        file = places.RUNTIME / name
        return file.read_text() if file.exists() else None

    def network(self):
        files = (places.SYSTEMD_RUNTIME / "network").glob("*")
        return {file.name.removeprefix("90-brood-"): file.read_text() for file in files}

    def seed(self, name, content):
        (places.STATE / "nocloud").mkdir(parents=True, exist_ok=True)
        (places.STATE / "nocloud" / name).write_text(content)


@pytest.fixture
def host(tmp_path, monkeypatch):
    for name in ("BOOT", "FACTS", "STATE", "RUNTIME", "SYSTEMD_RUNTIME", "BACKUP_STAMPS"):
        monkeypatch.setattr(places, name, tmp_path / name.lower())
    places.BOOT.mkdir()
    made = Host()
    monkeypatch.setattr(apply, "tell", lambda units, waits: setattr(made, "told", units))
    monkeypatch.setattr(apply.shutil, "chown", lambda path, user: None)
    monkeypatch.setattr(apply.sources, "keep_seed", lambda state: None)
    # It would fill the disk that the folder is on.
    monkeypatch.setattr(secrets, "fill", lambda descriptor: None)
    return made


@pytest.fixture
def settings_of():
    return lambda content: merge([text.parse(content, "file")])


@pytest.fixture(scope="session")
def ssh_key(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "id"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "laptop", "-f", path], check=True)
    return path.with_suffix(".pub").read_text().strip()
