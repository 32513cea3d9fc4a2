"""From images to templates."""

import json
import os
import shutil

from host import IMAGES, STATE, brood, build, failure, get, sh


def files_on_disk():
    stored = (path for kind in ("images", "disks", "snapshots") for path in (STATE / kind).rglob("*"))
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in stored}


def test_a_template_is_named_by_content_and_an_identical_build_does_nothing(tiny):
    before = files_on_disk()
    for image in (
        f"oci:{IMAGES}/tiny",
        f"oci:{IMAGES}/tiny-zstd:latest",
        f"oci-archive:{IMAGES}/tiny.oci.tar",
        f"docker-archive:{IMAGES}/tiny.docker.tar:example.test/tiny:latest",
        f"docker-archive:{IMAGES}/tiny.docker.tar.gz",
    ):
        assert build("tiny", image) == {"template": tiny, "changed": False}
    assert build("twin", f"oci:{IMAGES}/tiny", "--memory", "256M")["template"]["id"] == tiny["id"]
    assert files_on_disk() == before

    brood("template", "rm", "tiny")
    assert brood("run", "--source", "restore", "twin", "echo", "shared") == "shared"
    assert build("twin", f"oci:{IMAGES}/tiny", "--memory", "64")["template"]["id"] != tiny["id"]
    assert [each["name"] for each in json.loads(brood("template", "ls", "--json"))] == ["base", "twin"]


def test_every_packing_of_an_image_gives_the_same_disk():
    disks = set()
    for image in ("oci:tiny-zstd", "oci-archive:tiny.oci.tar", "docker-archive:./tiny.docker.tar"):
        brood("template", "build", "tiny", "--image", image, cwd=IMAGES)
        disk = STATE / "images" / f"{get('/v1/templates/tiny')['image_id'][7:]}.erofs"
        disks.add(disk.read_bytes())
        disk.unlink()
    assert len(disks) == 1


def test_the_images_settings_apply_as_in_docker():
    build("configured", f"oci:{IMAGES}/assorted:configured", "-e", "FROM=template")
    assert brood("run", "configured") == "entry default"
    assert brood("run", "configured", "given") == "entry given"
    assert brood("run", "--entrypoint", "whoami", "configured") == "nobody"
    assert brood("run", "--entrypoint", "", "-u", "root", "configured", "whoami") == "root"
    surroundings = sh(brood("create", "configured"), "echo $FROM $KEPT $PWD $HOME $(whoami)")
    assert surroundings == "template image /made/on/demand /nowhere nobody"


def test_links_that_point_outside_stay_inside_and_a_path_that_climbs_out_is_refused():
    script = "cat /var/lib/brood/by-link; ls /proc/1/comm"
    assert brood("run", f"oci:{IMAGES}/assorted:escaping", "sh", "-c", script) == "inside/proc/1/comm"
    assert "by-dots: its path escapes the root" in failure("run", f"oci:{IMAGES}/assorted:climbing", "true")
    assert list(STATE.glob("by-*")) == []


def test_an_image_that_only_the_client_can_read(tmp_path):
    private = shutil.copytree(IMAGES / "tiny", tmp_path / "private")
    os.chmod(private, 0o700)
    assert brood("run", "oci:private", "echo", "uploaded", cwd=tmp_path) == "uploaded"
    archive = (IMAGES / "tiny.docker.tar.gz").read_bytes()
    assert brood("run", "--rm", "docker-archive:/dev/stdin", "echo", "piped", input=archive) == "piped"


def test_unusable_requests_name_the_offender():
    tiny = f"oci:{IMAGES}/tiny"
    for name, image, options, cause in (
        ("../x", tiny, (), '"../x" is not a template name'),
        ("x", tiny, ("--vcpus", 33), "vcpus is 33, and must be 1 to 32"),
        ("x", tiny, ("--memory", 8), "memory is 8 MiB"),
        ("x", tiny, ("--disk", 1), "the disk is 1 MiB"),
        ("x", f"oci:{IMAGES}/assorted", (), '"bare", "configured"'),
        ("x", f"oci:{IMAGES}/assorted:foreign", (), "linux/amd64"),
        ("x", f"oci:{IMAGES}", (), "index.json"),
        ("x", f"oci-archive:{IMAGES}/hello", (), "is not a tar file"),
    ):
        assert cause in failure("template", "build", name, "--image", image, *options)
