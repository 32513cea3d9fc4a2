"""Cells of Python."""

import base64

import pytest


def test_state_lasts_and_cells_are_counted(server):
    first = server.run("x = 20")
    second = server.run("x + 22")
    assert second.text == "42"
    assert [it.of("number_of_executions")[0]["execution_count"] for it in (first, second)] == [1, 2]


def test_the_libraries_are_imported_and_the_warm_up_leaves_no_names(server):
    assert (
        server.run("import sys; {'numpy', 'pandas', 'matplotlib.pyplot'} <= sys.modules.keys()").text
        == "True"
    )
    assert server.run("plt").error["name"] == "NameError"


def test_output_of_python_of_c_and_of_children_arrives_before_the_value(server):
    outcome = server.run(
        "import os, sys\nprint('a')\nos.write(1, b'b\\xff\\n')\n!echo c\nprint('d', end='')\n1"
    )
    assert outcome.printed() == "a\nb\ufffd\nc\nd"
    assert outcome.events[-1] == outcome.result
    assert server.run(r"print('é\u2028', file=sys.stderr)").printed("stderr") == "é\u2028\n"


def test_much_output_arrives_whole(server):
    assert server.run("print('€' * 1_000_000)").printed() == "€" * 1_000_000 + "\n"


def test_a_long_cell_arrives_whole(server):
    assert server.run(f"len('{'x' * 500_000}')").text == "500000"


def test_a_table_has_text_html_and_data(server):
    code = "import pandas as pd; pd.DataFrame({'a': [1.5, None], 'b': pd.to_datetime(['2020-01-02', None])})"
    result = server.run(code).result
    assert "<table" in result["html"] and "1.5" in result["text"]
    assert result["data"] == {"a": [1.5, None], "b": ["2020-01-02T00:00:00", None]}


def test_json_is_given_where_it_can_hold_the_value(server):
    assert server.run("import numpy; {'a': numpy.arange(2), 1: float('nan')}").result["json"] == {
        "a": [0, 1],
        "1": None,
    }
    assert "json" not in server.run("[object()]").result
    assert "json" not in server.run("x = []; x.append(x); x").result


def test_a_string_is_its_own_text(server):
    assert server.run(r"'a\nb\ud800'").text == "a\nb?"


@pytest.mark.parametrize("ending", ["plt.show()", "None"])
def test_a_chart_is_a_png_once(server, ending):
    (chart,) = server.run(f"import matplotlib.pyplot as plt\nplt.plot([1, 2])\n{ending}").of("result")
    assert base64.b64decode(chart["png"], validate=True).startswith(b"\x89PNG")
    assert not chart["is_main_result"]
    assert server.run("pass").of("result") == []


def test_display_passes_on_forms_that_have_no_field(server):
    (result,) = server.run("display({'text/latex': 'x', 'a/b': [1]}, raw=True)").of("result")
    assert result == {"type": "result", "is_main_result": False, "latex": "x", "extra": {"a/b": [1]}}


def test_an_error_has_its_traceback_in_plain_text(server):
    error = server.run("def divide():\n    return 1 / 0\ndivide()").error
    assert (error["name"], error["value"]) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error["traceback"] and "\x1b" not in error["traceback"]
    assert "brood_interpreter" not in error["traceback"]


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("(", "SyntaxError"),
        ("exit()", "SystemExit"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("input()", "EOFError"),
        ("%nothing", "UsageError"),
        ("class Mine(BaseException): pass\nraise Mine()", "Mine"),
        ("raise ExceptionGroup('a', [ValueError()])", "ExceptionGroup"),
        ("from IPython.display import HTML; HTML('x' * 20_000_000)", "ResultTooLarge"),
    ],
)
def test_a_failure_is_named_and_keeps_the_state(server, code, name):
    server.run("x = 1")
    assert server.run(code).error["name"] == name
    assert server.run("x").text == "1"


def test_await_and_asyncio_run_both_work(server):
    assert server.run("import asyncio\nawait asyncio.sleep(0, 1)").text == "1"
    assert server.run("asyncio.run(asyncio.sleep(0, 2))").text == "2"


def test_a_pool_of_processes_runs_a_function_from_a_cell(server):
    code = "import multiprocessing\ndef double(x): return 2 * x\nwith multiprocessing.Pool(2) as pool: y = pool.map(double, [1, 2])\ny"
    assert server.run(code).text == "[2, 4]"


def test_the_child_of_a_fork_takes_no_cells(server):
    server.run("import os\nparent = os.getpid()\nchild = os.fork()")
    assert server.run("os.waitpid(child, 0)[1], os.getpid() == parent").text == "(0, True)"


def test_a_module_in_the_folder_imports_once_it_is_written(server):
    assert server.run("import mine").error["name"] == "ModuleNotFoundError"
    (server.folder / "mine.py").write_text("x = 5")
    assert server.run("import mine; mine.x").text == "5"


DRAW = "import random, numpy; random.random(), numpy.random.rand()"


def test_contexts_draw_different_numbers(server):
    first, second = (
        eval(server.run(DRAW, context_id=name, may_create_context=True).text) for name in ("first", "second")
    )
    assert first[0] != second[0] and first[1] != second[1]


def test_a_seed_holds_until_the_host_name_changes(server):
    seed = "import random, numpy; random.seed(1); numpy.random.seed(1)"
    seeded = eval(server.run(f"{seed}\n{DRAW}").text)
    server.run(seed)
    assert eval(server.run(DRAW).text) == seeded
    server.run(f"{seed}\nimport socket; socket.gethostname = lambda: 'a-clone'")
    cloned = eval(server.run(DRAW).text)
    assert cloned[0] != seeded[0] and cloned[1] != seeded[1]


def test_contexts_have_their_own_passwords_for_multiprocessing(server):
    code = "import multiprocessing; multiprocessing.current_process().authkey.hex()"
    assert server.run(code).text != server.run(code, restart=True).text


def test_a_cell_can_choose_how_multiprocessing_starts(server):
    assert server.run("import multiprocessing; multiprocessing.set_start_method('spawn'); 1").text == "1"


def test_prompts_in_a_string_stay(server):
    text = "def f():\n    >>> f()\n    ... more\nIn [1]: x\n"
    assert server.run(f"text = '''{text}'''\ntext").text == text


def test_an_interrupted_cell_that_awaits_does_not_go_on_in_a_later_one(server):
    code = "import asyncio\ngo = asyncio.Event(); x = 1\nasyncio.get_running_loop().call_soon(print)\nawait go.wait()\nx = 2"
    server.start_until_output(code).close()
    assert server.run("go.set()\nfor _ in range(9): await asyncio.sleep(0)\nx").text == "1"


def test_what_c_has_buffered_belongs_to_its_cell(server):
    assert server.run("import ctypes; ctypes.CDLL(None).printf(b'from C');").printed() == "from C"


def test_output_survives_a_child_that_makes_the_pipes_non_blocking(server):
    assert (
        len(server.run("import os; os.set_blocking(1, False); print('x' * 999_999)").printed()) == 1_000_000
    )
    server.run("os.set_blocking(1, False)")
    assert len(server.run("!head -c 1000000 /dev/zero").printed()) == 1_000_000


def test_a_table_with_two_columns_of_one_name_has_no_data(server):
    assert "data" not in server.run("import pandas; pandas.DataFrame([[1, 2]], columns=['a', 'a'])").result
