"""The configuration file: checking it, reloading it, and what it declares."""

import pytest
from host import (
    CONFIG,
    IMAGES,
    STATE,
    api,
    brood,
    failure,
    get,
    main_pid,
    reload,
    restarted_with,
    settings,
    sh,
    systemctl,
    units,
)

TINY = f'[templates.declared]\nimage = "oci:{IMAGES}/tiny"\n'


def test_config_check_names_the_line(tmp_path):
    assert brood("config", "check") == f"{CONFIG} is valid"
    file = tmp_path / "config.toml"
    file.write_bytes(f"\ufeff{TINY}hot = 2\n".replace("\n", "\r\n").encode())
    assert brood("--socket", "/absent", "config", "check", file) == f"{file} is valid"
    file.write_text(f"{TINY}vcpus = 99\n")
    assert f"{file}, line 3: vcpus is 99, and must be 1 to 32" in failure("config", "check", file)
    assert "cannot read /absent" in failure("config", "check", "/absent")


def test_systemctl_reloads_the_running_daemon_and_fails_on_a_bad_configuration(sandbox):
    with settings():
        daemon = main_pid("brood.service")
        assert reload(f"{TINY}memory_mib = 64\nenv.VERSION = '1'") == 0
        assert brood("run", "declared", "sh", "-c", "echo $VERSION") == "1"
        assert reload(max_sandboxes=0) != 0
        assert "line 1" in get("/v1/host")["config_errors"][0]
        assert (main_pid("brood.service"), sh(sandbox, "echo on")) == (daemon, "on")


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
