"""Certificates made for one run of the tests."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificates(folder, address="127.0.0.1"):
    """NAME.pem and NAME.key for `ca`, the `server` and `client` that it signed, and a `stranger` that it did not."""
    names = "ca", "server", "client", "stranger"
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in names}
    subjects = {name: x509.Name.from_rfc4514_string(f"CN={name}") for name in names}
    now, day = datetime.now(UTC), timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.IPAddress(ip_address(address))])
    for name, signer in zip(names, ("ca", "ca", "ca", "stranger"), strict=True):
        public = keys[name].public_key()
        draft = x509.CertificateBuilder(subjects[signer], subjects[name], public, x509.random_serial_number())
        draft = draft.not_valid_before(now - day).not_valid_after(now + day).add_extension(hosts, False)
        draft = draft.add_extension(x509.BasicConstraints(name == signer, None), True)
        certificate = draft.sign(keys[signer], hashes.SHA256())
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        (folder / f"{name}.key").write_bytes(pem(keys[name], serialization.NoEncryption()))
    (folder / "locked.key").write_bytes(pem(keys["server"], serialization.BestAvailableEncryption(b"password")))
    return folder


def pem(key, encryption):
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
