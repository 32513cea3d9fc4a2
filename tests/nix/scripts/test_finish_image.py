import subprocess

import pytest
from disk import make_image

FINISH = "modules/appliance/finish-image.sh"
SETTINGS = "pkgs/brood-appliance/brood-settings.txt"
DATABASE = "nix/var/nix/db/db.sqlite"


@pytest.mark.parametrize("seed", [[], ["loader/random-seed"]])
def test_the_boot_loaders_seed_is_removed_and_the_settings_file_added(script, tmp_path, seed):
    image = make_image(tmp_path, boot=["loader/loader.conf", *seed], root=[DATABASE])
    result = script(FINISH, image, SETTINGS)
    assert (result.returncode, result.stderr) == (0, "")
    left = subprocess.check_output(["mdir", "-a", "-b", "-i", f"{image}@@8M", "::/loader"], text=True)
    assert left.split() == ["::/loader/loader.conf"]
    settings = subprocess.check_output(["mtype", "-i", f"{image}@@8M", "::/brood-settings.txt"], text=True)
    assert settings.startswith("# Settings for a brood host.")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ([DATABASE, "etc/machine-id"], "has /etc/machine-id"),
        ([DATABASE, "etc/ssh/ssh_host_ed25519_key"], "has /etc/ssh/ssh_host_ed25519_key"),
        (["etc/fstab"], "cannot find the Nix database"),
    ],
)
def test_an_image_with_an_identity_or_without_a_registered_store_is_refused(
    script, tmp_path, files, complaint
):
    result = script(FINISH, make_image(tmp_path, boot=["loader/loader.conf"], root=files), SETTINGS)
    assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr
