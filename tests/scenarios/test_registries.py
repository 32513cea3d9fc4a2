"""Pulling images, and the room that they take."""

import contextlib
import gzip
import json
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from host import PATIENCE, STATE, TCP, api, background, brood, build, failure, get, request, settings, sh
from registry import LOGIN, MIRROR, Registry, digest_of, faulty, read_image

TINY = read_image("tiny")
(LAYER,) = (it["digest"] for it in json.loads(TINY[0])["layers"])


@pytest.fixture(autouse=True)
def _an_empty_cache():
    brood("gc")


@pytest.fixture
def mirror(tmp_path):
    with contextlib.closing(Registry(tmp_path, MIRROR)) as registry:
        yield registry


def disk(kind):
    return {it["name"]: it for it in json.loads(brood("df", "--json")) if it["kind"] == kind}


def test_a_short_name_is_pulled_once_and_then_needs_no_registry(mirror):
    index = mirror.push_index(
        "library/box", "latest", {"arm64": read_image("assorted", "foreign"), "amd64": TINY}
    )
    assert "pull" in failure("run", "--pull", "never", "box:latest", "true")
    with ThreadPoolExecutor() as threads:
        names = ("box:latest", "box:latest", "box", f"box@{index}", f"{MIRROR}/library/box:amd64")
        assert list(threads.map(lambda name: brood("run", name, "echo", "hi"), names)) == ["hi"] * 5
    assert mirror.downloads(LAYER) == 1
    assert "not found" in failure("run", "box:absent", "true")
    assert "linux/arm64" in failure("run", "box:arm64", "true")

    # The tag moves to another image with the same layer.
    mirror.push("library/box", "latest", read_image("assorted", "configured"))
    assert brood("run", "box", "echo", "old") == "old"
    assert brood("run", "--pull", "always", "box", "new") == "entry new"
    assert mirror.downloads(LAYER) == 1

    mirror.close()
    brood("gc")
    assert LAYER not in disk("blob")
    assert brood("run", "box", "offline") == "entry offline"


def test_the_listing_names_each_holder_and_a_collection_spares_them(mirror):
    mirror.push("library/box", "1", TINY)
    running, paused = (brood("create", "-v", f"{name}:/v", "box:1") for name in ("a", "b"))
    sh(running, "head -c 8388608 /dev/urandom >/noise; sync")
    sh(paused, "echo kept >/note")
    brood("pause", paused)
    (unnamed,) = (it for it in get("/v1/templates") if it["name"] != "base")
    root = unnamed["image_id"][7:] + ".erofs"

    holders = {f"template {unnamed['name']}", f"sandbox {running}", f"sandbox {paused}"}
    assert set(disk("root")[root]["holders"]) == holders
    assert disk("root")[root]["bytes"] == (STATE / "images" / root).stat().st_blocks * 512
    assert disk("sandbox")[running]["bytes"] >= 8 << 20
    assert [it["holders"] for it in disk("saved").values()] == [[f"sandbox {paused}"]]
    assert (list(disk("volume")), disk("blob")[LAYER]["holders"]) == (["a", "b"], [])
    assert "template base" in brood("df")

    collected = json.loads(brood("gc", "--unnamed", "--json"))
    assert (collected["templates"], [it["name"] for it in collected["removed"]]) == ([], [LAYER])
    brood("resume", paused)
    assert sh(paused, "cat /note") == "kept"

    brood("rm", running, paused)
    assert unnamed["name"] in brood("gc", "--unnamed")
    assert ([it["name"] for it in get("/v1/templates")], disk("blob")) == (["base"], {})


