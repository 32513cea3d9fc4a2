"""The configuration file: checking it, reloading it, and what it declares."""

import os
import shutil

import pytest
from host import (
    CONFIG,
    IMAGES,
    STATE,
    api,
    brood,
    build,
    failure,
    full_pool,
    get,
    main_pid,
    member_ids,
    pool,
    reload,
    repeatedly,
    restarted_with,
    setting,
    settings,
    sh,
    systemctl,
    units,
    until,
)

TINY = f'[templates.declared]\nimage = "oci:{IMAGES}/tiny"\n'


def names():
    return {template["name"]: template["declared"] for template in get("/v1/templates")}


def test_config_check_names_the_line(tmp_path):
    assert brood("config", "check") == f"{CONFIG} is valid"
    file = tmp_path / "config.toml"
    file.write_bytes(f"\ufeff{TINY}hot = 2\n".replace("\n", "\r\n").encode())
    assert brood("--socket", "/absent", "config", "check", file) == f"{file} is valid"
    file.write_text(f"{TINY}vcpus = 99\n")
    assert f"{file}, line 3: vcpus is 99, and must be 1 to 32" in failure("config", "check", file)
    assert "cannot read /absent" in failure("config", "check", "/absent")


def test_a_reload_reconciles_what_is_declared_and_leaves_the_rest_alone(hot_pool, tiny):
    with settings():
        sandbox, members = brood("create", "base"), full_pool()["members"]
        daemon = main_pid("brood.service")
        assert reload(f"{TINY}hot = 1\nenv.VERSION = '1'") == 0
        assert brood("run", "declared", "sh", "-c", "echo $VERSION") == "1"
        until(lambda: "declared" in [each["template"] for each in get("/v1/pools")])
        assert (full_pool("declared")["hot"], names()) == (
            1,
            {"base": False, "declared": True, "tiny": False},
        )
        for change in (
            ("template", "rm", "declared"),
            ("pool", "set", "declared", "--hot", 2),
            ("template", "build", "declared", "--image", f"oci:{IMAGES}/tiny"),
        ):
            assert "declared in the configuration" in failure(*change)

        assert reload(f"{TINY}parked = 2\nenv.VERSION = '2'") == 0
        until(lambda: pool("declared")["parked"] == 2)
        assert brood("run", "declared", "sh", "-c", "echo $VERSION") == "2"

        assert reload(TINY) == 0
        until(lambda: [each["template"] for each in get("/v1/pools")] == ["base"])
        assert reload() == 0
        until(lambda: names() == {"base": False, "tiny": False})
        assert (main_pid("brood.service"), pool()["members"], sh(sandbox, "echo on")) == (
            daemon,
            members,
            "on",
        )


def test_a_declaration_does_not_take_a_name_from_the_api():
    made = build("declared", f"oci:{IMAGES}/tiny", "-e", "FROM=api")["template"]
    with settings(TINY):
        assert "made through the API" in until(lambda: get("/v1/host")["config_errors"])[0]
        assert get("/v1/templates/declared")["id"] == made["id"]
        brood("template", "rm", "declared")
        until(lambda: names().get("declared"))
        until(lambda: get("/v1/host")["config_errors"] == [])


def test_a_bad_configuration_fails_the_reload_and_changes_nothing():
    with settings(TINY):
        assert brood("run", "declared", "echo", "built") == "built"
        assert reload(max_sandboxes=0) != 0
        assert "line 1" in get("/v1/host")["config_errors"][0]
        reload(kernel="/absent")
        assert "cannot read the guest kernel /absent" in get("/v1/host")["config_errors"][0]

        reload(TINY.replace("/tiny", "/absent"))
        assert "/absent" in until(lambda: get("/v1/templates/declared")["last_error"])
        assert brood("run", "declared", "echo", "still") == "still"
        reload(TINY + TINY.replace("declared", "new").replace("/tiny", "/absent"))
        assert "the declared template new cannot be built" in failure("run", "new", "true")


@pytest.mark.differs_on_nixos
def test_a_secret_comes_from_a_credential_and_reaches_no_file(tmp_path):
    secret = tmp_path / "token"
    secret.write_bytes(b"\xef\xbb\xbfs3cret value\r\n")
    secret.chmod(0o600)
    credential = {"brood.service.d/test.conf": f"[Service]\nLoadCredential=token:{secret}\n"}
    with units(credential), restarted_with(f"{TINY}secret_env.TOKEN = 'token'\nmemory_mib = 64"):
        assert brood("run", "declared", "sh", "-c", 'echo "[$TOKEN]"') == "[s3cret value]"
        assert sh(brood("create", "declared"), "echo $TOKEN") == "s3cret value"
        assert brood("run", "base", "sh", "-c", 'echo "[$TOKEN]"') == "[]"
        snapshot = STATE / "snapshots" / get("/v1/templates/declared")["id"]
        for file in (*STATE.glob("state.db*"), snapshot / "memory", snapshot / "state"):
            assert b"s3cret" not in file.read_bytes()
        assert "s3cret" not in str([get("/v1/templates"), get("/v1/sandboxes")])


def test_a_further_socket_serves_the_api():
    files = {
        "brood-test.socket": "[Socket]\nListenStream=/run/brood-test.sock\nService=brood.service\nRemoveOnStop=yes\n",
        "brood.service.d/test.conf": "[Service]\nSockets=brood.socket brood-test.socket\n",
    }
    with units(files), restarted_with():
        systemctl("start", "brood-test.socket")
        assert api("GET", "/v1/host", address="/run/brood-test.sock")[1]["id"] == get("/v1/host")["id"]


def test_a_pool_rolls_over_to_a_new_agent_without_emptying_and_not_at_all_to_a_broken_one(
    hot_pool, readable_folder
):
    agent = setting("agent", "/usr/lib/brood/brood-agent").read_bytes()
    with settings():
        old = {member["id"] for member in full_pool()["members"]}
        with repeatedly(lambda: pool()["hot"]) as counts:
            reload(agent=IMAGES / "hello")
            assert "panicked" in until(lambda: pool()["last_error"])
            assert [(it["id"] in old, it["outdated"]) for it in pool()["members"]] == [(True, True)] * 4

            (readable_folder / "agent").write_bytes(agent + b"new")
            reload(agent=readable_folder / "agent")
            until(lambda: not member_ids() & old)
        assert min(counts.results) == 4
        assert not any(member["outdated"] for member in full_pool()["members"])


@pytest.mark.differs_on_nixos
def test_what_a_worker_runs_is_a_gc_root_for_as_long_as_it_lives(hot_pool):
    roots = STATE / "test-roots"
    roots.mkdir()
    shutil.chown(roots, "brood")

    def pinned():
        return {link.name: os.readlink(link) for link in roots.iterdir()}

    with restarted_with(gc_roots_dir=roots, gc_root="/release/1"):
        sandbox = brood("create", "base", "--source", "cold")
        (roots / "fromthelastboot").symlink_to("/release/0")
        reload(gc_roots_dir=roots, gc_root="/release/2")
        systemctl("restart", "brood.service")
        until(lambda: {id for id, release in pinned().items() if release != "/release/2"} == {sandbox})
        assert (pinned()[sandbox], pinned().keys() >= member_ids()) == ("/release/1", True)
        brood("rm", sandbox)
        until(lambda: sandbox not in pinned())
    shutil.rmtree(roots)
