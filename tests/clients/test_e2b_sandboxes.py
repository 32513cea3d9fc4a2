"""A sandbox's life, through E2B's Python SDK."""

import datetime
import os
import re
import subprocess
import sys
from pathlib import Path

import e2b
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState
from lab import DOMAIN, FAR, NEAR, PATIENCE, api, fetch, new_key, sh, until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
HERE = Path(__file__).parent
COUNTER = "n=0; while :; do echo $((n += 1)) >next; mv next count; sleep 0.1; done"
TLS_SERVER = """
import http.server, ssl

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers["Host"].encode())

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("own.pem")
server = http.server.HTTPServer(("127.0.0.1", 8443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""


def now():
    return datetime.datetime.now(datetime.UTC)


def listed(**options):
    pages, paginator = [], Sandbox.list(**options)
    while paginator.has_next:
        pages.append([it.sandbox_id for it in paginator.next_items()])
    return pages


def count(sandbox):
    return int(until(lambda: sandbox.files.exists("count")) and sandbox.files.read("count"))


@pytest.mark.both_ways
def test_the_readme_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (HERE / "../../README.md").read_text(), re.S)
    assert len(example.splitlines()) == 6
    assert subprocess.check_output([sys.executable, "-c", example], timeout=PATIENCE).split() == [b"42"]


def test_the_older_sdk_works(tmp_path):
    pytest_of_old = [os.environ["BROOD_TEST_OLD_PYTHON"], "-B", "-m", "pytest", "-p", "no:cacheprovider"]
    subprocess.run(
        [*pytest_of_old, "-q", "--tb=short", "-m", "old_too", *HERE.glob("test_e2b_*.py")],
        cwd=tmp_path,
        check=True,
    )


@pytest.mark.old_too
@pytest.mark.both_ways
def test_a_sandbox_is_created_described_connected_to_and_killed():
    sandbox = Sandbox.create(timeout=1000, metadata={"job": "7"}, envs={"WHO": "wörld"})
    id, info = sandbox.sandbox_id, sandbox.get_info()
    assert (info.template_id, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"job": "7"})
    assert (info.cpu_count, info.memory_mb, info.envd_version) == (1, 1024, "0.6.4")
    assert (info.end_at - info.started_at).total_seconds() == pytest.approx(1000, abs=5)

    again = Sandbox.connect(id, timeout=10)
    assert again.is_running() and again.commands.run("echo $WHO").stdout == "wörld\n"
    assert again.get_info().end_at == info.end_at
    assert Sandbox.connect(id, timeout=2000).get_info().end_at > info.end_at

    assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
    for call in (sandbox.get_info, sandbox.pause, sandbox.connect, lambda: sandbox.set_timeout(9)):
        with pytest.raises(e2b.NotFoundException):
            call()
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("true")


def test_a_timeout_kills_or_pauses_and_use_resumes():
    doomed, sleepy = Sandbox.create(), Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleepy.files.write("note", "kept")
    for sandbox in (doomed, sleepy):
        sandbox.set_timeout(1)
    until(lambda: not doomed.is_running())
    with pytest.raises(e2b.SandboxNotFoundException):
        doomed.get_info()
    until(lambda: sleepy.get_info().state == SandboxState.PAUSED)
    assert sleepy.get_info().lifecycle["auto_resume"]
    sleepy.connect(timeout=600).pause()
    assert not sleepy.is_running() and sleepy.files.read("note") == "kept"


@pytest.mark.old_too
def test_listing_has_filters_and_pages():
    odd = {"a b&c": "x=%41+é"}
    first, second, third = (
        Sandbox.create(metadata=it).sandbox_id for it in [odd, {"n": "2"}, odd | {"n": "3"}]
    )
    Sandbox.pause(second)
    assert listed(limit=2) == [[third, second], [first]]
    assert listed(query=SandboxQuery(metadata=odd)) == [[third, first]]
    assert listed(query=SandboxQuery(metadata=odd | {"n": "3"})) == [[third]]
    assert listed(query=SandboxQuery(state=[SandboxState.PAUSED])) == [[second]]
    assert listed(query=SandboxQuery(state=list(SandboxState))) == [[third, second, first]]
    assert listed(api_key=new_key(f"lister-{first}")) == [[]]
    assert [it["sandboxID"] for it in api("GET", "/sandboxes")[1]] == [third, first]


def test_listing_goes_by_time_and_template_in_either_order():
    first, second = Sandbox.create().sandbox_id, Sandbox.create().sandbox_id
    assert listed(order="asc", limit=1) == [[first], [second]]
    assert listed(query=SandboxQuery(started_after=Sandbox.get_info(second).started_at)) == [[second]]
    assert [listed(query=SandboxQuery(template=it)) for it in ("base", "other")] == [[[second, first]], [[]]]


@pytest.mark.old_too
def test_metrics_show_what_the_guest_uses():
    sandbox = Sandbox.create()
    idle = sandbox.get_metrics()[-1]
    # The kernel's count of available memory is only good to some megabytes.
    sandbox.commands.run("head -c 100M /dev/zero >/dev/shm/held; head -c 20M /dev/zero >stored; sync")
    sandbox.commands.run("while :; do :; done", background=True)
    busy = sandbox.get_metrics()[-1]
    assert 900 << 20 < busy.mem_total <= 1024 << 20 and busy.disk_total == 1 << 30 and busy.cpu_count == 1
    assert busy.mem_used - idle.mem_used > 75 << 20 and busy.disk_used - idle.disk_used > 15 << 20
    assert 0 < busy.cpu_used_pct <= 100
    assert sandbox.get_metrics(end=now() - datetime.timedelta(days=1)) == []

    # A range that has ended has only the samples that were taken unasked.
    later = busy.timestamp + datetime.timedelta(seconds=2)
    past = until(lambda: sandbox.get_metrics(start=later, end=now() - datetime.timedelta(seconds=2)))
    assert past[0].cpu_used_pct > 0 and past[0].mem_used - idle.mem_used > 75 << 20


def test_a_log_names_programs_and_none_of_their_secrets():
    sandbox = Sandbox.create(envs={"OF_SANDBOX": "secret-1"})
    script = "echo $OF_SANDBOX $OF_COMMAND secret-3; exit 3"
    process = sandbox.commands.run(script, envs={"OF_COMMAND": "secret-2"}, background=True)
    with pytest.raises(e2b.CommandExitException):
        process.wait()
    sandbox.kill()
    status, answer = api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs")
    assert status == 200 and "secret" not in str(answer)
    assert [entry["message"] for entry in answer["logs"]] == [
        "the sandbox was created",
        f"the process {process.pid} started: echo",
        f"the process {process.pid} ended with status 3",
        "the sandbox was killed",
    ]


@pytest.mark.old_too
def test_a_command_goes_on_after_a_pause():
    sandbox = Sandbox.create()
    counter = sandbox.commands.run(COUNTER, background=True, timeout=0)
    before = count(sandbox)
    sandbox.pause()
    assert not sandbox.is_running() and sandbox.get_info().state == SandboxState.PAUSED
    with pytest.raises(e2b.TimeoutException):
        counter.wait()
    resumed = Sandbox.connect(sandbox.sandbox_id)
    until(lambda: count(resumed) > before + 3)
    assert [it.pid for it in resumed.commands.list()] == [counter.pid]


def test_a_paused_sandbox_can_reboot():
    sandbox = Sandbox.create()
    sandbox.commands.run(COUNTER, background=True, timeout=0)
    before = count(sandbox)
    assert (sandbox.pause(), sandbox.pause()) == (True, False)
    sandbox.connect(on_resume="reboot")
    assert sandbox.commands.list() == [] and count(sandbox) >= before


def test_a_pause_or_a_snapshot_of_the_file_system_has_what_was_never_synced():
    sandbox = Sandbox.create(envs={"KEPT": "yes"})
    written = sandbox.commands.run("head -c 3M /dev/urandom | tee data | sha256sum").stdout
    sandbox.commands.run("touch /dev/shm/lost; sleep 1000", background=True, timeout=0)
    snapshot = sandbox.create_snapshot(mode="filesystem")
    assert len(sandbox.commands.list()) == 1
    assert sandbox.commands.run("echo later >note; echo $KEPT").stdout == "yes\n"
    sandbox.pause(mode="filesystem", strict=True)
    sandbox.connect(request_timeout=PATIENCE)
    copy = Sandbox.create(snapshot.snapshot_id, request_timeout=PATIENCE)
    for booted in (sandbox, copy):
        assert booted.commands.list() == []
        assert booted.commands.run("sha256sum <data; ls /dev/shm").stdout == written
    assert sandbox.commands.run("cat note; echo $KEPT").stdout == "later\nyes\n"
    assert not copy.files.exists("note")


def test_forks_and_snapshots_begin_where_their_original_was():
    parent = Sandbox.create()
    parent.files.write("note", "parent")
    counter = parent.commands.run(COUNTER, background=True, timeout=0)
    left, right = parent.fork(count=2)
    left.files.write("note", "left")
    assert [it.files.read("note") for it in (parent, left, right)] == ["parent", "left", "parent"]
    assert len({it._envd_access_token for it in (parent, left, right)}) == 3
    assert right.commands.kill(counter.pid) and len(parent.commands.list()) == 1

    named, nameless = left.create_snapshot("kept"), parent.create_snapshot()
    assert Sandbox.create(named.snapshot_id).files.read("note") == "left"
    assert parent.list_snapshots().next_items() == [nameless]
    pages = Sandbox.list_snapshots(limit=1)
    assert [pages.next_items(), pages.next_items(), pages.has_next] == [[named], [nameless], False]
    assert [Sandbox.delete_snapshot("kept") for _ in range(2)] == [True, False]


@pytest.mark.old_too
def test_a_network_policy_holds_and_can_be_changed():
    def reached(sandbox):
        script = f"for it in {NEAR} {FAR} far.test; do curl -s $it; done; true"
        return sandbox.commands.run(script, timeout=PATIENCE).stdout.split()

    assert reached(Sandbox.create(allow_internet_access=False)) == []
    policy = {"allow_out": [NEAR], "deny_out": [e2b.ALL_TRAFFIC]}
    sandbox = Sandbox.create(network=policy)
    assert reached(sandbox) == [NEAR] and policy.items() <= sandbox.get_info().network.items()
    sandbox.update_network({"allow_out": ["far.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert reached(sandbox) == [FAR]
    sandbox.update_network({"allow_out": [NEAR], "deny_out": ["192.0.0.0/4"]})
    assert reached(sandbox) == [NEAR]
    sandbox.update_network({})
    assert reached(sandbox) == [NEAR, FAR, FAR]
    with pytest.raises(e2b.SandboxException, match="only an admin key"):
        Sandbox.create(network={"allow_out": ["10.77.0.2"]})


@pytest.mark.old_too
def test_a_port_answers_at_its_host_name_and_a_private_one_needs_the_token():
    public, private = Sandbox.create(), Sandbox.create(network={"allow_public_traffic": False})
    for sandbox in (public, private):
        sandbox.files.write("index.html", sandbox.sandbox_id)
        sandbox.commands.run("python3 -m http.server -b 127.0.0.1", background=True, timeout=0)
        assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.{DOMAIN}"

    def get(sandbox, token=None):
        return fetch(
            f"https://{sandbox.get_host(8000)}", headers={"e2b-traffic-access-token": token} if token else {}
        )

    until(lambda: get(public) == (200, public.sandbox_id.encode()))
    until(lambda: get(private, private.traffic_access_token) == (200, private.sandbox_id.encode()))
    assert [get(private, it)[0] for it in (None, "wrong", private._envd_access_token)] == [403] * 3
    page = f"https://{public.get_host(8000)}"
    over_http2 = (
        f"curl -sS --cacert /etc/brood/ca.crt --connect-to ::127.0.0.1: -w ' %{{http_version}}' {page}"
    )
    assert sh(over_http2) == f"{public.sandbox_id} 2"


def test_a_server_with_its_own_certificate_gets_the_masked_host():
    network = {"https_ports": [8443], "mask_request_host": "localhost:${PORT}"}
    sandbox = Sandbox.create(network=network, lifecycle={"paused_retention": 3600})
    sandbox.files.write("serve.py", TLS_SERVER)
    certify = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=other -keyout own.pem -out own.pem"
    sandbox.commands.run(f"{certify} && python3 serve.py", background=True, timeout=0)
    until(lambda: fetch(f"https://{sandbox.get_host(8443)}") == (200, b"localhost:8443"))
    info = sandbox.get_info()
    assert network.items() <= info.network.items() and info.lifecycle["paused_retention"] == 3600


def test_a_create_takes_a_size_a_volume_and_an_idempotency_key():
    assert api("POST", "/v1/volumes", {"name": "work@client", "size_mib": 16})[0] == 201
    options = {"memory_mb": 128, "volume_mounts": {"/work": "work"}, "idempotency_key": "once"}
    sandbox = Sandbox.create(**options, request_timeout=PATIENCE)
    assert Sandbox.create(**options).sandbox_id == sandbox.sandbox_id
    info = sandbox.get_info()
    assert (info.memory_mb, info.volume_mounts) == (128, [{"name": "work", "path": "/work"}])
    assert "/work" in sandbox.commands.run("df /work").stdout


@pytest.mark.old_too
def test_refusals_have_the_sdks_own_types():
    key = new_key(f"small-{os.getpid()}", sandboxes=1)
    sandbox = Sandbox.create(api_key=key)
    with pytest.raises(e2b.exceptions.RateLimitException, match="sandboxes"):
        Sandbox.create(api_key=key)
    with pytest.raises(e2b.NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxException, match='404: there is no template "absent"'):
        Sandbox.create("absent")


def test_what_is_not_supported_is_named():
    sandbox = Sandbox.create()
    calls = {
        "`mcp`": lambda: Sandbox.create(mcp={"duckduckgo": {}}),
        "`exposeLocalhostPorts: false`": lambda: Sandbox.create(network={"expose_localhost_ports": False}),
        "secrets": lambda: e2b.Secret.list().next_items(),
    }
    for feature, call in calls.items():
        with pytest.raises(Exception, match=f"501: brood does not support {feature}"):
            call()
    assert listed() == [[sandbox.sandbox_id]] and sandbox.is_running()
