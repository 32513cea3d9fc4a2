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


def test_the_rehearsal_runs_its_cell_and_the_servers_own_leaves_no_trace(tmp_path):
    port = free_port()
    program, environment = program_and_environment(port, tmp_path)
    assert subprocess.run([*program, "rehearse"], env=environment, capture_output=True).returncode == 1
    subprocess.run([*program, "start"], env=environment, check=True)
    server = Server(port, tmp_path)
    session = server.run("import os; os.getsid(os.getppid())").text
    try:
        assert server.run("sorted({'table', 'pd', 'np'} & globals().keys())").text == "[]"
        subprocess.run([*program, "rehearse"], env=environment, check=True)
        assert server.run("len(table)").text == "3"
    finally:
        os.kill(int(session), signal.SIGKILL)
