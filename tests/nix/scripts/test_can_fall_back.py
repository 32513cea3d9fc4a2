"""A host reboots out of a failed trial, but never in a loop."""

import pytest


@pytest.mark.parametrize(
    ("booted", "entries", "default", "refusal"),
    [
        ("new+1-1", ["new+1-1", "old"], "old.conf", None),
        ("new+0-2", ["new+0-2", "old"], "old.conf", None),
        (None, ["new", "old"], "new.conf", "not a trial"),
        ("new+1-1", ["new", "old"], "new.conf", "blessed or replaced"),
        ("new+1-1", ["new+1-1"], "*", "no other generation"),
        ("new+0-2", ["new+0-2", "untried+2", "bad+0-2"], "*", "no other generation"),
        ("new+0-2", ["new+0-2"], "gone.conf", "no other generation"),
        ("new+0-3", ["new+0-3", "old"], "old.conf", "no tries left"),
        ("new+00-08", ["new+00-08", "old"], "old.conf", "no tries left"),
    ],
)
def test_it_reboots_only_towards_a_proven_generation(script, tmp_path, booted, entries, default, refusal):
    folder = tmp_path / "loader/entries"
    folder.mkdir(parents=True)
    (tmp_path / "loader/loader.conf").write_text(f"timeout 3\ndefault nixos-{default}\n")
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
