"""The API on TCP: keys, what each may see and do, and TLS."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from host import (
    IMAGES,
    STATE,
    TCP,
    api,
    attempt,
    background,
    brood,
    failure,
    get,
    inspect,
    reload,
    remote,
    request,
    restarted_with,
    systemctl,
    units,
)

DESCRIPTION = json.loads((Path(__file__).parents[2] / "pkgs/brood/openapi.json").read_text())
ROUTES = [(method.upper(), path) for path, methods in DESCRIPTION["paths"].items() for method in methods]
FOR_ADMINS = (
    "/v1/disk",
    "/v1/gc",
    "/v1/pools",
    "/v1/keys",
    "/v1/host",
    "/v1/metrics",
    "/v1/imports",
    "/v1/unclaimed",
)


def call(key, method, path, body=None, **headers):
    return api(method, path, body, {"X-API-Key": key, **headers} if key else {}, address=TCP)


def test_every_route_refuses_a_missing_wrong_revoked_or_foreign_key():
    ann, bob, old = (brood("key", "create", name) for name in ("ann", "bob", "old"))
    assert re.fullmatch("e2b_[0-9a-f]{40}", ann) and call(old, "GET", "/v1/sandboxes") == (200, [])
    assert not any(ann[4:].encode() in path.read_bytes() for path in STATE.glob("state.db*"))
    assert ann not in brood("key", "ls", "--json")
    sandbox, local = brood("create", "base", "-v", "own:/own", **remote(ann)), brood("create", "base")
    brood("template", "build", "own", "--image", f"oci:{IMAGES}/tiny", **remote(ann))
    brood("key", "revoke", "old")
    assert len(ROUTES) > 50
    for method, route in ROUTES:
        paths = {route.format(id=id, command=0, port=80, name="own@ann") for id in (sandbox, local)}
        for key in (None, ann[:-1], old):
            assert call(key, method, min(paths))[0] == 401, route
        if route.startswith(FOR_ADMINS) or route.endswith("/export"):
            assert call(bob, method, min(paths))[0] == 403, route
        elif "{" in route:
            for path in paths:
                status, error = call(bob, method, path)
                assert status == 404 and "there is no" in error["message"], (path, error)

    assert [call(bob, "GET", path)[1] for path in ("/v1/sandboxes?all=true", "/v1/volumes")] == [[], []]
    assert [each["name"] for each in call(bob, "GET", "/v1/templates")[1]] == ["base"]
    stolen = {"template": "base", "volumes": [{"volume": "own@ann", "path": "/a"}]}
    for body in ({"template": "own"}, {"template": "own@ann"}, stolen):
        assert call(bob, "POST", "/v1/sandboxes", body)[0] == 404
    assert (brood("ls", "-q", **remote(ann)), inspect(sandbox)["owner"]) == (sandbox, "ann")
    assert brood("run", "own", "echo", "mine", **remote(ann)) == "mine"
    assert [each["name"] for each in get("/v1/volumes")] == ["own@ann"]


def test_only_an_admin_key_names_host_paths_opens_private_ranges_or_changes_what_is_shared():
    ann, admin = brood("key", "create", "ann"), brood("key", "create", "root", "--admin")
    private = {"allow": ["10.77.0.0/16"]}
    sandbox = brood("create", "base", **remote(ann))
    requests = [
        ("POST", "/v1/templates", {"name": "tiny", "image": f"oci:{IMAGES}/tiny"}),
        ("DELETE", "/v1/templates/tiny", None),
        ("PUT", "/v1/pools/base", {"hot": 4}),
        ("POST", "/v1/sandboxes", {"template": "base", "network": private}),
        ("PUT", f"/v1/sandboxes/{sandbox}/network", private),
    ]
    for each in requests:
        assert (call(ann, *each)[0], call(admin, *each)[0] // 100) == (403, 2), each
    assert "only an admin key may allow" in failure("save", sandbox, "open", **remote(ann))
    # The same idempotency key is another's for each.
    made = [
        call(key, "POST", "/v1/sandboxes", {"template": "base"}, **{"Idempotency-Key": "k"})
        for key in (ann, admin)
    ]
    assert [status for status, _ in made] == [201, 201]


def test_quotas_hold_for_concurrent_creates_forks_resumes_and_storage(tiny):
    ann = remote(
        brood("key", "create", "ann", "--max-sandboxes", 2, "--max-memory", "1G", "--max-storage", 1500)
    )
    clients = [background("create", "tiny", **ann) for _ in range(4)]
    first, second = (out.decode().strip() for client in clients if (out := client.communicate()[0]))
    assert "quota of 2 running sandboxes" in failure("fork", first, **ann)
    brood("pause", first, **ann)
    for arguments in [("pause", second), ("save", second, "saved"), ("volume", "create", "v", "--size", 300)]:
        assert "quota of 1500 MiB of storage" in failure(*arguments, **ann)
    assert "quota of 1024 MiB of memory" in failure("create", "tiny", "--memory", "1G", **ann)
    brood("create", "tiny", **ann)
    assert "quota of 2 running sandboxes" in failure("resume", first, **ann)


def test_quotas_hold_for_builds_and_uploads():
    key = brood("key", "create", "ann", "--max-memory", 300, "--max-storage", 10)
    build = ("template", "build", "own", "--image", f"oci:{IMAGES}/tiny")
    assert "quota of 300 MiB of memory" in failure(*build, "--memory", 400, **remote(key))
    # The image fits, and its snapshot does not.
    assert "quota of 10 MiB of storage" in failure(*build, **remote(key))
    assert call(key, "POST", "/v1/uploads", bytes(16 << 20))[1]["code"] == "over_quota"


def test_a_key_hears_only_its_own_events_and_revoking_it_cuts_its_streams():
    ann = brood("key", "create", "ann")
    with request("GET", "/v1/events", headers={"Authorization": f"Bearer {ann}"}, address=TCP) as response:
        brood("create", "base")
        sandbox = brood("create", "base", **remote(ann))
        assert json.loads(response.readline())["id"] == sandbox
    preview = urlsplit(brood("preview", sandbox, 80, **remote(ann)))

    def visit():
        return api("GET", f"/?{preview.query}", headers={"Host": preview.netloc}, address=TCP)[0]

    assert visit() == 502
    with background("exec", sandbox, "sh", "-c", "echo up; sleep 1000", **remote(ann)) as client:
        assert client.stdout.readline() == b"up\n"
        brood("key", "revoke", "ann")
        assert b"revoked" in client.stderr.read()
    successor = brood("key", "create", "ann", "--take-over")
    assert visit() == 401
    systemctl("restart", "brood.service")
    assert brood("ls", "-q", **remote(successor)) == sandbox


def test_the_cli_works_over_tls_and_a_reload_takes_a_new_certificate():
    def issue(name):
        subject = ["-subj", "/CN=brood", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        leaf = ["-addext", "basicConstraints=critical,CA:FALSE"]
        subprocess.run(
            ["openssl", "req", "-x509", *key, *subject, *leaf, *files], check=True, capture_output=True
        )
        # As an editor on Windows would save it.
        files[1].write_bytes(b"\xef\xbb\xbf" + files[1].read_bytes().replace(b"\n", b"\r\n"))
        files[1].chmod(0o644)
        return {"tls_certificate": files[3], "tls_key": files[1]}

    def trusting(files):
        return remote(key, "https://127.0.0.1:7443", BROOD_CA_FILE=str(files["tls_certificate"]))

    folder, key = Path("/run/brood-test-tls"), brood("key", "create", "ann")
    folder.mkdir()
    listener = "[Socket]\nListenStream=127.0.0.1:7443\nFileDescriptorName=tls\nService=brood.service\n"
    old, new = issue("old"), issue("new")
    with (
        units({"tls.socket": listener, "brood.service.d/tls.conf": "[Service]\nSockets=tls.socket\n"}),
        restarted_with(**old),
    ):
        systemctl("start", "tls.socket")
        assert brood("run", "-i", "base", "cat", input=b"secret", **trusting(old)) == "secret"
        assert "certificate" in failure("ls", **trusting(new))
        assert attempt("ls", **remote(key, "http://127.0.0.1:7443")).returncode == 125
        reload(**(old | {"tls_key": new["tls_key"]}))
        assert "tls_key does not suit" in get("/v1/host")["config_errors"][0]
        reload(**new)
        assert brood("ls", "-q", **trusting(new)) == ""
    shutil.rmtree(folder)
