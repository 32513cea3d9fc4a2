"""Things that exist in the lab, for generated requests to name. With random names alone, all would be 404."""

import functools
import os

import requests

URL = os.environ["BROOD_TEST_URL"]
# It only ends a request that would otherwise hang.
PATIENCE = 120
FOLDER = "/tmp/api"
FILE = f"{FOLDER}/file"
CHECKPOINT = "checkpoint"
# These turn most generated sizes and counts into a quick refusal.
QUOTAS = {"sandboxes": 3, "vcpus": 3, "memory_mib": 768, "storage_mib": 2048, "templates": 1}


class Client:
    def __init__(self, key):
        self.headers = {"Authorization": f"Bearer {key}"}

    def send(self, method, path, **options):
        return requests.request(method, URL + path, headers=self.headers, timeout=PATIENCE, **options)

    def __call__(self, method, path, **options):
        response = self.send(method, path, **options)
        assert response.ok, f"{method} {path}: {response.text}"
        return response.json() if response.content else None


class World:
    """Each thing is made when a request first needs it."""

    def __init__(self):
        self.admin = Client(os.environ["BROOD_TEST_ADMIN_KEY"])
        self.tenant = Client(
            self.admin("POST", "/v1/keys", json={"name": "tenant", "quotas": QUOTAS})["secret"]
        )

    @functools.cached_property
    def sandbox(self):
        return self.tenant("POST", "/v1/sandboxes", json={"template": "base"})["id"]

    @functools.cached_property
    def undoable_sandbox(self):
        """It has one step to undo."""
        request = {"sandbox": {"template": "base", "undoable": True}, "command": {"argv": ["true"]}}
        return self.tenant("POST", "/v1/run", json={**request, "keep": True})["sandbox"]["id"]

    def take_checkpoint(self):
        """Returns the name of a checkpoint of the sandbox, which is taken if it is missing."""
        path = f"/v1/sandboxes/{self.sandbox}/checkpoints"
        if CHECKPOINT not in [each["name"] for each in self.tenant("GET", path)]:
            self.tenant("POST", path, json={"name": CHECKPOINT})
        return CHECKPOINT

    def start(self, **command):
        return self.tenant("POST", f"/v1/sandboxes/{self.sandbox}/commands", json=command)["command"]

    @functools.cached_property
    def running_command(self):
        return self.start(argv=["cat"], stdin=True, tty={"rows": 24, "columns": 80})

    @functools.cached_property
    def short_command(self):
        return self.start(argv=["echo", "output"])

    @functools.cached_property
    def file(self):
        self.tenant("PUT", f"/v1/sandboxes/{self.sandbox}/files", params={"path": FILE}, data=b"contents")
        return FILE

    @functools.cached_property
    def volume(self):
        return self.tenant("POST", "/v1/volumes", json={"name": "volume", "size_mib": 16})["name"]

    @functools.cached_property
    def key(self):
        self.admin.send("DELETE", "/v1/keys/spare")
        return self.admin("POST", "/v1/keys", json={"name": "spare"})["name"]

    def remove_sandbox(self):
        for name in ("running_command", "short_command", "file"):
            vars(self).pop(name, None)
        if sandbox := vars(self).pop("sandbox", None):
            self.tenant("DELETE", f"/v1/sandboxes/{sandbox}")

    def recover(self, path):
        """After a request that may have made, changed or removed something."""
        for name in ("running_command", "short_command", "file", "key"):
            vars(self).pop(name, None)
        if path.endswith("/drain"):
            self.admin("DELETE", path)
        elif "/volumes" in path:
            vars(self).pop("volume", None)
            for volume in self.tenant("GET", "/v1/volumes"):
                self.tenant("DELETE", f"/v1/volumes/{volume['name']}")
        elif path.endswith("/save"):
            for template in self.tenant("GET", "/v1/templates"):
                if template["name"] != "base":
                    self.tenant("DELETE", f"/v1/templates/{template['name']}")
        elif "/files" not in path and "/commands" not in path:
            vars(self).pop("undoable_sandbox", None)
            ours = vars(self).pop("sandbox", None)
            for sandbox in self.tenant("GET", "/v1/sandboxes"):
                if (sandbox["id"], sandbox["state"], sandbox["expires_at"]) == (ours, "running", None):
                    self.sandbox = ours
                else:
                    self.tenant("DELETE", f"/v1/sandboxes/{sandbox['id']}")
