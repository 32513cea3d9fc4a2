"""`start`, which the daemon runs when it finds no server."""

import os
import signal
import subprocess

from conftest import Server, free_port, program_and_environment


def test_two_starts_at_once_leave_one_server(tmp_path):
    port = free_port()
    program, environment = program_and_environment(port, tmp_path)
    starts = [subprocess.Popen([*program, "start"], env=environment) for _ in range(2)]
    assert [it.wait() for it in starts] == [0, 0]
    # The kernel's parent is its keeper, which is in the server's session.
    session = Server(port, tmp_path).run("import os; os.getsid(os.getppid())").text
    os.kill(int(session), signal.SIGKILL)


def test_a_start_that_cannot_work_fails(tmp_path):
    program, environment = program_and_environment(free_port(), tmp_path)
    done = subprocess.run([*program, "--folder", "/nowhere", "start"], env=environment, capture_output=True)
    assert done.returncode == 1 and b"did not start" in done.stderr
