"""Gives a lab the domain brood.test, for clients that run beside it. Those then reach it as they would E2B's cloud."""

import os
import socket
from pathlib import Path

import wildcard
from link import run_in_lab

DOMAIN = "brood.test"

# It prints the certificate of the authority that it makes.
SERVE_TLS = f"""
cd /etc/brood
request() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2 "$@" 2>/dev/null; }}
request -subj /CN=lab -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign
request -subj /CN={DOMAIN} -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \\
  -addext 'subjectAltName=DNS:*.{DOMAIN}' -addext basicConstraints=CA:FALSE
chmod 644 tls.key
cat >>config.toml <<END
preview_url = "https://{DOMAIN}"
tls_certificate = "/etc/brood/tls.crt"
tls_key = "/etc/brood/tls.key"
END
cat >/run/systemd/system/brood-tls.socket <<END
[Socket]
Service=brood.service
ListenStream=127.0.0.1:443
FileDescriptorName=tls
END
systemctl daemon-reload
systemctl stop brood.service
systemctl start brood-tls.socket brood.service
cat ca.crt
"""

# Each kind of client learns of a further authority from one of these.
AUTHORITY_VARIABLES = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def set_up(folder: Path) -> dict[str, str]:
    """Returns the variables that lead clients to the lab. This process answers DNS for as long as it runs."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("this is not beside a lab, so an SDK could reach its vendor's service")
    authority = folder / "ca.crt"
    authority.write_text(run_in_lab(SERVE_TLS) + "\n")
    authority.chmod(0o644)
    wildcard.serve(DOMAIN)
    trust = dict.fromkeys(AUTHORITY_VARIABLES, str(authority))
    return {"E2B_DOMAIN": DOMAIN, "E2B_API_KEY": os.environ["BROOD_TEST_KEY"], **trust}
