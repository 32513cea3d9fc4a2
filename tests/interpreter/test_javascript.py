"""Cells of JavaScript."""

import shutil

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="it needs Node.js")


@pytest.fixture
def run(server):
    return lambda code: server.run(code, language="js")


def test_names_last_and_can_be_declared_again(run):
    assert run("const x = 1; function f() { return x }").of("result") == []
    assert run("const x = await Promise.resolve(2); x + 40").text == "42"
    assert run("typeof f").text == "function"


def test_values(run):
    assert run("({ a: [1] })").result["json"] == {"a": [1]}
    assert run("Promise.resolve('text')").text == "text"
    assert [run(code).text for code in ("null", "10n", "NaN", "new Map()")] == [
        "null",
        "10n",
        "NaN",
        "Map(0) {}",
    ]


def test_much_output_arrives_whole(run):
    assert run("console.log('x'.repeat(1e6))").printed() == "x" * 1_000_000 + "\n"


def test_errors(run):
    error = run("\nnull.x").error
    assert (
        error["name"] == "TypeError"
        and "cell:2" in error["traceback"]
        and "kernel.js" not in error["traceback"]
    )
    assert run("(").error["name"] == "SyntaxError"
    assert run("await Promise.reject(7)").error["value"] == "7"


def test_a_forgotten_rejection_keeps_the_state(run):
    assert "lost" in run("var x = 1; Promise.reject(new Error('lost')); 0").printed("stderr")
    assert run("x").text == "1"


def test_packages_come_from_the_folder(server, run):
    (server.folder / "node_modules/mine").mkdir(parents=True)
    (server.folder / "node_modules/mine/index.js").write_text("exports.x = 5")
    assert run("require('mine').x").text == "5"
    assert run("(await import('mine')).x").text == "5"
    assert (
        run(
            "import whole, {\n x as y } from 'mine'; import * as all from 'os'\nimport 'fs'\nwhole.x + y"
        ).text
        == "10"
    )
    assert run("all.EOL").text == "\n"


def test_an_import_within_a_string_stays(run):
    assert run("import fs from 'fs'\n`\nimport a from 'b'`").text == "\nimport a from 'b'"
    assert run("({ import(text) { return text } }).import('import(1)')").text == "import(1)"
