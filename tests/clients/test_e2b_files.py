"""Files, through E2B's Python SDK."""

import io
import random

import e2b
import pytest
from e2b import FileType, Sandbox
from lab import PATIENCE, fetch


@pytest.fixture
def sandbox():
    return Sandbox.create()


@pytest.mark.old_too
@pytest.mark.both_ways
def test_files_are_written_and_read_in_every_form(sandbox):
    files, noise = sandbox.files, random.Random(1).randbytes(5 << 20)
    written = files.write('deep/ü "q".txt', "\ufeffa\r\n")
    assert (written.name, written.path) == ('ü "q".txt', '/home/user/deep/ü "q".txt')
    assert files.read('~/deep/ü "q".txt') == "\ufeffa\r\n"
    several = files.write_files([{"path": "/opt/é b", "data": b"\0\xff"}, {"path": "empty", "data": ""}])
    assert [it.path for it in several] == ["/opt/é b", "/home/user/empty"]
    assert [files.read(it.path, "bytes") for it in several] == [b"\0\xff", b""]
    for options in [{"use_octet_stream": False}, {"use_octet_stream": True}, {"gzip": True}]:
        files.write("/noise", io.BytesIO(noise := noise[1:]), request_timeout=PATIENCE, **options)
        assert b"".join(files.read("/noise", "stream", request_timeout=PATIENCE)) == noise
    files.write("own", "", user="root")
    assert sandbox.commands.run("stat -c %U /noise deep").stdout == "user\nuser\n"
    assert files.get_info("/root/own").owner == "root"

    with pytest.raises(e2b.FileNotFoundException):
        files.read("absent")
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        files.read("/etc")
    with pytest.raises(e2b.NotEnoughSpaceException):
        files.write("/dev/full", "x")


@pytest.mark.old_too
def test_folders_are_made_listed_moved_and_removed(sandbox):
    files = sandbox.files
    assert (files.make_dir("top/sub"), files.make_dir("top/sub")) == (True, False)
    files.write("top/sub/file", "12345")
    sandbox.commands.run("chmod 640 top/sub/file; ln -s sub top/link; touch -d @86400 top/sub/file")
    assert [it.name for it in files.list("top")] == ["link", "sub"]
    link, folder, file = files.list("top", depth=5)
    assert (link.symlink_target, folder.type, folder.path) == (
        folder.path,
        FileType.DIR,
        "/home/user/top/sub",
    )
    assert (file.type, file.size, file.mode, file.permissions) == (FileType.FILE, 5, 0o640, "-rw-r-----")
    assert (file.owner, file.group, file.modified_time.date().isoformat()) == ("user", "user", "1970-01-02")
    assert files.get_info(file.path) == file

    assert files.rename("top/sub/file", "new/place").path == "/home/user/new/place"
    for _ in range(2):
        files.remove("top")
    assert (files.exists("top"), files.exists("new/place")) == (False, True)
    for call in (files.list, files.get_info, files.watch_dir, lambda path: files.rename(path, "other/b")):
        with pytest.raises(e2b.FileNotFoundException):
            call("absent")
    assert not files.exists("other")
    for call in (files.list, files.make_dir, files.watch_dir):
        with pytest.raises(e2b.InvalidArgumentException):
            call("new/place")


@pytest.mark.old_too
def test_a_poll_has_all_the_changes_before_it(sandbox):
    files = sandbox.files
    files.write("w/sub/old", "")
    watcher = files.watch_dir("w", recursive=True)

    def poll():
        return [f"{it.type.value} {it.name}" for it in watcher.get_new_events()]

    files.write("/home/user/w/new", "text")
    assert poll() == ["create new", "chmod new", "write new"]
    files.write("/home/user/w/sub/old", "again")
    assert set(poll()) == {"write sub/old"}
    files.rename("w/new", "w/moved")
    files.remove("w/moved")
    assert poll() == ["rename new", "create moved", "remove moved"]
    watcher.stop()


def test_metadata_follows_a_file_until_the_next_write(sandbox):
    files = sandbox.files
    metadata = {"author": 'Ann "B"', "empty": ""}
    files.make_dir("w")
    watcher = files.watch_dir("w", include_entry=True, allow_network_mounts=True)
    written = files.write_files([{"path": path, "data": "1"} for path in ("w/a", "w/b\\")], metadata=metadata)
    assert [it.metadata for it in written] == [metadata] * 2
    assert [(it.name, it.metadata) for it in files.list("w")] == [("a", metadata), ("b\\", metadata)]
    first_write = next(it for it in watcher.get_new_events() if it.type.value == "write")
    assert first_write.entry == files.get_info("w/a")
    assert files.rename("w/a", "c").metadata == metadata

    # This is within E2B's limit, but ext4 needs some bytes of its own for each key.
    with pytest.raises(e2b.InvalidArgumentException, match="no room"):
        files.write("c", "2", metadata={f"k{n}": "v" * 56 for n in range(60)})
    assert (files.read("c"), files.get_info("c").metadata) == ("1", metadata)
    files.write("c", "3")
    assert files.get_info("c").metadata is None


@pytest.mark.old_too
@pytest.mark.both_ways
def test_a_signed_url_opens_one_file_for_one_purpose_and_time(sandbox):
    Sandbox.create().files.write("a b", "another sandbox's")
    form = b'--x\r\nContent-Disposition: form-data; name="file"; filename="ignored"\r\n\r\nsent\r\n--x--\r\n'
    kind = {"Content-Type": "multipart/form-data; boundary=x"}
    up, down = sandbox.upload_url("a b"), sandbox.download_url("a b", use_signature_expiration=600)
    assert fetch(up, form, headers=kind)[0] == 200
    assert fetch(down) == (200, b"sent")
    expired = sandbox.download_url("a b", use_signature_expiration=-600)
    for url in (
        up,
        expired,
        down.replace("a%20b", "/etc/shadow"),
        down + "&username=root",
        down.split("&")[0],
    ):
        assert fetch(url)[0] == 401, url
    assert fetch(down, form, headers=kind)[0] == 401


def test_a_form_may_have_many_files_and_more_than_waits_in_memory(sandbox):
    files = [{"path": f"many/{n}", "data": bytes([n]) * 100_000} for n in range(60)]
    assert len(sandbox.files.write_files(files, request_timeout=PATIENCE)) == 60
    assert sandbox.files.read("many/59", "bytes") == files[59]["data"]
