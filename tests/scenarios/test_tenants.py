"""Nothing that one key ran or brought reaches another."""

import hashlib
import io
import json
import tarfile

from host import IMAGES, brood, failure, remote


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
