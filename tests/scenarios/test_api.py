"""/v1 as a client without the CLI uses it."""

import base64
import subprocess
from pathlib import Path

from host import api, get

REPOSITORY = Path(__file__).parents[2]


def run(**command):
    return api("POST", "/v1/run", {"sandbox": {"template": "base"}, "command": command})


def test_one_request_creates_a_sandbox_and_runs_a_command(hot_pool):
    status, result = run(argv=["sh", "-c", "cat; echo $A >&2; exit 7"], input="ü\n", env={"A": "1"})
    assert (status, result["stdout"], result["stderr"], result["truncated"]) == (200, "ü\n", "1\n", False)
    assert result["exit"] == {"code": 7, "reason": "exited", "message": None}
    assert result["sandbox"]["source"] == "hot"
    assert result["sandbox"]["id"].startswith(get("/v1/host")["id"])
    assert get("/v1/sandboxes") == []


def test_json_output_is_exact_in_base64_and_bounded():
    every_byte = base64.b64encode(bytes(range(256))).decode()
    assert run(argv=["cat"], input=every_byte, encoding="base64")[1]["stdout"] == every_byte
    result = run(argv=["sh", "-c", "yes | head -c 5000000"])[1]
    assert (len(result["stdout"]), result["truncated"], result["exit"]["code"]) == (4 << 20, True, 0)


def test_the_longest_timeout_is_no_timeout():
    assert run(argv=["true"], timeout_ms=2**64 - 1)[1]["exit"]["code"] == 0


def test_the_readmes_request_works():
    (example,) = (block for block in (REPOSITORY / "README.md").read_text().split("```") if "curl " in block)
    assert subprocess.check_output(["sh", "-ec", example.removeprefix("sh")], text=True).strip() == "42"
