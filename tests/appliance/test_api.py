import ssl
import subprocess
import tomllib
from datetime import timedelta

import pytest
from brood_appliance import places
from brood_appliance.api import certificates, commands
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


def parts(names=("*.a.test",)):
    key, certificate, _ = certificates.make(set(names)).replace("-----\n-----", "-----\n\0-----").split("\0")
    return certificate, key


def private_key(curve, encryption):
    key = ec.generate_private_key(curve)
    return key.private_bytes(certificates.PEM, serialization.PrivateFormat.PKCS8, encryption).decode()


@pytest.mark.parametrize(
    "content",
    ["", f"api_key = a {'0' * 64}", "api_domain = a.test\napi = off", "api_domain = a.test\napi: off"],
)
def test_nothing_listens_unless_asked(host, content):
    host.boot(content)
    assert (host.rendered("tls.pem"), host.rendered("firewall/api.nft")) == (None, None)


def test_a_pasted_certificate_is_served_and_its_key_leaves_the_file(host):
    certificate, key = parts()
    assert host.boot(f"api = on\napi_domain = A.test\n{key}{certificate}".replace("\n", "\r\n")) == []
    assert host.rendered("tls.pem") == key + certificate
    assert tomllib.loads(host.rendered("brood.toml"))["preview_url"] == "https://a.test"
    assert "PRIVATE" not in host.file.read_text()


def test_a_certificate_with_which_the_daemon_would_not_start_is_a_mistake(host):
    certificate, key = parts()
    for pasted, why in [
        (certificate, "go together"),
        (certificate + parts()[1], "must be that of the private key"),
        (certificate.replace("MII", "AAA") + key, "not a whole certificate"),
        (certificate + private_key(ec.SECP521R1(), serialization.NoEncryption()), "the key must be"),
        (
            certificate + private_key(ec.SECP256R1(), serialization.BestAvailableEncryption(b"x")),
            "passphrase",
        ),
    ]:
        (mistake,) = host.boot(f"api = on\n{pasted}")
        assert why in mistake
        assert host.rendered("tls.pem") == certificates.own_file().read_text()


def test_the_hosts_own_certificate_changes_only_for_a_new_name_or_when_asked_near_its_end(host, monkeypatch):
    first = certificates.own({"192.0.2.7"}, also=["192.0.2.8"])
    assert certificates.own({"192.0.2.8"}, also=["192.0.2.9"], renew=True) == first
    second = certificates.own({"*.a.test"})
    assert certificates.names_in(certificates.chain_in(second)[0]) == {"192.0.2.7", "192.0.2.8", "*.a.test"}
    monkeypatch.setattr(certificates, "NOTICE", timedelta(days=900))
    assert certificates.own(set()) == second != certificates.own(set(), renew=True)
    assert certificates.own_file().stat().st_mode & 0o777 == 0o600


def shake_hands(authority_file, name):
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(certificates.own_file())
    client_context = ssl.create_default_context(cafile=authority_file)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname=name)
    for side in (client, server_context.wrap_bio(up, down, server_side=True)):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_printed_lines_make_a_strict_client_trust_those_names_alone(host, shell):
    authority = certificates.authority_in(certificates.own({"2001:db8::7", "*.a.test"}))
    script = (
        commands.client_script("2001:db8::7", None, "e2b_key", authority)
        + 'echo "$E2B_API_URL $SSL_CERT_FILE"'
    )
    home = places.BOOT / "home"
    url, file = subprocess.check_output(
        [shell, "-ec", script], env={"HOME": home, "PATH": "/usr/bin"}, text=True
    ).split()
    assert url == "https://[2001:db8::7]"
    shake_hands(file, "2001:db8::7")
    shake_hands(file, "api.a.test")
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(file, "other.test")
