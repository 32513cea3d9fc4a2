"""The CLI passes its options on to the API, and words the answers. The daemon's own tests have what they then do."""

import json

from host import background, brood, failure, get, inspect, pool, remote, settings, until


def test_the_commands_for_keys():
    quotas = ("--max-sandboxes", 2, "--max-memory", "1G", "--max-storage", 1500)
    secret = brood("key", "create", "ann", *quotas)
    brood("key", "create", "root", "--admin")
    listing = brood("key", "ls", "--json")
    ann, root = json.loads(listing)
    assert [ann["quotas"][name] for name in ("sandboxes", "memory_mib", "storage_mib")] == [2, 1024, 1500]
    assert (ann["admin"], root["admin"], secret in listing) == (False, True, False)

    rotated = remote(brood("key", "rotate", "ann"))
    assert "valid key" in failure("ls", **remote(secret))
    sandbox = brood("create", "base", **rotated)
    with background("exec", sandbox, "sh", "-c", "echo up; sleep 1000", **rotated) as client:
        assert client.stdout.readline() == b"up\n"
        brood("key", "revoke", "ann")
        assert b"revoked" in client.stderr.read()
    assert brood("ls", "-q", **remote(brood("key", "create", "ann", "--take-over"))) == sandbox


def test_a_generated_key_can_be_declared():
    key = json.loads(brood("key", "generate", "--json"))
    with settings(f"[keys.ci]\nsha256 = '{key['sha256']}'"):
        assert brood("volume", "ls", "-q", **remote(key["secret"])) == ""


def test_the_options_of_a_pool():
    brood("pool", "set", "base", "--hot", 1, "--max-hot", 2, "--max-parked", 3, "--idle-timeout", "1h")
    brood("pool", "set", "base", "--max-age", 600)
    try:
        fields = ("min_hot", "max_hot", "max_parked", "idle_timeout_ms", "max_age_ms")
        assert [pool()[field] for field in fields] == [1, 2, 3, 3_600_000, 600_000]
        assert [each["template"] for each in json.loads(brood("pool", "ls", "--json"))] == ["base"]
        # An earlier scenario's create may keep the pool awake.
        brood("pool", "set", "base", "--idle-timeout", 1)
        until(lambda: "scaled to zero until the next create" in brood("pool", "ls"))
    finally:
        brood("pool", "set", "base", "--hot", 0, "--idle-timeout", 0, "--max-age", "1h")


def test_the_options_of_a_sandbox():
    value = 'a "b"&c=d\n\N{SNOWMAN}'
    options = ("-m", f"job={value}", "--idempotency-key", "once", "--wake", "--on-timeout", "pause")
    sandbox = brood("create", *options, "base")
    assert brood("create", *options, "base") == sandbox
    created = inspect(sandbox)
    assert (created["metadata"], created["wake"], created["on_timeout"]) == ({"job": value}, True, "pause")
    selected = [brood("ls", "-q", "-m", entry) for entry in (f"job={value}", "job", "x")]
    assert selected == [sandbox, sandbox, ""]
    brood("resume", "--timeout", "1h", sandbox)
    assert (created["expires_at"], bool(inspect(sandbox)["expires_at"])) == (None, True)


def test_naming_a_host_takes_a_gateway():
    assert "--host" in failure("--on", "far", "drain")
    assert get("/v1/host")["state"] == "ready"
