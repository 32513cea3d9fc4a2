import codecs
import subprocess

import pytest


@pytest.fixture(scope="module")
def private_key(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "id"
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "jürgen at home", "-f", path], check=True
    )
    return path


@pytest.fixture
def key(private_key):
    return private_key.with_suffix(".pub").read_text().strip()


@pytest.fixture
def take(script, tmp_path):
    """The keys that are taken from a boot partition with this file, and the complaints."""

    def run(content, name="authorized_keys"):
        (tmp_path / name).write_bytes(content)
        result = script("modules/appliance/ssh-keys.sh", tmp_path, tmp_path / "out")
        assert result.returncode == 0, result.stderr
        return (tmp_path / "out").read_bytes().decode(), result.stderr

    return run


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_keys_are_the_same_however_they_were_saved(take, key, newline, mark, encoding):
    restricted = f'from="192.0.2.0/24",no-pty {key}'
    text = newline.join([key, "", "# Ours.", f"  {restricted}\t"])
    assert take(mark + text.encode(encoding)) == (f"{key}\n{restricted}\n", "")


def test_the_name_that_notepad_gives(take, key):
    assert take(key.encode(), "authorized_keys.txt") == (f"{key}\n", "")


def test_a_bad_line_is_named_and_spoils_no_other(take, key):
    keys, complaints = take(f"{key[:40]}\r\n{key}\r\n".encode())
    assert keys == f"{key}\n"
    assert [line.split(": ")[0][-17:] for line in complaints.splitlines()] == ["authorized_keys:1"]


def test_a_truncated_utf16_file_says_so_and_keeps_its_whole_keys(take, key):
    keys, complaints = take(f"{key}\n#".encode("utf-16")[:-1])
    assert (keys, "incomplete character" in complaints) == (f"{key}\n", True)


def test_a_private_key_is_neither_taken_nor_logged(take, private_key):
    keys, complaints = take(private_key.read_bytes())
    assert (keys, "not an OpenSSH public key" in complaints) == ("", True)
    assert not any(line in complaints for line in private_key.read_text().splitlines())


def test_removing_the_file_revokes_its_keys(take, key, tmp_path):
    take(key.encode())
    (tmp_path / "authorized_keys").unlink()
    assert take(key.encode(), "unrelated") == ("", "")
