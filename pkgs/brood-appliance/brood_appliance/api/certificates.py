"""The API's certificate: the operator's, or else one that the host makes. Either is kept as one PEM text with its key."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from .. import places
from ..settings.merged import Settings
from ..settings.text import Mistake
from ..system import write_file

# The longest that Apple's systems accept.
LIFETIME = timedelta(days=824)
NOTICE = timedelta(days=21)
PEM = serialization.Encoding.PEM


def given(settings: Settings) -> str | None:
    """The operator's, if it is one that the daemon can start with. Otherwise `settings` gains a mistake."""
    chain = settings.named("certificate")
    keys = settings.named("private_key")
    if not chain and not keys:
        return None
    place = (chain or keys)[0].place
    try:
        if not (chain and keys):
            raise ValueError("a certificate and its private key go together")
        certificates = []
        for entry in chain:
            place = entry.place
            certificates.append(load_certificate(entry.value))
        place = keys[0].place
        key = load_key(keys[0].value)
        place = chain[0].place
        if certificates[0].public_key() != key.public_key():
            raise ValueError("the first certificate must be that of the private key")
        if not names_in(certificates[0]):
            raise ValueError("the certificate has no subjectAltName, without which clients refuse it")
    except (ValueError, UnsupportedAlgorithm) as error:
        settings.mistakes.append(Mistake(place, str(error), "certificate"))
        return None
    return bundle(key, certificates)


def load_certificate(text: str) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(text.encode())
    except (ValueError, x509.InvalidVersion):
        raise ValueError("this is not a whole certificate") from None


def load_key(text: str) -> PrivateKeyTypes:
    try:
        key = serialization.load_pem_private_key(text.encode(), password=None)
    except (TypeError, ValueError):
        raise ValueError("this is not a certificate's private key, or it has a passphrase") from None
    is_rsa = isinstance(key, rsa.RSAPrivateKey) and key.key_size in (2048, 3072, 4096)
    is_ecdsa = isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in ("secp256r1", "secp384r1")
    if not (is_rsa or is_ecdsa or isinstance(key, ed25519.Ed25519PrivateKey)):
        raise ValueError("the key must be RSA of 2048, 3072 or 4096 bits, P-256, P-384 or Ed25519")
    return key


def bundle(key: PrivateKeyTypes, chain: list[x509.Certificate]) -> str:
    private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (private + b"".join(it.public_bytes(PEM) for it in chain)).decode()


def chain_in(text: str) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(text.encode())


def names_in(certificate: x509.Certificate) -> set[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return set()
    return {str(it.value) for it in names if isinstance(it, x509.DNSName | x509.IPAddress)}


def expiry(text: str) -> datetime:
    return chain_in(text)[0].not_valid_after_utc


def authority_in(text: str) -> str:
    return chain_in(text)[-1].public_bytes(PEM).decode()


def own_file() -> Path:
    return places.STATE / "certificate.pem"


def own(needed: set[str], also: Iterable[str] = (), renew: bool = False) -> str:
    """Clients have to be told of a new one, so the host keeps its certificate while that has the names `needed`."""
    names = needed | set(also)
    if own_file().exists():
        text = own_file().read_text()
        earlier = names_in(chain_in(text)[0])
        is_due = renew and expiry(text) - datetime.now(UTC) < NOTICE
        if needed <= earlier and not is_due:
            return text
        names |= earlier
    text = make(names)
    write_file(own_file(), text, mode=0o600)
    return text


def make(names: set[str]) -> str:
    """The authority signs once, and its key is not kept. So a client that trusts it trusts only these names."""
    authority_key = ec.generate_private_key(ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())
    # Clients that trust several hosts tell their authorities apart by name.
    issuer = common_name(f"brood authority {x509.random_serial_number() % (1 << 64):x}")
    # A client's clock may be behind the host's.
    start = datetime.now(UTC) - timedelta(days=1)

    def builder(subject: x509.Name, public_key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
        serial = x509.random_serial_number()
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        return (
            x509.CertificateBuilder(issuer, subject, public_key, serial, start, start + LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
            .add_extension(signer, critical=False)
        )

    signs_certificates = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=False,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    authority = (
        builder(issuer, authority_key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    certificate = (
        builder(common_name("brood"), key.public_key())
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(general_name, sorted(names))), critical=False)
    )
    return bundle(key, [it.sign(authority_key, hashes.SHA256()) for it in (certificate, authority)])


def common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
