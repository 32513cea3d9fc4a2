"""Two hosts behind a gateway. The tests are one story, since a boot is dear: the second host joins first, and dies last."""

import json
import re
import shlex
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import e2b
import pytest
from brood_roll_out import health
from brood_roll_out.flake import Machine
from brood_roll_out.remote import SCRIPT, parse_facts
from e2b import Sandbox
from machines import KEYS, PATIENCE, REPO, certify, is_open, until
from users import (
    URL,
    attempt,
    background,
    brood,
    counted,
    counting,
    describe,
    failure,
    fetch,
    gateway_says,
    operate,
    post,
    repeatedly,
    wait_for_service,
    weight_of,
)

PYTHON = {"template": "python"}


def by_cli():
    return brood("create", "python")


def by_sdk(**options):
    return Sandbox.create("python", timeout=3600, request_timeout=PATIENCE, **options).sandbox_id


def on_each_host(create, hosts):
    """Creates until each host has a sandbox."""
    made = []
    while {id[:6] for id in made} != {host.id for host in hosts}:
        assert len(made) < 24, made
        made.append(create())
    return made


def test_a_new_host_gets_no_creates_until_its_templates_are_warm(one, two):
    wait_for_service(one)
    about = describe(two)
    assert (about["name"], about["id"], about["state"], about["weight"]) == ("two", two.id, "warming", 0)
    assert "/srv/python" in about["why_not_ready"] and weight_of(two) == 0
    two.sh("ln -s /images/base /srv/python; systemctl reload brood")
    made = [create() for create in (by_cli, by_sdk, by_cli)]
    assert describe(two)["state"] == "ready" or {id[:6] for id in made} == {one.id}
    wait_for_service(two)
    assert json.loads(operate(two, "pool", "ls", "--json"))[0]["min_hot"] == 1
    # One more than each has ready.
    until(lambda: (weight_of(one), weight_of(two)) == (3, 2))


def test_creates_spread_and_a_listing_has_them_all(one, two):
    made = on_each_host(by_cli, [one, two]) + on_each_host(by_sdk, [one, two])
    # The hosts' clocks differ.
    in_order = sorted(sorted(made), key=lambda id: json.loads(brood("inspect", id, "--json"))["created_at"])
    assert brood("ls", "-q").split() == in_order
    assert operate(two, "ls", "-q").split() == [id for id in made if id.startswith(two.id)]
    assert brood("ls", "-q", key="other") == "" and "there is no sandbox" in failure(
        "rm", made[0], key="other"
    )
    for limit in (1, 3):
        pages, listed = Sandbox.list(limit=limit), []
        while pages.has_next:
            listed += [each.sandbox_id for each in pages.next_items()]
        assert listed == in_order[::-1]
    selection = f"{URL}/sandboxes/metrics?sandbox_ids={','.join(made)}"
    _, metrics = fetch(selection, headers={"X-API-Key": KEYS["client"]})
    assert sorted(json.loads(metrics)["sandboxes"]) == sorted(made)
    assert "there is no sandbox" in failure("inspect", "ccccc3" + "0" * 14)


@pytest.mark.parametrize(("name", "options"), [("one", {}), ("two", {"api_url": URL, "sandbox_url": URL})])
def test_commands_files_streams_and_previews_find_their_host(name, options):
    id = by_sdk(headers={"Brood-Host": name})
    sandbox = Sandbox.connect(id, request_timeout=PATIENCE, **options)
    sandbox.files.write("index.html", id)
    serve = "mkdir -p /tmp/w; cp index.html /tmp/w; echo -n $(hostname)"
    assert sandbox.commands.run(serve, timeout=PATIENCE).stdout == id
    brood("exec", "-d", "-w", "/tmp/w", id, "python3", "-m", "http.server", "-b", "127.0.0.1")
    until(lambda: fetch(f"https://{sandbox.get_host(8000)}") == (200, id))
    assert fetch(brood("preview", id, "8000")) == (200, id)
    if options:
        status, text = fetch(sandbox.download_url("index.html"))
        assert status == 400 and "E2B_DOMAIN" in text
    else:
        assert fetch(sandbox.download_url("index.html")) == (200, id)
    with background("exec", "-i", id, "cat") as cat:
        for line in ("first\n", "second\n"):
            print(line, end="", file=cat.stdin, flush=True)
            assert cat.stdout.readline() == line
    assert cat.returncode == 0
    with background("port-forward", id, "18000:8000") as forward:
        until(lambda: is_open("127.0.0.1", 18000))
        answer = fetch("http://127.0.0.1:18000")
        forward.terminate()
    assert answer == (200, id)


