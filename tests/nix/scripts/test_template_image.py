def test_the_top_layer_has_users_and_writes_nothing_into_a_package(script, tmp_path):
    layer, packaged = tmp_path / "layer", tmp_path / "passwd"
    packaged.write_text("a package's own\n")
    (layer / "etc").mkdir(parents=True)
    (layer / "etc/passwd").symlink_to(packaged)

    result = script("pkgs/template-image.sh", cwd=layer)
    assert (result.returncode, result.stderr) == (0, "")
    assert packaged.read_text() == "a package's own\n"
    assert "user:x:1000:1000::/home/user:" in (layer / "etc/passwd").read_text()
    assert ((layer / "home/user").stat().st_uid, (layer / "tmp").stat().st_mode & 0o7777) == (1000, 0o1777)
    assert (layer / "etc/shadow").stat().st_mode & 0o777 == 0o600
    assert str((layer / "bin/bash").readlink()) == "sh"


def test_a_packages_own_bash_stays(script, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/bash").symlink_to("/nix/store/own/bin/bash")
    assert script("pkgs/template-image.sh", cwd=tmp_path).returncode == 0
    assert str((tmp_path / "bin/bash").readlink()) == "/nix/store/own/bin/bash"
