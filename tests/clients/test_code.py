"""The code interpreter in a sandbox, through E2B's SDKs, the CLI and MCP. tests/interpreter has its finer points."""

import base64
import json
import os
import subprocess

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from lab import KEY, PATIENCE, URL, fetch
from node import needs_node, run_in_node
from test_mcp import CLI, serve

CHART = "import matplotlib.pyplot as plt; plt.figure(figsize=(1, 1)).text(0, 0, 'a'); plt.axes().axis('off'); plt.show()"
DRAW = "import random, numpy; [random.random(), numpy.random.rand()]"


def is_png(text):
    return base64.b64decode(text).startswith(b"\x89PNG")


def brood(*arguments, **options):
    environment = {**os.environ, "BROOD_HOST": URL, "BROOD_API_KEY": KEY}
    return subprocess.run(
        [CLI, *arguments], env=environment, capture_output=True, timeout=PATIENCE, **options
    )


@pytest.mark.both_ways
def test_cells_keep_state_stream_output_and_fail_with_tracebacks():
    with Sandbox.create(envs={"GIVEN": "to the sandbox"}) as sandbox:
        lines = []
        sandbox.run_code("import os; x = 20; print(os.environ['GIVEN'], os.getcwd())", on_stdout=lines.append)
        assert [it.line for it in lines] == ["to the sandbox /home/user\n"]
        execution = sandbox.run_code("x + int(os.environ['MORE'])", envs={"MORE": "22"})
        assert (execution.text, execution.execution_count) == ("42", 2)
        error = sandbox.run_code("x / 0").error
        assert error.name == "ZeroDivisionError" and "x / 0" in error.traceback


def test_results_contexts_and_languages():
    with Sandbox.create() as sandbox:
        sandbox.files.write("a.csv", "a\n1\n")
        table = sandbox.run_code("import pandas; table = pandas.read_csv('a.csv'); table").results[0]
        assert "<table" in table.html and table.data == {"a": [1]}
        assert sandbox.run_code("{'a': [1]}").results[0].json == {"a": [1]}
        assert is_png(sandbox.run_code(CHART).results[0].png)

        context = sandbox.create_code_context(cwd="/tmp")
        assert sandbox.run_code("'table' in globals()", context=context).text == "False"
        sandbox.restart_code_context(context)
        sandbox.remove_code_context(context)
        assert [it.language for it in sandbox.list_code_contexts()] == ["python", "javascript", "bash"]

        assert (
            sandbox.run_code("(await import('fs')).readFileSync('a.csv').length", language="js").text == "4"
        )
        assert sandbox.run_code("echo $HOSTNAME", language="bash").logs.stdout == [sandbox.sandbox_id + "\n"]
        with pytest.raises(SandboxException, match="'java' is not supported"):
            sandbox.run_code("", language="java")


def test_a_timeout_interrupts_the_cell_and_a_kill_ends_it():
    with Sandbox.create() as sandbox:
        sandbox.run_code("import time; x = 1")
        with pytest.raises(TimeoutException):
            sandbox.run_code("time.sleep(1000)", timeout=2)
        assert sandbox.run_code("x").text == "1"
        with pytest.raises(TimeoutException, match="killed"):
            sandbox.run_code("print(1); time.sleep(1000)", on_stdout=lambda _: sandbox.kill())


def test_state_survives_a_pause_and_a_fork_and_each_clone_draws_its_own_numbers():
    with Sandbox.create() as sandbox, Sandbox.create() as other:
        draws = [it.run_code(f"x = 7; {DRAW}").results[0].json for it in (sandbox, other)]
        (child,) = sandbox.fork()
        sandbox.pause()
        sandbox.connect()
        for each in (sandbox, child):
            assert each.run_code("x").text == "7"
            draws.append(each.run_code(DRAW).results[0].json)
    assert len({number for pair in draws for number in pair}) == 8


def test_the_interpreter_starts_again_after_a_boot_from_the_disk():
    with Sandbox.create() as sandbox:
        sandbox.run_code("open('kept', 'w').write('on disk'); x = 1")
        sandbox.pause(mode="filesystem")
        sandbox.connect(timeout=3600)
        assert (
            sandbox.run_code("open('kept').read(), 'x' in globals()", timeout=0).text == "('on disk', False)"
        )


def test_a_stranger_cannot_run_code_where_other_ports_are_public():
    with Sandbox.create() as sandbox:
        assert fetch(f"https://{sandbox.get_host(49999)}/execute", {"code": "1"})[0] == 401


def test_a_sandbox_with_no_interpreter_says_so():
    with Sandbox.create("base") as sandbox, pytest.raises(SandboxException, match="no code interpreter runs"):
        sandbox.run_code("1")


@needs_node
def test_the_javascript_sdk_runs_code(tmp_path):
    run_in_node("code.test.mjs", tmp_path)


def test_the_cli_runs_a_cell_in_a_fresh_sandbox(tmp_path):
    code = f"\ufeffprint('a')\r\n{CHART}\r\n6 * 7\r\n"
    done = brood("code", "--images", tmp_path, input=code.encode())
    assert (done.returncode, done.stdout.decode()) == (0, f"a\n{tmp_path}/1.png\n42\n"), done.stderr
    assert (tmp_path / "1.png").read_bytes().startswith(b"\x89PNG")


def test_the_cli_keeps_state_in_a_sandbox_and_exits_by_the_cells_end():
    with Sandbox.create() as sandbox:
        code = ["code", "--sandbox", sandbox.sandbox_id]
        failed = brood(*code, "x = 1; raise ValueError('mine')")
        assert failed.returncode == 1 and b"ValueError: mine" in failed.stderr
        assert brood(*code, "--timeout", "500ms", "while True: pass").returncode == 124
        assert json.loads(brood(*code, "--json", "[x]").stdout)["results"][0]["json"] == [1]
        assert brood(*code, "--context", "other", "'x' in globals()").stdout == b"False\n"


def test_mcp_makes_a_sandbox_for_a_cell_and_returns_charts_as_images():
    with serve() as tools:
        text, image = tools.start("run_code", code=f"x = 42; {CHART}").result().content
        assert image.mime_type == "image/png" and is_png(image.data)
        sandbox_id = json.loads(text.text)["sandbox_id"]
        (text,) = tools.start("run_code", code="x", sandbox_id=sandbox_id).result().content
        assert json.loads(text.text)["results"] == "42\n"
