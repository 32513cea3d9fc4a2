"""Large programs from Debian's packages, on the default guest kernel. The stage `programs` has them in its `base`."""

import struct
import subprocess
import zlib

import pytest
from host import brood, sh

# Chromium takes minutes under emulation.
PATIENCE = 1800


@pytest.fixture
def sandbox():
    sandbox = brood("create", "--timeout", "1h", "base")
    yield sandbox
    brood("rm", sandbox)


def run(sandbox, user, *command):
    return subprocess.run(
        ["brood", "exec", "-u", user, sandbox, "--", *command], capture_output=True, timeout=PATIENCE
    )


def output(sandbox, user, *command):
    result = run(sandbox, user, *command)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def size_and_first_pixel(png):
    assert png.startswith(b"\x89PNG")
    compressed = png[png.index(b"IDAT") + 4 :]
    # A row begins with its filter, and no filter changes the very first pixel.
    return struct.unpack_from(">II", png, 16), zlib.decompressobj().decompress(compressed, 4)[1:].hex()


def test_bubblewrap_confines_a_users_command(sandbox):
    bwrap = ("bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev")
    look = "echo $$ $(ls /dev/vda 2>/dev/null); touch ~/file 2>/dev/null || echo read-only"
    assert output(sandbox, "user", *bwrap, "sh", "-c", look).split() == [b"2", b"read-only"]


def test_postgresql_answers_a_query_as_its_own_user(sandbox):
    # As root, it makes its folder in /run and then becomes `postgres`.
    output(sandbox, "root", "pg_ctlcluster", sh(sandbox, "ls /etc/postgresql"), "main", "start")
    query = "create table t as select generate_series(1, 1000) n; select current_user, sum(n) from t"
    assert output(sandbox, "postgres", "psql", "-qAtc", query) == b"postgres|500500\n"
    assert sh(sandbox, "stat -c %U /proc/$(head -n 1 /run/postgresql/*.pid)") == "postgres"


def test_chromium_takes_a_screenshot_inside_its_own_sandbox(sandbox):
    page = "data:text/html,<body><script>document.body.style.background = `rgb(${6 * 7} 128 255)`</script>"
    chromium = ("chromium-headless-shell", "--window-size=320,240", "--screenshot=/tmp/page.png", page)
    output(sandbox, "user", *chromium)
    assert size_and_first_pixel(output(sandbox, "user", "cat", "/tmp/page.png")) == ((320, 240), "2a80ff")

    # That run did use namespaces, since Chromium does not start without them.
    sh(sandbox, "echo 0 >/proc/sys/user/max_user_namespaces")
    assert b"No usable sandbox" in run(sandbox, "user", *chromium).stderr
