"""What a template does before its snapshot, and the kernel that it does it on."""

import json

from host import (
    IMAGES,
    NEXT,
    REMINDER,
    background,
    brood,
    build,
    failure,
    full_pool,
    get,
    inspect,
    kernel_of,
    settings,
    sh,
)

TINY = f"oci:{IMAGES}/tiny"
FETCH = "wget -qO- http://127.0.0.1:8000/page"
SERVE = 'sleep 1; echo "$V $(hostname)" >/tmp/page; echo serving; exec httpd -f -p 8000 -h /tmp'


def test_a_sandbox_from_any_rung_begins_with_its_server_up():
    build("web", TINY, "-e", "V=1", "--start", SERVE, "--ready", FETCH)
    brood("pool", "set", "web", "--hot", 1, "--parked", 1)
    full_pool("web")
    pages = [
        brood("run", "--source", rung, "web", *FETCH.split()) for rung in ("hot", "parked", "restore", "cold")
    ]
    # Only a cold boot runs the start command again.
    assert len(set(pages[:3])) == 1 and pages[3] != pages[0] and pages[3].startswith("1 ")

    sandbox = brood("create", "web")
    (server,) = json.loads(brood("ps", sandbox, "--json"))
    assert (server["exit"], brood("logs", sandbox, server["command"])) == (None, "serving")
    assert sh(sandbox, "hostname") == sandbox


def test_a_start_command_with_no_check_runs_to_its_end_while_a_pipe_hears_of_it():
    options = ("--start", '["sh", "-c", "sleep 6; echo done >/tmp/mark"]', "--ready-timeout", "3m", "--json")
    output, progress = background("template", "build", "prepared", "--image", TINY, *options).communicate()
    assert b"brood: making the snapshot (" in progress and REMINDER.sub(b"", progress) == b""
    assert json.loads(output)["template"]["name"] == "prepared"
    assert get("/v1/templates/prepared")["startup"]["timeout_ms"] == 180_000
    assert brood("run", "prepared", "cat", "/tmp/mark") == "done"
    assert "start command" in brood("template", "ls")


def test_a_template_keeps_the_kernel_that_it_names():
    assert 'no kernel "other"' in failure("template", "build", "x", "--image", TINY, "--kernel", "other")
    declared = f"""
        [templates.roomy]
        image = "{TINY}"
        kernel = "next"
        startup = {{ command = ["touch", "/tmp/started"], timeout = "2m" }}
    """
    with settings(declared, kernels={"next": NEXT / "vmlinux"}):
        sandbox = brood("create", "roomy")
        assert (inspect(sandbox)["source"], sh(sandbox, "ls /tmp")) == ("restore", "started")
        named_kernel = kernel_of(sandbox)
        assert named_kernel != kernel_of(brood("create", "base"))
        brood("pause", sandbox)
        brood("resume", "--boot", sandbox)
        assert kernel_of(sandbox) == named_kernel
