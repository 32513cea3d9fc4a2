"""`brood mcp`, as the official MCP client sees it."""

import base64
import contextlib
import json
import os
import subprocess
from datetime import datetime
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from lab import ADMIN_KEY, KEY, PATIENCE, URL, api, fetch, sh, until
from mcp import Client, StdioServerParameters

CLI = os.environ["BROOD_TEST_CLI"]
# Each tool that takes a sandbox, with its other arguments.
ON_A_SANDBOX = {
    "run_command": {"command": "true"},
    "run_code": {"code": "1"},
    "read_command_output": {"command_id": 1},
    "kill_command": {"command_id": 1},
    "read_file": {"path": "/etc/passwd"},
    "write_file": {"path": "/tmp/a", "content": ""},
    "get_preview_url": {"port": 80},
    "fork_sandbox": {},
    "create_checkpoint": {},
    "list_checkpoints": {},
    "delete_checkpoint": {"checkpoint": "a"},
    "rollback_sandbox": {},
    "undo": {},
    "destroy_sandbox": {},
}

# Importing http.server takes many seconds in the lab.
WEB_SERVER = r"""
import _socket, os
listener = _socket.socket()
listener.bind(("127.0.0.1", 8000))
listener.listen()
print("Serving")
while True:
    with open(listener._accept()[0], "r+b", 0) as peer:
        os.write(2, peer.read(4096))
        peer.write(b"HTTP/1.0 200 OK\r\n\r\n" + open("page", "rb").read())
"""


class Tools:
    def __init__(self, portal, client, **common):
        self.portal, self.client, self.common = portal, client, common

    def start(self, tool, **arguments):
        return self.portal.start_task_soon(self.client.call_tool, tool, self.common | arguments)

    def __call__(self, tool, **arguments):
        result = self.start(tool, **arguments).result()
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def refusal(self, tool, **arguments):
        result = self.start(tool, **arguments).result()
        assert result.is_error, result.content
        return result.content[0].text

    def sandbox(self, **arguments):
        """The same tools, aimed at a new sandbox."""
        return Tools(self.portal, self.client, sandbox_id=self("create_sandbox", **arguments)["sandbox_id"])

    def commands(self):
        return api("GET", f"/v1/sandboxes/{self.common['sandbox_id']}/commands")[1]


@contextlib.contextmanager
def serve(*flags, key=KEY, mode="auto"):
    server = StdioServerParameters(
        command="/bin/sh",
        args=["-c", 'echo $$ >mcp.pid; exec "$0" mcp "$@"', CLI, *flags],
        env={"BROOD_HOST": URL, "BROOD_API_KEY": key},
    )
    client = Client(server, mode=mode, read_timeout_seconds=PATIENCE)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Tools(portal, client)


