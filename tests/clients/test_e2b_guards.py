"""What no SDK sends: requests with no right to pass, and malformed ones."""

import gzip
import json
import struct

import e2b
import pytest
from e2b import Sandbox
from lab import KEY, URL, api, fetch, new_key, sh

ACTIONS = ["connect", "resume", "timeout", "refreshes", "pause", "fork", "snapshots"]


def call(sandbox, route, body, kind="application/json", token=None, **more):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "Content-Type": kind, **more}
    return fetch(
        URL + route, body, headers={**headers, "X-Access-Token": token or sandbox._envd_access_token}
    )


def test_every_route_refuses_a_missing_or_foreign_key():
    sandbox, stranger = Sandbox.create(), new_key("stranger")
    own = [("POST", f"/{it}") for it in ACTIONS] + [
        ("GET", ""),
        ("DELETE", ""),
        ("GET", "/metrics"),
        ("GET", "/logs"),
        ("PUT", "/network"),
    ]
    for method, rest in own:
        for prefix in ("", "/v2"):
            path = f"{prefix}/sandboxes/{sandbox.sandbox_id}{rest}"
            answers = [api(method, path, key=key) for key in (None, "e2b_0", stranger)]
            assert [(status, body["code"]) for status, body in answers] == [
                (401, 401),
                (401, 401),
                (404, 404),
            ], path
    for path in [
        "/sandboxes",
        "/v2/sandboxes",
        "/v3/templates",
        "/snapshots",
        "/templates/aliases/base",
        "/secrets",
    ]:
        assert [api(method, path, key=None)[0] for method in ("GET", "POST")] == [401, 401], path
    build = api("POST", "/v3/templates", {"name": "mine"}, KEY)[1]["buildID"]
    status = f"/templates/mine/builds/{build}/status"
    assert [api("GET", status, key=key)[0] for key in (KEY, stranger)] == [200, 404]
    assert api("POST", f"/v2/templates/mine/builds/{build}", {"fromImage": "tiny"}, stranger)[0] == 404
    assert api("PUT", "/template-files/" + "0" * 40, b"tar", key=None)[0] == 401
    assert sandbox.is_running()


def test_a_token_is_for_one_sandbox_and_ends_with_its_key():
    sandbox, other = Sandbox.create(api_key=new_key("passing")), Sandbox.create()
    page = f"https://{sandbox.get_host(8000)}"
    assert (call(sandbox, "/process.Process/List", {})[0], fetch(page)[0]) == (200, 502)
    for token in (other._envd_access_token, KEY):
        assert call(sandbox, "/process.Process/List", {}, token=token)[0] == 401
        assert call(sandbox, "/files?path=/etc/passwd", None, token=token)[0] == 401

    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    assert api("DELETE", "/v1/keys/passing")[0] == 204
    with pytest.raises(Exception) as cut:
        sleeper.wait()
    assert not isinstance(cut.value, e2b.CommandExitException)
    assert (call(sandbox, "/process.Process/List", {})[0], fetch(page)[0]) == (401, 401)
    assert api("POST", "/v1/keys", {"name": "passing", "take_over": True})[0] == 201
    assert call(sandbox, "/process.Process/List", {})[0] == 401


def test_a_host_can_forbid_public_traffic():
    earlier = f"https://{Sandbox.create().get_host(8000)}"
    sh("echo 'e2b_public_traffic = false' >>/etc/brood/config.toml; systemctl restart brood.service")
    try:
        assert Sandbox.create().traffic_access_token and fetch(earlier)[0] == 403
        with pytest.raises(e2b.SandboxException, match="403: this host allows no public traffic"):
            Sandbox.create(network={"allow_public_traffic": True})
    finally:
        sh("sed -i /^e2b_public_traffic/d /etc/brood/config.toml; systemctl restart brood.service")
    assert fetch(earlier)[0] == 502


def test_a_malformed_request_is_refused_with_its_cause():
    sandbox = Sandbox.create()
    for body, cause in [
        (b"{", "invalid"),
        ({"templateID": "base", "timeout": 1 << 62}, "366 days"),
        ({}, "templateID"),
    ]:
        status, answer = api("POST", "/v2/sandboxes", body)
        assert status == 400 and cause in answer["message"], answer
    for query in ("limit=0", "state=ended", "startedAfter=noon", "order=up"):
        assert api("GET", f"/v2/sandboxes?{query}")[0] == 400, query

    def refusal(*arguments, **options):
        status, answer = call(sandbox, *arguments, **options)
        return json.loads(answer[5:])["error"]["message"] if status == 200 else json.loads(answer)["message"]

    start, stream = "/process.Process/Start", "application/connect+json"
    assert "over the limit" in refusal(start, struct.pack(">BI", 0, 1 << 31), stream)
    assert "middle of a message" in refusal(start, struct.pack(">BI", 0, 9) + b"{}", stream)
    assert "any codec but JSON" in refusal(start, b"\0" * 5, "application/connect+proto")
    assert "no NUL" in refusal("/filesystem.Filesystem/Stat", {"path": "a\0"})
    assert "empty" in refusal("/filesystem.Filesystem/Remove", {})
    assert "does not support GET /envs" in refusal("/envs", None)

    sandbox.files.write("kept", "whole")
    upload, form = "/files?path=kept", "multipart/form-data; boundary=x"
    head = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    assert "form is invalid" in refusal(upload, head + b"cut off" * 100, form)
    assert "cannot decompress" in refusal(
        upload, b"plain", "application/octet-stream", **{"Content-Encoding": "gzip"}
    )
    assert sandbox.files.read("kept") == "whole"


def test_a_sandbox_has_a_limit_of_watchers():
    files = Sandbox.create().files
    watchers = [files.watch_dir("/tmp") for _ in range(32)]
    with pytest.raises(e2b.RateLimitException, match="32 watchers"):
        files.watch_dir("/tmp")
    watchers[0].stop()
    assert files.watch_dir("/tmp").get_new_events() == []


def test_a_form_whose_head_never_ends_is_refused():
    endless = gzip.compress(b"--x\r\nContent-Disposition: " + b"a" * (64 << 20))
    status, answer = call(
        Sandbox.create(), "/files", endless, "multipart/form-data; boundary=x", **{"Content-Encoding": "gzip"}
    )
    assert status == 400 and b"outside its files" in answer