def test_a_private_registry_with_its_own_authority(tmp_path, readable_folder):
    host = "127.0.0.1:5443"
    certificate = readable_folder / "ca.pem"
    key = tmp_path / "key.pem"
    login = readable_folder / "config.json"
    options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test"
    options += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    command = ["openssl", "req", "-x509", *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    login.write_text("\ufeff" + json.dumps({"auths": {f"https://{host}": {"auth": LOGIN}}}) + "\r\n")
    helper = tmp_path / "docker-credential-test"
    helper.write_text(
        f"""#!/bin/sh\n[ "$(cat)" = {host} ] && echo '{{"Username":"ann","Secret":"sesame"}}'\n"""
    )
    helper.chmod(0o755)
    (tmp_path / "config.json").write_text(json.dumps({"credHelpers": {host: "test"}}))
    run = ("run", "--pull", "always", f"{host}/team/box", "echo", "hi")
    trust = f'registries."{host}".ca_file = "{certificate}"\n'

    with contextlib.closing(Registry(tmp_path, host, (certificate, key))) as registry:
        registry.push("team/box", "latest", TINY)
        assert "certificate" in failure(*run)
        with settings(trust):
            assert f"docker login {host}" in failure(*run)
            for folder in (readable_folder, tmp_path):
                env = {**os.environ, "DOCKER_CONFIG": str(folder), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
                assert brood(*run, env=env) == "hi"
        brood("gc", "--unnamed")

        declared = f'registries."{host}".for_all_keys = true\n[templates.box]\nimage = "{host}/team/box"'
        with settings(trust + declared, docker_config=login):
            assert brood("run", "box", "echo", "declared") == "declared"
            # A key has neither the host's password nor what the host has pulled.
            tenant = {"X-API-Key": brood("key", "create", "ann")}
            wanted = {"name": "mine", "image": f"{host}/team/box"}
            status, error = api("POST", "/v1/templates", wanted, tenant, address=TCP)
            assert (status, error["code"]) == (422, "pull_failed"), error
            wanted["credential"] = {"username": "ann", "password": "sesame"}
            assert api("POST", "/v1/templates", wanted, tenant, address=TCP)[0] == 200


def test_a_faulty_registry_is_named_and_leaves_nothing():
    with faulty(TINY) as server:
        assert "does not match its digest" in failure("run", f"{server.host}/altered", "true")
        with background("template", "build", "x", "--image", f"{server.host}/stalled") as client:
            assert server.stalling.wait(PATIENCE)
            client.kill()
        assert server.abandoned.wait(PATIENCE)
        with settings(pull_timeout="3s"):
            assert "sent nothing for 3s" in failure("run", f"{server.host}/stalled", "true")
        assert LAYER not in disk("blob")

        tenant = {"X-API-Key": brood("key", "create", "ann")}
        status, error = api("POST", "/v1/templates", {"image": f"{server.host}/sound"}, tenant, address=TCP)
        assert (status, error["code"]) == (403, "forbidden"), error

        wanted = {"name": "sound", "image": f"{server.host}/sound"}
        with request("POST", "/v1/templates", wanted, {"Accept": "application/x-ndjson"}) as response:
            *events, last = map(json.loads, response)
        arrived, size = [it["bytes"] for it in events if it["event"] == "layer"], len(TINY[1][LAYER])
        assert (arrived[0], arrived[-1], last["built"]["template"]["name"]) == (0, size, "sound")


def test_a_decompression_bomb_is_refused():
    header = tarfile.TarInfo("zeros")
    header.size = 4 << 30
    layer = gzip.compress(header.tobuf()) + gzip.compress(bytes(16 << 20)) * 256
    config = json.dumps({"rootfs": {"diff_ids": [digest_of(b"")]}}).encode()
    config_part, layer_part = ({"digest": digest_of(it), "size": len(it)} for it in (config, layer))
    manifest = json.dumps({"schemaVersion": 2, "config": config_part, "layers": [layer_part]}).encode()
    with faulty((manifest, {digest_of(it): it for it in (config, layer)})) as server:
        assert "decompression bomb" in failure("run", f"{server.host}/bomb", "true")
    assert digest_of(layer) not in disk("blob")


def test_the_cache_keeps_to_its_size():
    with faulty(TINY) as server, settings(pull_cache_mib=0):
        template = build("sound", f"{server.host}/sound")["template"]
        assert set(disk("blob")) == {digest_of(TINY[0]), template["image_id"]}
