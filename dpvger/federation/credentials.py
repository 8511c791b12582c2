"""Sites' keys, in the format that Flower uses, and the server's certificate."""

import hashlib
import ipaddress
import secrets
import ssl
from base64 import b64encode
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dpvger.base.disk import check_secret, read_limited, write_atomically
from dpvger.errors import InputError

MAX_BYTES = 1 << 20
LIFETIME = timedelta(days=5 * 366)


def write_site_key(private: Path, public: Path) -> None:
    key = ec.generate_private_key(ec.SECP384R1())
    write_atomically(private, key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), 0o600)
    write_public_key(public, key.public_key())


def write_public_key(path: Path, key: ec.EllipticCurvePublicKey) -> None:
    write_atomically(path, in_openssh(key) + b"\n", 0o644)


def in_openssh(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)


def load_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    data = read_limited(path, MAX_BYTES)
    try:
        key = serialization.load_ssh_private_key(data, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path}: is no ECDSA key in OpenSSH format without a password. Name site.key.")
    check_secret(path)
    return key


def load_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    return parse_public_key(read_limited(path, MAX_BYTES), path)


def parse_public_key(data: bytes, path: Path) -> ec.EllipticCurvePublicKey:
    if b"PRIVATE KEY" in data:
        raise InputError(f"{path}: is a private key, which must stay at its site. Ask for a new site.pub.")
    try:
        key = serialization.load_ssh_public_key(data.removeprefix(b"\xef\xbb\xbf").strip())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path}: is no ECDSA public key in OpenSSH format. Ask the site for its site.pub.")
    return key


def on_the_wire(key: ec.EllipticCurvePublicKey) -> bytes:
    """The key as Flower sends and compares it."""
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def fingerprint(path: Path) -> str:
    """Of a public key or a certificate, for two people to compare over another channel."""
    if b"BEGIN CERTIFICATE" in (data := path.read_bytes()):
        digest = x509.load_pem_x509_certificate(data).fingerprint(hashes.SHA256())
    else:
        digest = hashlib.sha256(on_the_wire(load_public_key(path))).digest()
    return b64encode(digest).decode().rstrip("=")


def expiries(path: Path) -> list[float]:
    """When each certificate in the file ends. In a server's chain, its own comes first."""
    try:
        found = x509.load_pem_x509_certificates(read_limited(path, MAX_BYTES))
    except ValueError:
        raise InputError(f"{path}: holds no PEM certificate. Check the key `certificate`.") from None
    return [each.not_valid_after_utc.timestamp() for each in found]


def write_certificate(certificate: Path, private: Path, hosts: Sequence[str]) -> None:
    """Self-signed. Sites trust this one certificate, so no authority can vouch for an impostor."""
    key, now = ec.generate_private_key(ec.SECP384R1()), datetime.now(UTC)
    # Of two trusted certificates with one name, OpenSSL tries only the first, so a swap would cut sites off.
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"dpvger server {secrets.token_hex(8)}")])
    made = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=7))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([_subject(host) for host in hosts]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA384())
    )
    write_atomically(private, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), 0o600)
    write_atomically(certificate, made.public_bytes(Encoding.PEM), 0o644)


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def trusting(certificate: Path) -> ssl.SSLContext:
    """A client's TLS settings that accept what `certificate` vouches for, and nothing else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    text = read_limited(certificate, MAX_BYTES).decode("ascii", "ignore")
    try:
        context.load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise InputError(f"{certificate}: holds no PEM certificate. Ask for the server.crt again.") from None
    return context
