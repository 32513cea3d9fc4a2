"""Each host's rendered files, through the programs that will read them. render.py puts them in /hosts."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from disk import make_image

HOSTS = sorted(Path("/hosts").iterdir())
GIB = 1 << 30
each_host = pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.name)


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def check_config(host, file):
    package = (host / "systemd/system/brood.service").resolve().parents[3]
    return run(package / "bin/brood", "config", "check", file)


@each_host
def test_the_configuration_is_valid(host):
    result = check_config(host, host / "brood/config.toml")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_mistake_in_it_is_named_by_line(tmp_path):
    host = Path("/hosts/appliance")
    lines = (host / "brood/config.toml").read_text().splitlines() + ["vcpus = 33"]
    (tmp_path / "config.toml").write_text("\n".join(lines))
    result = check_config(host, tmp_path / "config.toml")
    assert (result.returncode, f"line {len(lines)}" in result.stderr) == (125, True), result.stderr


@each_host
def test_the_units_are_valid_and_have_no_cycle(host):
    folder = host / "systemd/system"
    units = [unit.name for unit in folder.iterdir() if unit.is_file()]
    assert "brood.service" in units
    # With the targets, so that the order of a whole boot is worked out.
    targets = ("multi-user.target", "boot-complete.target")
    environment = {**os.environ, "SYSTEMD_UNIT_PATH": f"{folder}:"}
    result = run("systemd-analyze", "verify", "--man=no", *units, *targets, env=environment)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(("disk_gib", "root_gib"), [(22, 16), (200, 40), (2000, 128)])
def test_the_image_grows_into_its_disk(tmp_path, disk_gib, root_gib):
    image = make_image(tmp_path, boot=["loader/loader.conf"], root=["kept"])
    os.truncate(image, disk_gib * GIB)

    def boot():
        options = ("--definitions=/hosts/appliance/repart.d", "--dry-run=no", "--offline=yes", "--json=short")
        result = run("systemd-repart", *options, image)
        assert result.returncode == 0, result.stderr
        return {Path(it["file"]).stem: it for it in json.loads(result.stdout) if it["file"]}

    root, data = (first := boot())["10-root"], first["20-data"]
    assert (root["offset"], root["activity"], data["label"]) == (72 << 20, "resize", "brood-new")
    sizes = [round(partition["raw_size"] / GIB) for partition in (root, data)]
    assert sizes == [root_gib, disk_gib - root_gib]
    assert run("debugfs", "-R", "cat kept", f"{image}?offset={root['offset']}").stdout == "kept"

    # A later boot must leave it the label that it has been given since.
    assert run("parted", "--script", image, "name", "3", "brood-data").returncode == 0
    later = boot()
    assert {partition["activity"] for partition in later.values()} == {"unchanged"}
    assert later["20-data"]["label"] == "brood-data"
