"""Who may use a server, whatever it speaks: the address that it listens on, its API keys and its TLS files."""

import hashlib
import hmac
import json
import logging
import os
import re
import secrets
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from enfilade.parallel.ray import cluster
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

KEY_VARIABLES = "ENFILADE_API_KEY", "VLLM_API_KEY"
KEY_WANTED = "the API key is missing or wrong: send it as 'authorization: Bearer KEY'"
_MAX_KEY_LENGTH = 1024
_MAX_PEM_BYTES = 2**22
_HASHED_KEY = re.compile(r"sha256:([0-9a-f]{32}):([0-9a-f]{64})")
_log = logging.getLogger("enfilade")


def key_from_environment() -> str | None:
    """The first of `KEY_VARIABLES` that is not empty. A secret made from a file often ends in a line break."""
    name = next((name for name in KEY_VARIABLES if os.environ.get(name)), None)
    return checked_key(os.environ[name].strip(), name) if name else None


def checked_key(key: str, source: str = "the API key") -> str:
    if not (isinstance(key, str) and 0 < len(key) <= _MAX_KEY_LENGTH and all("!" <= each <= "~" for each in key)):
        raise ConfigError(f"{source} must be 1 to {_MAX_KEY_LENGTH} printable ASCII characters, with no spaces")
    return key


def hashed_key(key: str) -> str:
    """A salted hash that a server takes in place of the key. It lets no caller in, so a job's arguments may show it."""
    if _HASHED_KEY.fullmatch(key):
        return key
    salt = secrets.token_hex(16)
    return f"sha256:{salt}:{_digest(salt, key)}"