def test_only_a_definite_refusal_goes_on_to_another_host(one, two):
    def retries():
        return gateway_says("backend_retry_warnings_total", proxy="creates") + gateway_says(
            "backend_redispatch_warnings_total", proxy="creates"
        )

    before = retries()
    while retries() == before:
        until(lambda: describe(one)["weight"] == 3 and weight_of(one))
        status, sandbox = post("/v1/sandboxes", {**PYTHON, "source": "parked"})
        assert (status, sandbox["id"][:6]) == (201, one.id)
        brood("rm", sandbox["id"])
    before = retries()
    status, error = post("/v1/sandboxes", {**PYTHON, "memory_mib": 1})
    assert (status, error["code"], retries()) == (400, "bad_request", before)
    status, error = post("/v1/sandboxes", {**PYTHON, "memory_mib": 500_000}, **{"X-API-Key": KEYS["admin"]})
    assert (status, error["code"]) == (429, "at_capacity") and retries() > before

    with ThreadPoolExecutor() as threads:
        run = {"sandbox": PYTHON, "command": {"argv": ["sleep", "1000"]}, "keep": True}
        answer = threads.submit(post, "/v1/run", run)
        (id,) = until(lambda: brood("ls", "-q").split())
        (one if id.startswith(one.id) else two).sh("systemctl kill -s KILL brood")
        status, error = answer.result()
    assert (status, error["code"]) == (502, "host_hung_up")
    assert brood("inspect", id) and brood("ls", "-q") == id


def test_a_full_host_gets_no_creates_until_it_has_room(one, two):
    two.sh("sed -i '1i max_sandboxes = 1' /etc/brood/config.toml; systemctl reload brood")
    last = brood("--on", "two", "create", "python")
    until(lambda: weight_of(two) == 0)
    assert describe(two)["state"] == "ready"
    assert {create()[:6] for create in (by_cli, by_sdk, by_cli, by_sdk)} == {one.id}
    brood("rm", last)
    until(lambda: weight_of(two))
    two.sh("sed -i 1d /etc/brood/config.toml; systemctl reload brood")


def test_an_idempotency_key_keeps_to_its_host_even_through_a_drain(one, two):
    keys = {}

    def keyed():
        key = f"key, number {len(keys)}"
        status, sandbox = post("/v1/sandboxes", PYTHON, **{"Idempotency-Key": key})
        assert status == 201
        keys[sandbox["id"]] = key
        return sandbox["id"]

    made = on_each_host(keyed, [one, two])
    theirs = [id for id in made if id.startswith(two.id)]
    assert operate(two, "drain", "--timeout", "0").split() == theirs
    for id, key in keys.items():
        status, sandbox = post("/v1/sandboxes", PYTHON, **{"Idempotency-Key": key})
        assert (status, sandbox["id"]) == (200, id)
    assert "is draining" in failure("exec", theirs[0], "true")

    brood("rm", *theirs)
    assert "is draining" in failure("create", "python", "--idempotency-key", keys[theirs[0]])
    assert brood("ls", "-q").split() == [id for id in made if id not in theirs]
    assert brood("run", "python", "hostname").startswith(one.id)
    operate(two, "drain", "--cancel")
    wait_for_service(two)


def test_what_is_local_to_one_host_is_refused_until_that_is_named(two):
    brood("--on", "two", "volume", "create", "work", "--size", "16")
    for arguments in (
        "volume ls",
        "create python -v work:/work",
        "create base",
        "run localhost:1/app",
        "events",
    ):
        assert "--on NAME" in failure(*arguments.split()), arguments
    assert "--on NAME" in failure("drain", key="admin")
    with pytest.raises(e2b.SandboxException, match="Brood-Host"):
        Sandbox.create("base")
    assert [each["name"] for each in json.loads(brood("template", "ls", "--json"))] == ["python"]
    assert brood("--on", "two", "run", "-v", "work:/work", "python", "hostname").startswith(two.id)
    with pytest.raises(e2b.VolumeException, match="Brood-Host"):
        e2b.Volume.connect("work")
    assert e2b.Volume.connect("work", headers={"Brood-Host": "two"}).list("/") == []
    assert "no host of the name" in failure("--on", "three", "ls")
    assert "is declared" in failure("--on", "two", "key", "revoke", "client", key="admin")


