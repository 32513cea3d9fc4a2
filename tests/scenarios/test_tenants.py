"""Nothing that one key ran or brought reaches another, and no key uses up what all share."""

import hashlib
import io
import json
import os
import tarfile

from host import IMAGES, STATE, TCP, api, brood, failure, get, reload, remote, settings


def keys(*names):
    return [remote(brood("key", "create", name)) for name in names]


def pack(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            about = tarfile.TarInfo(name)
            about.size = len(content)
            tar.addfile(about, io.BytesIO(content))
    return archive.getvalue()


def private_image():
    """The files of a Docker archive: `tiny`, with a layer that has /secret."""
    with tarfile.open(IMAGES / "tiny.docker.tar") as tar:
        (manifest,) = json.load(tar.extractfile("manifest.json"))
        config = json.load(tar.extractfile(manifest["Config"]))
        layers = {name: tar.extractfile(name).read() for name in manifest["Layers"]}
    layers["secret.tar"] = pack({"secret": b"private"})
    config["rootfs"]["diff_ids"].append(f"sha256:{hashlib.sha256(layers['secret.tar']).hexdigest()}")
    listing = [{"Config": "config.json", "Layers": list(layers)}]
    return {"manifest.json": json.dumps(listing).encode(), "config.json": json.dumps(config).encode()}, layers


def test_keys_share_no_root_disk_and_no_snapshot(tmp_path):
    ann, bob = keys("ann", "bob")
    description, layers = private_image()
    (tmp_path / "whole.tar").write_bytes(pack(description | layers))
    (tmp_path / "hollow.tar").write_bytes(pack(description))

    def build(archive):
        start = "head -c 16 /dev/urandom | md5sum >/password"
        image = f"docker-archive:{tmp_path / archive}"
        return "template", "build", "app", "--image", image, "--memory", 64, "--start", start, "--json"

    built = json.loads(brood(*build("whole.tar"), **ann))["template"]
    assert built["image_id"] == f"sha256:{hashlib.sha256(description['config.json']).hexdigest()}"
    assert "cannot use the image" in failure(*build("hollow.tar"), **bob)
    brood(*build("whole.tar"), **bob)
    passwords = {brood("run", "app", "cat", "/password", **key) for key in (ann, bob)}
    assert len(passwords) == 2
    assert not json.loads(brood(*build("whole.tar"), **ann))["changed"]


def test_a_new_key_gets_what_its_name_has_only_when_it_takes_that_over():
    (first,) = keys("ann")
    brood("volume", "create", "data", "--size", 16, **first)
    brood("run", "base", "true", **first)
    rotated = remote(brood("key", "rotate", "ann"))
    assert "valid key" in failure("ls", **first)
    assert brood("volume", "ls", "-q", **rotated) == "data@ann"

    brood("key", "revoke", "ann")
    assert "has left the volume data@ann" in failure("key", "create", "ann")
    successor = remote(brood("key", "create", "ann", "--take-over"))
    assert brood("ls", "-a", "-q", **successor)
    brood("volume", "rm", "data", **successor)
    brood("key", "revoke", "ann")
    (stranger,) = keys("ann")
    assert brood("ls", "-a", "-q", **stranger) == ""


def test_a_declared_key_rotates_by_its_hash_and_takes_over_only_when_told():
    (stored,) = keys("team")
    brood("volume", "create", "data", "--size", 16, **stored)
    brood("key", "revoke", "team")
    first, second = (json.loads(brood("key", "generate", "--json")) for _ in range(2))

    with settings(f"[keys.team]\nsha256 = '{first['sha256']}'"):
        assert "valid key" in failure("volume", "ls", **remote(first["secret"]))
        assert "set take_over" in get("/v1/host")["config_errors"][0]
        reload(f"[keys.team]\nsha256 = '{first['sha256']}'\ntake_over = true")
        reload(f"[keys.team]\nsha256 = '{second['sha256']}'")
        assert brood("volume", "ls", "-q", **remote(second["secret"])) == "data@team"
        assert get("/v1/host")["config_errors"] == []


def test_a_stored_key_that_was_hidden_does_not_get_the_declared_ones_things():
    (stored,) = keys("both")
    declared = json.loads(brood("key", "generate", "--json"))
    with settings(f"[keys.both]\nsha256 = '{declared['sha256']}'"):
        brood("volume", "create", "data", "--size", 16, **remote(declared["secret"]))
        reload()
        assert "valid key" in failure("volume", "ls", **stored)
        brood("volume", "rm", "data@both")
    assert brood("volume", "ls", "-q", **stored) == ""


def test_a_key_uses_up_neither_the_volumes_nor_the_history():
    ann, bob = keys("ann", "bob")
    brood("volume", "create", "v0", "--size", 16, **ann)
    # Links stand in for its other creates.
    links = [STATE / f"volumes/v{number}@ann.ext4" for number in range(1, 1024)]
    try:
        for link in links:
            os.link(STATE / "volumes/v0@ann.ext4", link)
        assert "quota of 1024 volumes" in failure("volume", "create", "more", "--size", 16, **ann)
        brood("volume", "create", "first", "--size", 16, **bob)
    finally:
        for link in links:
            link.unlink(missing_ok=True)

    def run_once():
        headers = {"X-API-Key": bob["env"]["BROOD_API_KEY"], "Idempotency-Key": "once"}
        body = {"sandbox": {"template": "base"}, "command": {"argv": ["true"]}}
        return api("POST", "/v1/run", body, headers, address=TCP)[0]

    with settings(history=1):
        assert run_once() == 200
        for _ in range(2):
            brood("run", "base", "true", **ann)
        assert run_once() == 409
