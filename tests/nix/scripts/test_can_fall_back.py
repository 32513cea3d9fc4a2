"""A host reboots out of a failed trial, but never in a loop."""

import pytest


@pytest.mark.parametrize(
    ("booted", "entries", "refusal"),
    [
        ("new+1-1", ["new+1-1", "old"], None),
        ("new+0-2", ["new+0-2", "old"], None),
        ("new+0-2", ["new+0-2", "untried+2"], None),
        ("new+0-2", ["new+0-2", "other+10"], None),
        (None, ["new", "old"], "not a trial"),
        ("new+1-1", ["new", "old"], "blessed or replaced"),
        ("new+1-1", ["new+1-1"], "no other generation"),
        ("new+0-2", ["new+0-2", "bad+0-2", "worse+00-10", "marked+0"], "no other generation"),
        ("new+0-3", ["new+0-3", "old"], "no tries left"),
        ("new+00-08", ["new+00-08", "old"], "no tries left"),
    ],
)
def test_it_reboots_only_towards_another_generation(script, tmp_path, booted, entries, refusal):
    folder = tmp_path / "loader/entries"
    folder.mkdir(parents=True)
    for entry in entries:
        (folder / f"nixos-{entry}.conf").touch()
    if booted:
        value = f"\\loader\\entries\\nixos-{booted}.conf\0".encode("utf-16-le")
        (tmp_path / "LoaderBootCountPath-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f").write_bytes(
            b"\6\0\0\0" + value
        )

    result = script("modules/appliance/can-fall-back.sh", tmp_path, tmp_path, "2")
    assert (result.returncode, result.stderr) == (1 if refusal else 0, "")
    assert refusal in result.stdout if refusal else result.stdout == ""