def test_the_gateway_prefers_the_protocol_on_which_old_sdks_survive_an_idle_timeout():
    def chosen(*offered):
        context = ssl.create_default_context()
        context.set_alpn_protocols(offered)
        name = URL.removeprefix("https://")
        with context.wrap_socket(socket.create_connection((name, 443)), server_hostname=name) as gateway:
            return gateway.selected_alpn_protocol()

    assert (chosen("http/1.1", "h2"), chosen("h2")) == ("http/1.1", "h2")


def test_a_host_answers_only_those_with_a_certificate_of_the_fleet(one):
    def ask(certificate, path="/fleet/health"):
        context = ssl.create_default_context()
        if certificate:
            context.load_cert_chain(f"{certificate}.pem", f"{certificate}.pem.key")
        with context.wrap_socket(
            socket.create_connection((one.address, 7073)), server_hostname="one"
        ) as host:
            host.sendall(f"GET {path} HTTP/1.0\r\nX-API-Key: {KEYS['client'][:-1]}\r\n\r\n".encode())
            return host.recv(4096).split()[1]

    certify("another", None)
    certify("stranger", "gateway", "another")
    assert (ask("gateway"), ask("gateway", "/v1/sandboxes")) == (b"204", b"401")
    for certificate in (None, "stranger"):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            ask(certificate)


def test_a_paused_sandbox_moves_to_the_other_host(one, two):
    sandbox, number = counting(one)
    brood("exec", sandbox, "sh", "-c", "echo kept >/file")
    before = counted(sandbox, number)
    brood("pause", sandbox)
    brood("export", sandbox, "moved.brood", key="admin")
    moved = operate(two, "import", "moved.brood")
    brood("rm", sandbox)
    brood("resume", moved)
    assert moved.startswith(two.id) and counted(moved, number) > before
    assert brood("exec", moved, "sh", "-c", "hostname; cat /file").split() == [moved, "kept"]


