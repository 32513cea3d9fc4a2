"""The API over TLS, with a key."""

import shutil
import subprocess
from pathlib import Path

from host import (
    attempt,
    brood,
    failure,
    get,
    reload,
    remote,
    restarted_with,
    systemctl,
    units,
)


def test_the_cli_works_over_tls_and_a_reload_takes_a_new_certificate():
    def issue(name):
        subject = ["-subj", "/CN=brood", "-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        leaf = ["-addext", "basicConstraints=critical,CA:FALSE"]
        subprocess.run(
            ["openssl", "req", "-x509", *key, *subject, *leaf, *files], check=True, capture_output=True
        )
        # As an editor on Windows would save it.
        files[1].write_bytes(b"\xef\xbb\xbf" + files[1].read_bytes().replace(b"\n", b"\r\n"))
        files[1].chmod(0o644)
        return {"tls_certificate": files[3], "tls_key": files[1]}

    def trusting(files):
        return remote(key, "https://127.0.0.1:7443", BROOD_CA_FILE=str(files["tls_certificate"]))

    folder, key = Path("/run/brood-test-tls"), brood("key", "create", "ann")
    folder.mkdir()
    listener = "[Socket]\nListenStream=127.0.0.1:7443\nFileDescriptorName=tls\nService=brood.service\n"
    old, new = issue("old"), issue("new")
    with (
        units({"tls.socket": listener, "brood.service.d/tls.conf": "[Service]\nSockets=tls.socket\n"}),
        restarted_with(**old),
    ):
        systemctl("start", "tls.socket")
        assert brood("run", "-i", "base", "cat", input=b"secret", **trusting(old)) == "secret"
        assert "certificate" in failure("ls", **trusting(new))
        assert attempt("ls", **remote(key, "http://127.0.0.1:7443")).returncode == 125
        reload(**(old | {"tls_key": new["tls_key"]}))
        assert "tls_key does not suit" in get("/v1/host")["config_errors"][0]
        reload(**new)
        assert brood("ls", "-q", **trusting(new)) == ""
    shutil.rmtree(folder)
