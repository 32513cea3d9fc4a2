"""`Volume`, through E2B's Python SDK, on a real file system."""

import io
import os

import e2b
import pytest
from e2b import Sandbox, Volume
from lab import PATIENCE, api, sh, until


@pytest.fixture
def volume(way):
    return Volume.create("data")


def kill_worker(sandbox):
    """The guest loses all that it has yet to write out, and the sandbox goes back to its last pause."""
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"
    pid = api("GET", path)[1]["worker_pid"]
    sh(f"kill -9 {pid}")
    # A removal that comes before the daemon knows of the crash rightly reports the writes that it could not save.
    until(lambda: api("GET", path)[1]["state"] == "paused")


@pytest.mark.both_ways
def test_files_are_written_listed_changed_and_removed_with_no_sandbox(volume):
    assert [(each.volume_id, each.name) for each in Volume.list()] == [("data", "data")]
    assert volume.list("/") == [] and not volume.exists("/a")
    with pytest.raises(e2b.NotFoundException):
        volume.write_file("/a/b/é &?.txt", "text")
    assert volume.make_dir("/a/b", force=True, mode=0o700).mode == 0o700
    written = volume.write_file("a/b/é &?.txt", "text")
    assert (written.path, written.size, written.uid, written.mode) == ("/a/b/é &?.txt", 4, 1000, 0o644)
    with pytest.raises(e2b.VolumeException, match="exists"):
        volume.write_file(written.path, "other")
    assert Volume.connect("data").read_file(written.path) == "text"

    large = os.urandom(1 << 20)
    volume.write_file(written.path, io.BytesIO(large), force=True)
    assert b"".join(volume.read_file(written.path, format="stream")) == large
    changed = volume.update_metadata(written.path, uid=7, mode=0o600)
    assert (changed.uid, changed.gid, changed.mode) == (7, 1000, 0o600)
    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b"]
    volume.remove("/a")
    assert volume.list("/") == []
    assert [Volume.destroy("data") for _ in range(2)] == [True, False]


def test_a_sandbox_shares_its_volume_with_calls_and_what_they_wrote_outlasts_its_crash(volume):
    volume.write_file("/before", "one")
    sandbox = Sandbox.create(volume_mounts={"/v": volume}, request_timeout=PATIENCE)
    sandbox.commands.run("echo -n ' two' >>/v/before; ln -s /etc /v/out; echo kept >/dev/shm/memory")
    assert volume.read_file("/before") == "one two"
    assert volume.get_info("/out").target == "/etc" and not volume.exists("/out/passwd")

    sandbox.pause(request_timeout=PATIENCE)
    assert volume.read_file("/before") == "one two"
    with pytest.raises(e2b.VolumeException, match="paused"):
        volume.write_file("/refused", "")
    sandbox.connect(request_timeout=PATIENCE)
    assert sandbox.files.read("/dev/shm/memory") == "kept\n"

    sandbox.commands.run("mount -t tmpfs none /v", user="root")
    with pytest.raises(e2b.VolumeException, match="no longer mounted"):
        volume.write_file("/lost", "")
    sandbox.commands.run("umount /v", user="root")
    volume.write_file("/last", "three")
    kill_worker(sandbox)
    sandbox.kill()
    assert volume.read_file("/last") == "three"
