"""What all languages share: contexts, variables, interrupts and refusals."""

import json
import shutil
import socket

import pytest

NEEDS_NODE = pytest.mark.skipif(not shutil.which("node"), reason="it needs Node.js")
SET = {"python": "x = 7", "javascript": "x = 7", "bash": "x=7"}
SHOW = {"python": "print(x)", "javascript": "console.log(x)", "bash": "echo $x"}
SHOW_VARIABLE = {
    "python": "import os; print(os.environ.get('NAME', ''))",
    "javascript": "console.log(process.env.NAME ?? '')",
    "bash": "printenv NAME || echo",
}
EXIT = {"python": "import os; os._exit(3)", "javascript": "process.exit(3)", "bash": "exit 3"}
each_language = pytest.mark.parametrize(
    "language", ["python", pytest.param("javascript", marks=NEEDS_NODE), "bash"]
)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "print(1)\nwhile True: pass"),
        ("python", "import time; print(1); time.sleep(1000)"),
        ("python", "!echo 1; sleep 1000\nx = 0"),
        ("python", "print(1)\nwhile True: display('x' * 200_000)"),
        ("python", "import asyncio; print(1); await asyncio.sleep(1000)"),
        pytest.param("javascript", "console.log(1); while (true) {}", marks=NEEDS_NODE),
        pytest.param("javascript", "console.log(1); await new Promise(() => {})", marks=NEEDS_NODE),
        ("bash", "f() { echo 1; while :; do :; done; }; f; x=0"),
        ("bash", "sh -c 'echo 1; exec sleep 1000'; x=0"),
    ],
)
def test_a_client_that_leaves_interrupts_its_cell_and_the_state_stays(server, language, code):
    server.run(SET[language], language=language)
    server.start_until_output(code, language=language, env_vars={"NAME": "cell"}).close()
    assert server.run(SHOW[language], language=language).printed() == "7\n"
    assert server.run(SHOW_VARIABLE[language], language=language).printed() == "\n"


def test_a_cell_whose_client_left_while_it_waited_never_runs(server):
    running = server.start_until_output("import time; x = 1; print(1); time.sleep(1000)")
    server.start("x = 2").close()
    running.close()
    assert server.run("x").text == "1"


@each_language
def test_a_cells_variables_go_over_the_sandboxs_and_do_not_last(server, language):
    def shown(**fields):
        return server.run(SHOW_VARIABLE[language], language=language, **fields).printed()

    awkward = "a 'b' \"c\" $(d) `e`\n\\f"
    sandbox = {"NAME": awkward, "UID": "1", "odd name;": "x"}
    assert shown(sandbox_env_vars=sandbox) == awkward + "\n"
    assert shown(sandbox_env_vars=sandbox, env_vars={"NAME": awkward * 2}) == awkward * 2 + "\n"
    assert shown(sandbox_env_vars=sandbox) == awkward + "\n"
    assert shown(sandbox_env_vars={}) == "\n"


def test_a_cells_change_to_a_variable_of_the_sandbox_lasts(server):
    server.run("import os; os.environ['NAME'] = 'mine'", sandbox_env_vars={"NAME": "given"})
    assert server.run("os.environ['NAME']", sandbox_env_vars={"NAME": "given"}).text == "mine"
    assert server.run("os.environ['HOSTNAME']").text == socket.gethostname()


@each_language
def test_a_context_that_exits_says_so_and_starts_again(server, language):
    error = server.run(EXIT[language], language=language).error
    assert error["name"] == "ContextEnded" and "status 3" in error["value"]
    outcome = server.run(f"{SET[language]}\n{SHOW[language]}", language=language)
    assert (outcome.printed(), outcome.printed("stderr")) == ("7\n", "")


def test_the_next_cell_is_told_of_a_death_between_cells(server):
    pid = server.run("import os; x = 1; os.getpid()").text
    server.run(f"kill -9 {pid}; while test -e /proc/{pid}; do :; done", language="bash")
    outcome = server.run("x")
    assert outcome.of("error") and "lack of memory" in outcome.printed("stderr") + outcome.error["value"]


def test_what_a_cell_leaves_running_can_print_without_end(server):
    server.run(
        "(while test ! -e go; do sleep 0.02; done; head -c 1000000 /dev/zero; touch done) &", language="bash"
    )
    (server.folder / "go").touch()
    server.until((server.folder / "done").exists)


def test_contexts_are_apart_and_can_be_restarted_and_removed(server):
    context = json.load(server.request("POST", "/contexts", {"cwd": "/"}))
    assert json.load(server.request("GET", "/contexts"))[-1] == context
    server.run("x = 1")
    assert server.run("x", context_id=context["id"]).error["name"] == "NameError"
    assert server.run("import os; y = 1; os.getcwd()", context_id=context["id"]).text == "/"

    deaf = "import signal, time; signal.signal(2, signal.SIG_IGN); print(1); time.sleep(1000)"
    running = server.start_until_output(deaf, context_id=context["id"])
    assert server.run("x").text == "1"
    assert server.request("POST", f"/contexts/{context['id']}/restart").status == 200
    assert "restarted" in server.finish(running).error["value"]
    assert server.run("y", context_id=context["id"]).error["name"] == "NameError"

    assert server.request("DELETE", f"/contexts/{context['id']}").status == 200
    assert server.request("POST", "/execute", {"code": "", "context_id": context["id"]}).status == 404


def test_a_cell_can_restart_its_context_first(server):
    server.run("x = 1")
    assert server.run("x", restart=True).error["name"] == "NameError"


def test_contexts_are_bounded(server):
    statuses = [server.request("POST", "/contexts", {}).status for _ in range(62)]
    assert statuses == [200] * 61 + [400]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/execute", {"code": "", "language": "R"}, "'r' is not supported"),
        ("/contexts", {"language": "typescript"}, "'typescript' is not supported"),
        ("/contexts", {"cwd": "/nowhere"}, "'/nowhere' does not exist"),
        ("/execute", {"code": "", "language": "bash", "context_id": "python"}, "runs python"),
        ("/execute", {}, "no `code`"),
        ("/execute", {"code": 1}, "must be a string"),
        ("/execute", {"code": "\0"}, "NUL"),
        ("/execute", {"code": "", "env_vars": {"a=b": ""}}, "name of a variable"),
        ("/execute", {"code": "", "env_vars": {"a": 1}}, "must be a string"),
        ("/execute", b"[" * 100_000, "not JSON"),
        ("/execute", [], "JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(server, path, body, words):
    answer = server.request("POST", path, body)
    message = answer.read().decode()
    assert answer.status == 400 and words in message


def test_a_web_page_cannot_run_a_cell(server):
    assert server.request("POST", "/execute", {"code": "1"}, {"Origin": "http://page.test"}).status == 403
