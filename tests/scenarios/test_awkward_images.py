"""The images of tests/fixtures/layers.py, from a real registry to the guest."""

import contextlib
import json
import os

import pytest
from host import IMAGES, STATE, attempt, brood, failure, get, sh
from registry import LOGIN, Registry, read_image


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("public"), "127.0.0.1:5001")) as registry:
        yield registry


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    with contextlib.closing(Registry(folder, "127.0.0.1:5002", private=True)) as registry:
        yield registry


def pushed(registry, layout, tag="latest"):
    registry.push(layout, tag, read_image(layout, tag))
    return f"{registry.host}/{layout}:{tag}"


@pytest.mark.parametrize(
    ("name", "form"), [("layered", "tar+gzip"), ("names", "tar+zstd"), ("attributes", "tar")]
)
def test_the_guest_sees_what_umoci_unpacks_and_a_second_disk_is_the_same(
    name, form, public, private, tmp_path
):
    layers = json.loads(read_image(name)[0])["layers"]
    assert {it["mediaType"].rpartition(".")[2] for it in layers} == {form}
    brood("template", "build", name, "--image", pushed(public, name))
    seen = brood("run", name, "/describe-tree", "/t")
    assert seen.splitlines() == (IMAGES / f"{name}.expected").read_text().splitlines()

    disk = STATE / "images" / f"{get(f'/v1/templates/{name}')['image_id'][7:]}.erofs"
    first = disk.read_bytes()
    brood("template", "rm", name)
    brood("gc")
    assert not disk.exists()

    again = ("template", "build", name, "--image", pushed(private, name))
    assert f"docker login {private.host}" in failure(*again)
    (tmp_path / "config.json").write_text(json.dumps({"auths": {private.host: {"auth": LOGIN}}}))
    brood(*again, env={**os.environ, "DOCKER_CONFIG": str(tmp_path)})
    assert private.downloads(layers[-1]["digest"]) == 1
    assert disk.read_bytes() == first


def test_capabilities_and_hard_links_take_effect(public):
    sandbox = brood("create", pushed(public, "layered"))
    # Only the copy with file capabilities may read it.
    assert attempt("exec", "-u", "nobody", sandbox, "cat", "/t/secret").returncode == 1
    assert brood("exec", "-u", "nobody", sandbox, "/t/cat", "/t/secret") == "classified"
    assert sh(sandbox, "echo changed >/t/original; cat /t/link") == "changed"


def test_an_image_of_one_static_program_runs(public):
    assert brood("run", pushed(public, "assorted", "bare")) == "hello from 1234:5678"
