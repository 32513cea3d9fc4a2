"""/v1 as a client without the CLI uses it."""

import base64
import json
import subprocess
from pathlib import Path

from host import api, get, request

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


def test_a_kept_sandbox_takes_more_commands():
    body = {"sandbox": {"template": "base"}, "command": {"argv": ["touch", "/kept"]}, "keep": True}
    path = "/v1/sandboxes/" + api("POST", "/v1/run", body)[1]["sandbox"]["id"]
    assert api("POST", f"{path}/exec", {"argv": ["ls", "/kept"]})[1]["stdout"] == "/kept\n"
    assert [api("DELETE", path)[0], api("GET", path)[0]] == [204, 404]


def test_json_output_is_exact_in_base64_and_bounded():
    every_byte = base64.b64encode(bytes(range(256))).decode()
    assert run(argv=["cat"], input=every_byte, encoding="base64")[1]["stdout"] == every_byte
    result = run(argv=["sh", "-c", "yes | head -c 5000000"])[1]
    assert (len(result["stdout"]), result["truncated"], result["exit"]["code"]) == (4 << 20, True, 0)


def test_a_body_as_windows_saves_it():
    assert api("POST", "/v1/sandboxes", b'\xef\xbb\xbf{\r\n"template": "base"\r\n}\r\n')[0] == 201


def test_bad_requests_are_refused_by_name_and_spend_no_member(hot_pool):
    members = get("/v1/pools")[0]["members"]
    for (status, error), expected, cause in (
        (api("POST", "/v1/run", b"{"), 400, "JSON is invalid"),
        (api("POST", "/v1/run", b'{"sandbox":' * 10000), 400, "JSON is invalid"),
        (api("POST", "/v1/run", b" " * (1 << 20) + b"{}"), 413, "over the limit of 1048576 bytes"),
        (api("POST", "/v1/sandboxes", {"template": "base", "tmplate": 1}), 400, "unknown field `tmplate`"),
        (run(argv=["a\0b"]), 400, "NUL"),
        (run(argv=["true"], env={"A=B": "c"}), 400, '"A=B"'),
        (run(argv=["true"], env={"A": "x" * 200_000}), 413, "environment is over the limit"),
        (run(argv=["true"], timeout_ms=0), 400, "timeout"),
        (run(argv=["true"], stdin=True), 400, "application/vnd.brood.stream"),
        (run(argv=["true"], input="!", encoding="base64"), 400, "not base64"),
        (api("POST", "/v1/sandboxes/x/commands/y/stdin"), 400, "y"),
        (api("POST", "/v1/templates", {"image": "oci:relative"}), 400, "not absolute"),
        (api("POST", "/v1/templates", {"image": "oci-archive:/dev/zero"}), 422, "not a file"),
        (api("POST", "/v1/templates", {"image": "upload:1"}), 404, "no upload"),
        (api("GET", "/v2"), 404, "no route GET /v2"),
        (api("PUT", "/v1/run"), 405, "no route PUT /v1/run"),
    ):
        assert (status, cause in error["message"]) == (expected, True), error
    assert get("/v1/pools")[0]["members"] == members


def test_the_longest_timeout_is_no_timeout():
    assert run(argv=["true"], timeout_ms=2**64 - 1)[1]["exit"]["code"] == 0


def test_every_described_route_exists():
    for path, operations in json.loads((REPOSITORY / "pkgs/brood/openapi.json").read_text())["paths"].items():
        for method in operations.keys() if path not in ("/v1/uploads", "/v1/host/checks") else ():
            with request(method.upper(), path.format(id="x", name="x", command=0, port=80)) as response:
                assert response.status < 300 or b"no route" not in response.read(), path


def test_the_readmes_request_works():
    (example,) = (block for block in (REPOSITORY / "README.md").read_text().split("```") if "curl " in block)
    assert subprocess.check_output(["sh", "-ec", example.removeprefix("sh")], text=True).strip() == "42"
