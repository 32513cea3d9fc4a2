"""Cells of bash."""

import sys

import pytest


@pytest.fixture
def run(server):
    return lambda code: server.run(code, language="bash")


def test_variables_functions_and_the_folder_last(run):
    run('x=1; f() { echo "$x\'s $PWD"; }; cd /')
    assert run("f").printed() == "1's /\n"


def test_the_streams_are_apart_and_have_no_prompts(run):
    run("PS1=prompt; PS2=more")
    outcome = run("echo 'a!b'\ncat <<END >&2\nc\nEND\ncat")
    assert (outcome.printed(), outcome.printed("stderr"), outcome.of("error")) == ("a!b\n", "c\n", [])


@pytest.mark.parametrize(
    ("code", "status"), [("(exit 3)", "3"), ("echo 'open", "2"), ("no-such-program", "127")]
)
def test_a_status_is_an_error_and_keeps_the_state(run, code, status):
    run("x=1")
    error = run(code).error
    assert (error["name"], error["value"]) == ("ExitStatus", status)
    assert run("echo $x").printed() == "1\n"


def test_a_script_cannot_take_the_kernels_descriptors_or_prompt(run):
    run("exec 3>/dev/null 4>&3")
    run("PROMPT_COMMAND=")
    assert run("yes | head -1").printed() == "y\n"


def test_a_background_job_does_not_hold_the_cell(run):
    assert run("sleep 1000 & echo on").printed() == "on\n"


def test_a_loop_of_short_commands_is_always_interrupted(server, run):
    for number in range(20):
        server.start_until_output(f"x={number}; while true; do date; done", language="bash").close()
        outcome = run("echo $x")
        assert (outcome.printed(), outcome.of("error")) == (f"{number}\n", [])


def test_output_survives_a_program_that_made_the_pipes_non_blocking(run):
    run(f"{sys.executable} -c 'import os; os.set_blocking(1, False)'")
    assert len(run("head -c 1000000 /dev/zero").printed()) == 1_000_000