def peak_memory():
    status = Path("/proc", Path("mcp.pid").read_text().strip(), "status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_tools_describe_themselves(mode):
    with serve("--max-output=2000", mode=mode) as tools:
        listed = {it.name: it for it in tools.portal.call(tools.client.list_tools).tools}
        assert "at most 2000 bytes" in tools.client.instructions
        assert tools("list_sandboxes") == {"sandboxes": []}
    assert set(listed) == {"create_sandbox", "list_sandboxes", *ON_A_SANDBOX}
    assert all(it.description and it.annotations.title for it in listed.values())
    # Its answer can have images, which structured content cannot hold.
    assert [name for name, it in listed.items() if not it.output_schema] == ["run_code"]
    harmless = {name for name, it in listed.items() if it.annotations.read_only_hint}
    assert harmless == {"list_sandboxes", "list_checkpoints", "read_file", "read_command_output"}


def test_without_a_client_it_says_so_on_standard_error():
    done = subprocess.run([CLI, "--host", URL, "mcp"], input="", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (125, "")
    assert "no MCP client" in done.stderr


def test_commands():
    with serve() as tools:
        box = tools.sandbox(env={"A": "a"})
        script = '[[ $A ]] && echo "$A $B $PWD $UID"; cat >&2; exit 3'
        done = box("run_command", command=script, env={"B": "$b"}, cwd="/tmp", user="nobody", stdin="é\n")
        assert done == {"exit_code": 3, "stdout": "a $b /tmp 65534\n", "stderr": "é\n", "omitted_bytes": 0}
        assert box("run_command", command="wc -c", stdin="x" * 1_100_000)["stdout"] == "1100000\n"
        assert box("run_command", command="cat; echo end", stdin="")["stdout"] == "end\n"
        assert box("run_command", command="sleep 999", timeout_seconds=1)["exit_code"] == 124
        lost = box("run_command", command="true", cwd="/nowhere")
        assert lost["exit_code"] == 125 and "/nowhere" in lost["message"]

        call = box.start("run_command", command="sleep 999", timeout_seconds=999)
        until(box.commands)
        call.cancel()
        until(lambda: not box.commands())

        call = box.start("run_command", command="echo a; until [ -e /go ]; do sleep 1; done; cat", stdin="b")
        until(lambda: any(it["output_bytes"] for it in box.commands()))
        sh("systemctl restart brood.service")
        box("write_file", path="/go", content="")
        assert call.result().structured_content["stdout"] == "a\nb"


def test_files_and_the_bound_on_output():
    with serve("--max-output=1024") as tools:
        box = tools.sandbox()
        path, text, binary = "/tmp/new/a b&user=c#%2F?é", "€" * 500, bytes(range(256)) * 5
        assert box("write_file", path=path, content=text) == {"size": 1500}
        first = box("read_file", path=path, limit=9999)
        assert first == {"content": "€" * 341, "encoding": "utf8", "size": 1500, "next_offset": 1023}
        assert box("read_file", path=path, offset=1023) == first | {"content": "€" * 159, "next_offset": None}
        assert box("read_file", path=path, offset=3, limit=7) == first | {"content": "€€", "next_offset": 9}
        assert box("read_file", path=path, offset=9999) == first | {"content": "", "next_offset": None}

        box("write_file", path="/tmp/b", content=base64.encodebytes(binary).decode(), encoding="base64")
        pages = [box("read_file", path="/tmp/b", offset=offset) for offset in (0, 768)]
        assert [(it["encoding"], it["next_offset"]) for it in pages] == [("base64", 768), ("base64", None)]
        assert b"".join(base64.b64decode(it["content"]) for it in pages) == binary

        cut = box("run_command", command=f"cat '{path}' | tee /dev/stderr; truncate -s 100G /tmp/huge")
        assert cut["stdout"] == cut["stderr"] == "€" * 170 + "\n[... 480 bytes left out ...]\n" + "€" * 170
        assert cut["omitted_bytes"] == 960

        before, size = peak_memory(), 6 << 20
        flood = box("run_command", command=f"printf start; head -c {size} /dev/zero; printf end")
        assert flood["stdout"].startswith("start") and flood["stdout"].endswith("end")
        assert flood["omitted_bytes"] == size + 8 - 1024
        page = box("read_file", path="/tmp/huge", offset=size)
        assert (page["size"], page["next_offset"]) == (100 << 30, size + 768)
        assert peak_memory() - before < size / 2

        assert "/nowhere" in box.refusal("read_file", path="/nowhere")
        assert "not a regular file" in box.refusal("read_file", path="/dev/zero")
        assert "denied" in box.refusal("write_file", path="/etc/a", content="a" * 2_000_000, user="nobody")
        assert "not base64" in box.refusal("write_file", path="/a", content="!", encoding="base64")
        assert len(box.refusal("read_file", path="/a", offset="x" * 9999)) < 1100


def test_a_write_is_undone_and_a_checkpoint_is_gone_back_to():
    with serve() as tools:
        box = tools.sandbox(undoable=True)
        box("write_file", path="/tmp/a", content="first")
        taken = box("create_checkpoint", name="early")
        for content in ("second", "third"):
            box("write_file", path="/tmp/a", content=content)
        assert box("undo")["before"] == "write /tmp/a"
        assert box("read_file", path="/tmp/a")["content"] == "second"
        assert box("rollback_sandbox") == taken
        assert box("read_file", path="/tmp/a")["content"] == "first"
        box("delete_checkpoint", checkpoint="early")
        assert [it["before"] for it in box("list_checkpoints")["checkpoints"]] == ["write /tmp/a"]


def test_a_server_in_the_background_is_previewed_forked_and_ended():
    with serve() as tools:
        box = tools.sandbox()
        box("write_file", path="/srv/page", content="parent")
        started = box("run_command", command="python3 -uS", stdin=WEB_SERVER, cwd="/srv", background=True)
        job = {"command_id": started["command_id"]}
        until(lambda: "Serving" in box("read_command_output", **job)["stdout"])
        log = box("read_command_output", **job)
        assert started["exit_code"] is None and log["exit_code"] is None

        [child] = box("fork_sandbox")["sandboxes"]
        assert child["parent"] == box.common["sandbox_id"] and child["expires_at"]
        box("write_file", sandbox_id=child["sandbox_id"], path="/srv/page", content="child")
        for sandbox, page in [(child["parent"], b"parent"), (child["sandbox_id"], b"child")]:
            url = tools("get_preview_url", sandbox_id=sandbox, port=8000)["url"]
            assert fetch(url) == (200, page)

        assert box("kill_command", **job) == {"killed": job["command_id"]}
        assert until(lambda: box("read_command_output", **job)["exit_code"]) == 137
        news = box("read_command_output", **job, offset=log["next_offset"])
        assert news["stdout"] == "" and "GET / " in news["stderr"]

        assert box("destroy_sandbox") == {"destroyed": child["parent"]}
        assert tools("list_sandboxes") == {"sandboxes": [child]}
        assert "there is no sandbox" in box.refusal("run_command", command="true")


def test_with_an_admin_key_a_model_still_has_only_what_it_is_allowed():
    others = [
        api("POST", "/v1/sandboxes", {"template": "base", "metadata": metadata})[1]["id"]
        for metadata in ({}, {"brood.mcp": "another"})
    ]
    with serve(
        "--max-sandboxes=1", "--timeout=10m", "--max-timeout=1h", "--no-network", key=ADMIN_KEY
    ) as tools:
        for other in [*others, "", "../templates/base"]:
            for tool, arguments in ON_A_SANDBOX.items():
                assert "there is no sandbox" in tools.refusal(tool, sandbox_id=other, **arguments)
        for arguments, message in [
            ({"image": "oci:/tmp/layout"}, "is on the host"),
            ({"image": "upload:0a"}, "is on the host"),
            ({"image": "127.0.0.1:5001/library/tiny"}, "--registries"),
            ({"template": "oci:/tmp/layout"}, "not a template's name"),
            ({"template": "web@client"}, "not a template's name"),
            ({"template": "missing"}, "there is no template"),
            ({"template": "base", "image": "tiny"}, "not both"),
            ({"timeout_seconds": 3601}, "at most 3600"),
            ({"timeout_seconds": 0}, "nonzero"),
            ({"volumes": []}, "unknown field"),
        ]:
            assert message in tools.refusal("create_sandbox", **arguments)

        box = tools.sandbox(image="tiny")
        assert [it["sandbox_id"] for it in tools("list_sandboxes")["sandboxes"]] == [box.common["sandbox_id"]]
        assert "limit of 1" in tools.refusal("create_sandbox")
        assert "limit of 1" in box.refusal("fork_sandbox")
    made = api("GET", f"/v1/sandboxes/{box.common['sandbox_id']}")[1]
    lifetime = datetime.fromisoformat(made["expires_at"]) - datetime.fromisoformat(made["created_at"])
    assert made["template"].startswith("image-") and not made["network"]["enabled"]
    assert round(lifetime.total_seconds() / 60) == 10
    assert [api("GET", f"/v1/sandboxes/{it}")[1]["state"] for it in others] == ["running"] * 2