def read_authorities(path: str | Path) -> bytes:
    """A PEM file of the certificates that are trusted to sign a peer's."""
    data = _read("--ssl-ca-certs", path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ConfigError(f"--ssl-ca-certs {path} holds no PEM certificate") from None
    return data


class Identity:
    """A certificate chain and its private key, checked to belong together. The key may be in the chain's file."""

    def __init__(self, certfile: str | Path | None, keyfile: str | Path | None = None) -> None:
        if certfile is None:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile")
        self._certfile, self._keyfile = certfile, certfile if keyfile is None else keyfile
        self.chain, self.key = _read("--ssl-certfile", certfile), _read("--ssl-keyfile", self._keyfile)
        if b"-----BEGIN CERTIFICATE-----" not in self.chain:
            raise ConfigError(f"--ssl-certfile {certfile} holds no PEM certificate")
        if b"PRIVATE KEY-----" not in self.key:
            raise ConfigError(f"{self._keyfile} holds no PEM private key: give one with --ssl-keyfile")
        self.server_context()

    def server_context(self) -> ssl.SSLContext:
        def no_password() -> NoReturn:
            raise ConfigError(f"the private key in {self._keyfile} is encrypted, which is not supported")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._certfile, self._keyfile, no_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise ConfigError(f"the key in {self._keyfile} is not for the certificate {self._certfile}") from None
            cause = (error.reason or "one is damaged").lower().replace("_", " ")
            raise ConfigError(f"cannot use {self._certfile} with the key in {self._keyfile}: {cause}") from None
        return context


def client_context(ca_certs: str | None, certfile: str | None, keyfile: str | None) -> ssl.SSLContext:
    """The TLS context of an HTTP client. The files are checked first, so that an error names the bad one."""
    if ca_certs:
        read_authorities(ca_certs)
    context = ssl.create_default_context(cafile=ca_certs)
    if certfile or keyfile:
        Identity(certfile, keyfile)
        context.load_cert_chain(certfile or "", keyfile)
    return context


class Access:
    """With no arguments, anyone who can connect is let in. The TLS arguments are vLLM's `--ssl-` flags."""

    def __init__(
        self,
        api_keys: Sequence[str] = (),
        *,
        certfile: str | Path | None = None,
        keyfile: str | Path | None = None,
        ca_certs: str | Path | None = None,
        cert_reqs: int | None = None,
    ) -> None:
        keys = [api_keys] if isinstance(api_keys, str) else api_keys
        self._digests = [hashed_key(checked_key(key, "--api-key")).split(":")[1:] for key in keys]
        if cert_reqs not in (None, ssl.CERT_NONE, ssl.CERT_REQUIRED):
            raise ConfigError(f"--ssl-cert-reqs must be 0 (no client certificate) or 2 (required), not {cert_reqs}")
        if cert_reqs and ca_certs is None:
            raise ConfigError("--ssl-cert-reqs 2 needs --ssl-ca-certs")
        if ca_certs is not None and certfile is None:
            raise ConfigError("--ssl-ca-certs needs --ssl-certfile")
        uses_tls = certfile is not None or keyfile is not None
        self.identity = Identity(certfile, keyfile) if uses_tls else None
        self.client_authorities = None if ca_certs is None or cert_reqs == 0 else read_authorities(ca_certs)
        """If set, a client must show a certificate that one of these signed."""
        self._ca_certs = ca_certs

    @property
    def has_keys(self) -> bool:
        return bool(self._digests)

    def caller(self, authorization: str | None) -> str | None:
        """A name for the key in an `authorization` header, or None if the call is not let in.

        With no keys, all callers have one name. The time that this takes tells nothing about a key.
        """
        if not self._digests:
            return ""
        scheme, _, key = (authorization or "").partition(" ")
        matches = [hmac.compare_digest(_digest(salt, key.strip()), digest) for salt, digest in self._digests]
        return f"key {matches.index(True)}" if any(matches) and scheme.lower() == "bearer" else None

    def allows(self, authorization: str | None) -> bool:
        return self.caller(authorization) is not None

    def ssl_context(self) -> ssl.SSLContext | None:
        """The TLS context of an HTTP server, or None without TLS."""
        context = self.identity.server_context() if self.identity else None
        if context and self.client_authorities:
            context.load_verify_locations(self._ca_certs)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def warn_if_exposed(self, ip: str) -> None:
        if is_loopback(ip):
            return
        if not self._digests and not self.client_authorities:
            lacking = "no authentication" if self.identity else "no TLS and no authentication"
            _log.warning("There is %s: anyone who can reach this port can use the model. Set --api-key", lacking)
        elif not self.identity:
            _log.warning("There is no TLS: the API key and all text cross the network unencrypted. Set --ssl-certfile")


def is_loopback(host: str) -> bool:
    """`host` is as a URL spells it, so IPv6 is in brackets."""
    return host == "localhost" or cluster.is_loopback(host.strip("[]"))


def as_host(ip: str) -> str:
    """An address as it stands before a port."""
    return f"[{ip}]" if ":" in ip else ip


def host_of(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def read_origins(values: Sequence[str]) -> list[str]:
    """Each is an origin, or a JSON list of them as vLLM takes."""
    origins: list[str] = []
    for value in values:
        try:
            origins += json.loads(value) if value.lstrip().startswith("[") else [value]
        except (ValueError, RecursionError):
            origins.append(value)
    for origin in origins:
        if origin != "*" and not (isinstance(origin, str) and "://" in origin and host_of(origin)):
            Checks(ConfigError).refuse("each of --allowed-origins", "* or like https://chat.example.com", origin)
    return origins


def bindable(host: str, port: int) -> str:
    """The one address of `host` to use, IPv4 first. It is tried here because gRPC does not say why a bind failed."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None
    return str(address[0])


def _digest(salt: str, key: str) -> str:
    """Digests have one length, so comparing them does not give a key's away."""
    return hashlib.sha256((salt + key).encode(errors="replace")).hexdigest()


def _read(flag: str, path: str | Path) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{flag} {path} is not a regular file")
    return Checks(ConfigError).file(f"{flag} {path}", path, _MAX_PEM_BYTES)
