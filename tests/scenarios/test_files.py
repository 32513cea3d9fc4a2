"""The file routes."""

import json
import socket
from urllib.parse import quote

import pytest
from host import api, brood, failure, get, request, sh, spawn, until


def route(sandbox, path, action="", query=""):
    return f"/v1/sandboxes/{sandbox}/files{action}?path={quote(path)}{query}"


def read(sandbox, path):
    with request("GET", route(sandbox, path)) as response:
        return response.read()


def test_files_are_written_read_described_listed_moved_and_removed(sandbox):
    odd, content = "/work/a b/$(ü);\n*", bytes(range(256)) * 1000
    assert api("PUT", route(sandbox, odd, query="&mode=750"), content)[0] == 204
    assert read(sandbox, odd) == content
    assert api("PUT", route(sandbox, odd), b"")[0] == 204
    about = get(route(sandbox, odd, "/stat"))
    assert (about["name"], about["kind"], about["size"], about["mode"]) == ("$(ü);\n*", "file", 0, 0o750)
    assert api("POST", f"/v1/sandboxes/{sandbox}/files/move", {"from": odd, "to": "/work/file"})[0] == 204
    sh(sandbox, "ln -s file /work/link")
    brood("file", "write", sandbox, "work/link", input=b"through")
    listed = [(it["name"], it["kind"], it["target"]) for it in get(route(sandbox, "/work", "/list"))]
    assert listed == [("a b", "directory", None), ("file", "file", None), ("link", "symlink", "file")]
    assert get(route(sandbox, "/work/link", "/stat", "&follow=true"))["size"] == 7
    assert read(sandbox, "/proc/sys/kernel/hostname").decode().strip() == sandbox
    assert api("DELETE", route(sandbox, "/work"))[1]["code"] == "file_refused"
    assert api("DELETE", route(sandbox, "/work", query="&recursive=true"))[0] == 204
    assert api("GET", route(sandbox, "/work", "/stat"))[0] == 404


@pytest.mark.differs_on_nixos
def test_each_refusal_names_its_cause_and_a_user_has_only_its_own_rights(sandbox):
    for method, path, action, query, status, cause in [
        ("GET", "/etc", "", "", 409, "Is a directory"),
        ("GET", "/etc/shadow", "", "&user=user", 409, "Permission denied"),
        ("PUT", "/etc/passwd", "", "&user=user", 409, "Permission denied"),
        ("GET", "/etc/passwd", "", "&user=nobody-at-all", 400, "no user"),
        ("GET", "/etc/passwd", "/list", "", 409, "Not a directory"),
        ("PUT", "/a", "", "&mode=9", 400, "octal"),
        ("GET", "a\0b", "", "", 400, "NUL"),
        ("GET", "a" * 5000, "", "", 400, "4095"),
        ("DELETE", "/", "", "&recursive=true", 409, "busy"),
    ]:
        found, error = api(method, route(sandbox, path, action, query))
        assert found == status and cause in error["message"], error
    assert api("PUT", route(sandbox, "/home/user/new/file", query="&user=user"), b"x")[0] == 204
    assert sh(sandbox, "stat -c %U /home/user/new /home/user/new/file").split() == ["user", "user"]


def test_a_write_that_breaks_off_or_does_not_fit_leaves_the_old_file(tiny):
    brood("template", "build", "small", "--image", tiny["image"], "--disk", 16)
    sandbox = brood("create", "small")
    brood("file", "write", sandbox, "/d/file", input=b"old")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("/run/brood/api.sock")
        head = f"PUT {route(sandbox, '/d/file')} HTTP/1.1\r\nHost: brood\r\nContent-Length: 9999999\r\n\r\n"
        client.sendall(head.encode() + bytes(2 << 20))
    assert "No space left" in failure("file", "write", sandbox, "/d/file", input=bytes(20 << 20))
    until(lambda: sh(sandbox, "cat /sys/fs/cgroup/commands/pids.current; :") == "2")
    assert (read(sandbox, "/d/file"), sh(sandbox, "ls -A /d")) == (b"old", "file")

    # The disk has room for this once, but not for a copy of it too.
    brood("file", "write", sandbox, "/d/file", input=bytes(9 << 20))
    assert sh(sandbox, "wc -c </d/file; ls -A /d").split() == [str(9 << 20), "file"]
    sh(sandbox, "echo old >/d/file; ln /d/file /d/twin")
    assert "No space left" in failure("file", "write", sandbox, "/d/file", input=bytes(9 << 20))
    assert sh(sandbox, "cat /d/file /d/twin").split() == ["old", "old"]
    # It has given back the MiB that it reserved. ext4 may keep a block that indexed them.
    assert int(sh(sandbox, "du -k /d/file").split()[0]) <= 8


def test_a_write_keeps_the_inode_unless_the_file_is_a_running_program(tiny):
    sandbox = brood("create", "tiny")
    sh(sandbox, "mkdir -m 777 /d; cp $(readlink -f /bin/sh) /d/sh")
    as_user = "&user=1000"
    assert api("PUT", route(sandbox, "/d/log", query=as_user), b"one\n")[0] == 204
    following = spawn(sandbox, "exec /d/sh -c 'tail -f /d/log; :'")
    until(lambda: brood("logs", sandbox, following) == "one")
    assert api("PUT", route(sandbox, "/d/sh"), b"replaced")[0] == 204
    assert api("PUT", route(sandbox, "/d/log", query=as_user), b"one\ntwo\n")[0] == 204
    until(lambda: brood("logs", sandbox, following) == "one\ntwo")
    assert sh(sandbox, "test -x /d/sh && cat /d/sh") == "replaced"


def test_a_watch_follows_a_tree_until_it_is_removed(tiny):
    sandbox = brood("create", "tiny")
    sh(sandbox, "mkdir -p /w/old")
    with request("GET", route(sandbox, "/w", "/watch", "&recursive=true")) as response:
        events = ((event["kind"], event["path"]) for event in map(json.loads, response))
        assert next(events) == ("watching", "/w")
        sh(sandbox, "mkdir -p /w/new/deep; echo >/w/old/a; chmod 600 /w/old/a; mv /w/old/a /w/old/b")
        seen = set()
        while ("created", "/w/old/b") not in seen:
            seen.add(next(events))
        expected = {"created": ["new", "new/deep", "old/a", "old/b"], "written": ["old/a"]}
        expected |= {"attributes": ["old/a"], "moved": ["old/a"]}
        assert seen == {(kind, f"/w/{name}") for kind, names in expected.items() for name in names}
        sh(sandbox, "rm -r /w")
        rest = list(events)
    assert ("removed", "/w/old/b") in rest and rest[-1] == ("removed", "/w")


# It takes a turn at the agent's locks as a writer does, and so stands for a copy that takes long.
ENDLESS_COPY = """
import fcntl, os, time
(path,) = (it.path for it in os.scandir("/proc/1/fd") if "turns" in os.readlink(it.path))
file = open(path, "r+b")
fcntl.lockf(file, fcntl.LOCK_EX)
print("copying", flush=True)
time.sleep(9999)
"""


def test_a_long_copy_fails_a_pause_of_the_disk_alone_but_not_one_with_the_memory():
    sandbox = brood("create", "base")
    brood("file", "write", sandbox, "/file", input=b"new")
    copy = brood("exec", "-d", sandbox, "--", "python3", "-S", "-c", ENDLESS_COPY)
    until(lambda: brood("logs", sandbox, copy) == "copying")
    assert "still copying" in failure("pause", "--disk-only", sandbox)
    brood("pause", sandbox)
    brood("resume", sandbox)
    assert read(sandbox, "/file") == b"new"