def test_every_query_of_the_dashboard_returns_data():
    def query(expression):
        status, text = fetch("http://127.0.0.1:9090/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200, (expression, text)
        return [each for each in json.loads(text)["data"]["result"] if each["value"][1] != "NaN"]

    text = (REPO / "pkgs/brood/prometheus/dashboard.json").read_text()
    queries = [json.loads(it) for it in re.findall(r'"expr": (".*?(?<!\\)")', text)]
    queries = [it.replace("$host", ".*").replace("$__rate_interval", "10m") for it in queries]
    assert len(queries) > 10 and len(query("up")) == 5
    until(lambda: len(query("up == 1")) == 5)
    assert [it for it in queries if not query(it)] == []
    rules = json.loads(fetch("http://127.0.0.1:9090/api/v1/rules")[1])["data"]["groups"]
    assert {rule["health"] for group in rules for rule in group["rules"]} == {"ok"}


def test_a_gateway_that_reloads_or_crashes_loses_nothing(gateway, one, two):
    counters = [counting(host) for host in (one, two)]
    sandbox = Sandbox.connect(counters[0][0], timeout=3600)
    with background("exec", "-i", counters[1][0], "cat") as cat, repeatedly(by_cli) as made:
        print("before", file=cat.stdin, flush=True)
        assert cat.stdout.readline() == "before\n"
        old = gateway.reload()
        until(lambda: "Proxy api stopped" in Path("haproxy.log").read_text())
        made.append(by_sdk())
        print("after", file=cat.stdin, flush=True)
        assert cat.stdout.readline() == "after\n"
    assert cat.returncode == 0
    assert old.wait(PATIENCE) == 0

    with (
        background("run", "-i", "python", "cat") as cat,
        background("exec", "-i", counters[0][0], "sh", "-c", "seq 100000; cat") as slow,
    ):
        print("before", file=cat.stdin, flush=True)
        assert (cat.stdout.readline(), slow.stdout.readline()) == ("before\n", "1\n")
        task = sandbox.commands.run("cat", stdin=True, background=True, timeout=0)
        gateway.crash()
        print("meanwhile", file=cat.stdin, flush=True)
        # So that clients find nothing there at first.
        time.sleep(1)
        gateway.start()
        assert cat.stdout.readline() == "meanwhile\n"
        slow.stdin.close()
        assert slow.stdout.read().split() == [str(number) for number in range(2, 100001)]
    assert (cat.returncode, slow.returncode) == (0, 0)
    assert task.pid in [each.pid for each in sandbox.commands.list()]
    until(lambda: set(brood("ls", "-q").split()) == {*made, *(id for id, _ in counters)})
    assert all(counted(*counter) for counter in counters)
    assert sandbox.commands.run("echo still", timeout=PATIENCE).stdout == "still\n"


def test_a_run_whose_client_never_comes_back_is_ended():
    with background("run", "python", "sh", "-c", "hostname; sleep 1000") as run:
        id = run.stdout.readline().strip()
        run.kill()
    until(lambda: json.loads(brood("inspect", id, "--json"))["end_cause"] == "abandoned")


def test_the_roll_outs_check_passes_and_its_guard_goes_back_under_real_systemd(one):
    def call(*arguments):
        return one.sh(f"bash -s {shlex.join(arguments)} <<'END'\n{SCRIPT}END")

    # A system is a folder, whose activation only says that it has run.
    one.sh(
        """mkdir -p /old/bin /new /nix/var/nix/profiles; cd /nix/var/nix/profiles; ln -s /usr /old/sw
        ln -s /old system-1-link; ln -s /new system-2-link; ln -s system-1-link system
        echo 'ln -sfn /old /run/current-system; echo "$1" >/activated' >/old/bin/switch-to-configuration
        echo '[ "$3" != --switch-generation ] || ln -sfn "system-$4-link" "$2"' >/usr/bin/nix-env
        chmod +x /old/bin/* /usr/bin/nix-env"""
    )
    health.check(Machine("one", "", False, "python", ""), lambda command: call(*command), PATIENCE)
    call("arm", "first", "15", "600", "600", "switch", "/new", "/old", "/old")
    assert "brood-revert-boot.timer" in one.sh(
        "systemctl unmask timers.target; systemctl show -p Wants timers.target"
    )
    one.sh("ln -s /new /run/current-system; ln -sfn system-2-link /nix/var/nix/profiles/system")
    facts = until(lambda: "run" not in (now := parse_facts(call("progress"))) and now)
    assert (facts["current"], facts["profile"], facts.get("failure")) == ("/old", "/old", None)
    assert one.sh("cat /activated; systemctl list-timers --no-legend 'brood-revert-*'") == "switch"


def test_a_drain_restart_and_return_of_each_host_fails_no_create_and_loses_no_sandbox(one, two):
    counters = [counting(host) for host in (one, two)]
    paused = brood("--on", "one", "create", "python")
    brood("pause", paused)
    kept = set()

    def create_and_remove(create):
        id = create()
        # Its host may be away by now.
        if attempt("rm", id).returncode:
            kept.add(id)
        return id

    with repeatedly(lambda: create_and_remove(by_cli), lambda: create_and_remove(by_sdk)) as made:
        assert counters[0][0] in operate(one, "drain").split()
        for host in (one, two):
            # The second is drained by its shutdown.
            host.shut_down()
            host.boot()
            host.wait_until_up()
            wait_for_service(host)
            since = len(made)
            until(lambda: len(made) > since)  # noqa: B023
    states = {each["id"]: each["state"] for each in json.loads(brood("ls", "--all", "--json"))}
    assert states.pop(paused) == "paused"
    assert all(states.get(id, "running") == "running" for id in kept)
    assert all(states[id] == "running" and counted(id, number) for id, number in counters)
    assert {id[:6] for id in made} == {one.id, two.id}


def test_with_one_host_dead_creates_succeed_and_only_its_own_sandboxes_fail(one, two):
    survivor, victim = (brood("--on", host.name, "create", "python") for host in (one, two))
    with background("exec", victim, "sh", "-c", "echo started; sleep 1000") as waiting:
        assert waiting.stdout.readline() == "started\n"
        two.lose_power()
        made = [create() for create in (by_sdk, by_cli, by_sdk, by_cli, by_cli)]
        assert waiting.wait(PATIENCE) == 125
    assert {id[:6] for id in made} == {one.id}
    assert "cannot reach the host two" in failure("exec", victim, "true")
    with pytest.raises(e2b.ServiceBusyException, match="cannot reach the host two"):
        Sandbox.connect(victim)
    assert brood("exec", survivor, "echo", "alive") == "alive"
    listing = attempt("ls", "-q")
    assert (listing.returncode, listing.stdout.split()) == (0, [survivor, *made])
    assert "no answer from two" in listing.stderr
