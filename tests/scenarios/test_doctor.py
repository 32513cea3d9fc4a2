"""`brood doctor`. conftest.py checks that its guest leaves nothing behind."""

import json
from pathlib import Path

import pytest
from host import IMAGES, STATE, attempt, get, reload, restarted_with, settings, units


def doctor(*options):
    result = attempt(*options, "doctor", "--json")
    checks = {check["name"]: check for check in json.loads(result.stdout)}
    failed = {name for name, check in checks.items() if check["status"] == "failed"}
    assert result.returncode == bool(failed)
    assert all(bool(check["fix"]) == (check["status"] != "passed") for check in checks.values())
    return checks, failed


@pytest.mark.differs_on_nixos
def test_a_sound_host_passes():
    expected = {"cpu", "cgroups", "smt", "ksm", "swap", "kvm", "config", "disk", "reflinks"}
    if Path("/etc/brood/appliance.json").exists():
        expected.add("encryption")
    checks, failed = doctor()
    assert (set(checks), failed) == (expected, set())
    assert [checks[name]["status"] for name in ("kvm", "reflinks", "swap")] == ["passed"] * 3
    assert [template["name"] for template in get("/v1/templates")] == ["base"]


def test_a_host_that_cannot_boot_a_guest_fails():
    hidden = Path("/dev/kvm").rename("/dev/kvm.hidden")
    try:
        checks, failed = doctor()
    finally:
        hidden.rename("/dev/kvm")
    assert (failed, "kvm_amd" in checks["kvm"]["fix"]) == ({"kvm"}, True)
    with settings(agent=IMAGES / "hello"):
        assert "panicked" in doctor()[0]["kvm"]["found"]


def test_the_kernel_is_checked_without_a_daemon():
    ksm = Path("/sys/kernel/mm/ksm/run")
    ksm.write_text("1")
    try:
        checks, failed = doctor("--socket", "/absent")
        shown = attempt("--socket", "/absent", "doctor").stdout.decode()
    finally:
        ksm.write_text("0")
    assert (failed, checks["ksm"]["status"]) == ({"daemon"}, "warning")
    assert f"fix: {checks['ksm']['fix']}" in shown


def test_a_refused_reload_fails():
    with settings():
        reload(kernel="/absent")
        assert doctor()[1] == {"config"}


def test_a_state_folder_without_reflinks_is_named():
    scratch = STATE / "tmp"
    drop_in = f"[Service]\nTemporaryFileSystem={scratch}:size=64M,mode=777\n"
    with units({"brood.service.d/test.conf": drop_in}), restarted_with():
        assert doctor()[0]["reflinks"]["status"] == "warning"
