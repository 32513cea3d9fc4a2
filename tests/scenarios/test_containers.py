"""Containers inside a sandbox."""

import os

import pytest
from host import IMAGES, attempt, brood, build, settings, sh, until

FULL_KERNEL = os.environ.get("BROOD_TEST_FULL_KERNEL")


@pytest.mark.skipif(not FULL_KERNEL, reason="it needs the full guest kernel: ./dev test full-kernel")
def test_podman_runs_containers_on_the_full_kernel():
    def podman(*arguments):
        result = attempt("exec", sandbox, "--", "podman", *arguments)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode().strip()

    with settings(kernels={"full": FULL_KERNEL}):
        build("engine", f"oci:{IMAGES}/podman", "--kernel", "full", "--memory", "512")
        sandbox = brood("create", "-v", "containers:/var/lib/containers", "engine")
        has_bpf = "grep -cw bpf /proc/filesystems; true"
        assert (sh(sandbox, has_bpf), brood("run", "base", "sh", "-c", has_bpf)) == ("1", "0")
        brood("cp", IMAGES / "tiny", f"{sandbox}:/tiny")
        image = podman("pull", "--quiet", "oci:/tiny")

        look = "echo $$ $(cat /sys/fs/cgroup/memory.max); grep -w Seccomp /proc/1/status; grep ' / ' /proc/mounts"
        seen = podman("run", "--rm", "--network=none", "--memory=32m", image, "sh", "-c", look).split()
        assert seen[:5] == ["1", str(32 << 20), "Seccomp:", "2", "overlay"]

        # On a bridge, with its port published by nftables.
        serve = "echo contained >/tmp/page; exec httpd -f -h /tmp"
        podman("run", "--detach", "--publish", "8080:80", image, "sh", "-c", serve)
        assert (
            until(lambda: sh(sandbox, "wget -qO- http://127.0.0.1:8080/page 2>/dev/null; :")) == "contained"
        )
        brood("rm", sandbox)
        brood("template", "rm", "engine")
