import lzma
import subprocess
import tarfile


def test_a_release_has_each_image_whole_and_its_checksum(script, tmp_path):
    (tmp_path / "netboot").mkdir()
    for name in ("brood.img", "brood-installer.img", "in-the-store"):
        (tmp_path / name).write_text(name)
    (tmp_path / "netboot/initrd").symlink_to(tmp_path / "in-the-store")
    out = tmp_path / "assets"
    result = script(".github/pack-release.sh", tmp_path, tmp_path, out)
    assert (result.returncode, result.stderr) == (0, "")

    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=out, text=True)
    assert checked.count(": OK") == len(list(out.iterdir())) - 1 == 3
    for name in ("brood.img", "brood-installer.img"):
        assert lzma.decompress((out / f"{name}.xz").read_bytes()) == name.encode()
    with tarfile.open(out / "brood-netboot.tar") as netboot:
        assert netboot.extractfile("netboot/initrd").read() == b"in-the-store"
