"""`brood cp` and `brood file`, and the CLI's own manual."""

import contextlib
import io
import json
import os
import random
import stat
import subprocess
import tarfile
import time
from pathlib import Path

import pytest
from host import PATIENCE, attempt, background, brood, failure, main_pid, sh, status_of, until

MIB = 1 << 20


@pytest.fixture
def box(tiny, tmp_path, monkeypatch):
    """A sandbox, with an empty working directory on our side."""
    monkeypatch.chdir(tmp_path)
    return brood("create", "tiny")


def survey(folder):
    """Each path's mode, with a link's target or a file's time and content."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            about, content = path.lstat(), None
            if path.is_symlink():
                content = os.readlink(path)
            elif path.is_file():
                content = (int(about.st_mtime), path.read_bytes())
            found[str(path.relative_to(folder))] = (stat.filemode(about.st_mode), content)
    return found


def write(path, content="x", mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)
    os.chmod(path, mode)
    os.utime(path, (1_000_000_000, 1_000_000_000))


def test_a_tree_of_awkward_names_links_and_modes_comes_back_as_it_was(box):
    for name in ("two words", "-rf", "a:b", "new\nline", "100%+&=?#", "ü\N{SNOWMAN}", os.fsdecode(b"\xff")):
        write(f"tree/{name}", ascii(name))
    write(f"tree/{'d' * 200}/{'f' * 255}", "")
    write("tree/closed/script", mode=0o750)
    os.chmod("tree/closed", 0o500)
    os.mkdir("tree/empty")
    for name, target in {"near": "closed/script", "dangling": "/absent", "long": "x/" * 99 + "y"}.items():
        os.symlink(target, f"tree/{name}")

    brood("cp", "tree", f"{box}:copy")
    assert sh(box, "stat -c %a copy/closed copy/closed/script; readlink copy/near").split() == [
        "500",
        "750",
        "closed/script",
    ]
    brood("cp", f"{box}:copy", "back")
    assert survey("back") == survey("tree")


def test_dockers_rules_hold_both_ways(box):
    write("a:b +%", "file", 0o751)
    write("d/f")
    brood("file", "mkdir", box, "to")
    for source, target in (("./a:b +%", ""), ("./a:b +%", "/named"), ("d", ""), ("d", "/new"), ("d/.", "")):
        brood("cp", source, f"{box}:to{target}")
    expected = ["a:b +%", "d", "d/f", "f", "named", "new", "new/f"]
    assert sorted(sh(box, "cd to; find *").splitlines()) == expected

    os.mkdir("to")
    write("to/named", "older and longer")
    for source, target in (("a:b +%", ""), ("named", "/named"), ("d", ""), ("d", "/new"), ("d/.", "")):
        brood("cp", f"{box}:to/{source}", f"to{target}")
    found = survey("to")
    assert sorted(found) == expected
    assert (found["named"][0], Path("to/named").read_text()) == ("-rwxr-x--x", "file")

    for source, target in (
        ("d", f"{box}:to/f"),
        ("d/f", f"{box}:absent/"),
        ("d/f", f"{box}:absent/f"),
        (f"{box}:to/d", "to/f"),
        (f"{box}:to/f", "to/absent/"),
        (f"{box}:to/f", "to/absent/f"),
        (f"{box}:absent", "to"),
    ):
        assert f"cannot copy {source} to {target}" in failure("cp", source, target)
    assert survey("to") == found


def test_a_dash_is_a_tar_on_standard_input_or_output(box):
    write("d/f", "content")
    with tarfile.open("d.tar", "w") as archive:
        archive.add("d")
    brood("cp", "-", f"{box}:into", input=Path("d.tar").read_bytes())
    result = attempt("cp", f"{box}:into", "-")
    assert (result.returncode, result.stderr) == (0, b"")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        assert archive.getnames() == ["into", "into/d", "into/d/f"]
        assert archive.extractfile("into/d/f").read() == b"content"


def test_a_copy_into_a_sandbox_that_is_cut_off_fails_and_leaves_whole_files(box):
    write("d/a", "n" * 2 * MIB)
    write("d/b")
    with tarfile.open("d.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add("d")
    tar = Path("d.tar").read_bytes()
    sh(box, "mkdir -p /to/d; echo old >/to/d/a; echo old >/to/linked; ln /to/linked /to/twin")

    def has_open_draft():
        # The kernel calls a file with no name `#INODE`.
        return "/#" in sh(box, "ls -l /proc/[0-9]*/fd 2>/dev/null; :")

    for arguments in (("cp", "-", f"{box}:/to"), ("file", "write", box, "/to/linked")):
        with background(*arguments, stdin=subprocess.PIPE) as client:
            client.stdin.write(tar[:MIB])
            client.stdin.flush()
            until(has_open_draft)
            client.kill()
        until(lambda: not has_open_draft())
    assert "cut short" in failure("cp", "-", f"{box}:/to", input=tar[:MIB])
    assert sh(box, "cd /to; cat d/a twin; find . -type f | sort").split() == [
        *["old", "old"],
        *["./d/a", "./linked", "./twin"],
    ]

    # Between two files.
    assert "cut short" in failure("cp", "-", f"{box}:/to", input=tar[: 1024 + 2 * MIB])
    assert sh(box, "wc -c </to/d/a; ls -A /to/d").split() == [str(2 * MIB), "a"]


def test_a_copy_out_of_a_sandbox_that_shrinks_or_is_killed_leaves_the_old_file(box):
    write("to/log", "old")
    before = survey("to")

    def is_writing(client):
        with contextlib.suppress(FileNotFoundError):
            return any("/to/" in os.readlink(fd) for fd in Path(f"/proc/{client.pid}/fd").iterdir())

    for source, is_killed in (("/from/log", False), ("/from/.", False), ("/from/log", True)):
        sh(box, "mkdir -p /from; truncate -s 100G /from/log")
        with background("cp", f"{box}:{source}", "to") as client:
            try:
                until(lambda: is_writing(client))
                if not is_killed:
                    sh(box, ": >/from/log")
                    assert client.wait(PATIENCE) == 125
                    assert b"shrank" in client.stderr.read()
            finally:
                client.kill()
        assert survey("to") == before

    # The kernel's files are shorter than they say, and cannot be drafted.
    brood("file", "write", box, "/proc/sys/kernel/domainname", input=b"mine")
    assert brood("file", "cat", box, "/proc/sys/kernel/domainname") == "mine"
    brood("cp", f"{box}:/sys/class/net/lo/mtu", "mtu")
    assert Path("mtu").read_text() == "65536\n"


def test_a_guests_links_change_nothing_outside_the_destination(box):
    write("outside/secret", "secret")
    before, outside = survey("outside"), Path("outside").resolve()
    script = f"""
        mkdir -p first second/door third
        ln -s {outside} first/door; ln -s ../outside/secret first/file
        echo >first/setuid; chmod 6755 first/setuid; mkfifo first/pipe
        echo taken >second/door/secret; echo taken >third/file
    """
    sh(box, script)
    brood("cp", f"{box}:first", "to")
    assert {name: mode for name, (mode, _) in survey("to").items()} == {
        "door": "lrwxrwxrwx",
        "file": "lrwxrwxrwx",
        "setuid": "-rwxr-xr-x",
    }
    assert "not a folder" in failure("cp", f"{box}:second/.", "to")
    assert "is a link" in failure("cp", f"{box}:second/door/.", "to/door")
    assert "is a link" in failure("cp", f"{box}:third/file", "to/file")
    brood("cp", f"{box}:third/.", "to")
    assert (Path("to/file").read_text(), survey("outside")) == ("taken\n", before)


def test_256_mib_go_in_and_out_unchanged_while_the_daemons_memory_stays_flat(box):
    daemon, file, noise = main_pid("brood.service"), Path("big"), random.Random(1).randbytes(MIB)

    def blocks():
        return (noise[turn:] + noise[:turn] for turn in range(256))

    def heap_kib():
        return int(status_of(daemon)["RssAnon"].split()[0])

    def growth_kib(*arguments):
        before, samples, deadline = heap_kib(), [], time.monotonic() + 4 * PATIENCE
        with background("cp", *arguments) as client:
            while client.poll() is None and time.monotonic() < deadline:
                samples.append(heap_kib())
                time.sleep(0.1)
            client.kill()
            assert (client.wait(), client.stderr.read()) == (0, b"")
        return max(samples) - before

    with file.open("wb") as out:
        out.writelines(blocks())
    try:
        assert growth_kib("big", f"{box}:big") < 8192
        file.unlink()
        assert growth_kib(f"{box}:big", "big") < 8192
        with file.open("rb") as back:
            assert all(back.read(MIB) == block for block in blocks()) and back.read() == b""
    finally:
        file.unlink(missing_ok=True)


def test_files_are_written_listed_moved_and_removed(box):
    brood("file", "write", "--mode", "600", box, "d/a b", input=b"one\n")
    brood("file", "mv", box, "d/a b", "d/c")
    (entry,) = json.loads(brood("file", "ls", box, "d", "--json"))
    assert (entry["name"], entry["size"], entry["mode"]) == ("c", 4, 0o600)
    assert brood("file", "cat", box, "d/c", "d/c") == "one\none"
    failure("file", "rm", box, "d")
    brood("file", "rm", "-r", box, "d")
    failure("file", "stat", box, "d")


def test_completions_and_the_manual_need_no_daemon(tmp_path):
    nowhere = ("--socket", "/absent")
    for shell in ("bash", "zsh", "fish"):
        assert "port-forward" in brood(*nowhere, "completions", shell)
    subprocess.run(["bash", "-n"], input=brood("completions", "bash"), text=True, check=True)
    assert ".TH brood 1" in brood(*nowhere, "man")
    brood(*nowhere, "man", tmp_path / "man1")
    assert {"brood.1", "brood-cp.1", "brood-volume-create.1"} <= set(os.listdir(tmp_path / "man1"))
    assert r"\-\-tty" in (tmp_path / "man1/brood-exec.1").read_text()
