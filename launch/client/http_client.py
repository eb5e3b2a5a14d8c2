"""What `launch status` and `launch chat` need of a server's HTTP port."""

import http.client
import json
import logging
import ssl
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from enfilade.launch.access import as_host, checked_key, client_context, is_loopback, key_from_environment
from enfilade.launch.client.client import AccessDenied, Unavailable
from enfilade.launch.client.completion import Completion
from enfilade.launch.console import one_line
from enfilade.runtime.errors import ConfigError, EnfiladeError, GenerationError, InvalidRequest, QueueFull

_TIMEOUT = 10.0
_MAX_BYTES = 2**24
_ERRORS = {400: InvalidRequest, 413: InvalidRequest, 429: QueueFull, 500: GenerationError}
_log = logging.getLogger("enfilade")


class HttpClient:
    """Takes the keywords of `Client`. It uses no proxy and follows no redirect, so the key goes only to `url`."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ssl_ca_certs: str | None = None,
        ssl_certfile: str | None = None,
        ssl_keyfile: str | None = None,
    ) -> None:
        scheme, self._host, self._port, self._prefix = _split_url(url)
        self.address = f"{as_host(self._host)}:{self._port}"
        self._key = key_from_environment() if api_key is None else checked_key(api_key)
        self._tls: ssl.SSLContext | None = None
        if tls or scheme == "https" or ssl_ca_certs or ssl_certfile or ssl_keyfile:
            self._tls = client_context(ssl_ca_certs, ssl_certfile, ssl_keyfile)
        elif self._key and not is_loopback(self._host):
            _log.warning("The API key goes to %s unencrypted, because TLS is off", self.address)

    def is_listening(self) -> bool:
        """Whether the port speaks HTTP. The key is not sent."""
        try:
            with self._connection(_TIMEOUT) as connection:
                connection.request("GET", f"{self._prefix}/health")
                connection.getresponse()
        except Unavailable:
            return False
        return True

    def status(self) -> dict[str, Any]:
        with self._response("/status", None) as response:
            status = self._json(response.read(_MAX_BYTES))
        if "ranks" not in status:
            raise self._not_ours()
        return status

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> Generator[Completion, None, None]:
        """The pieces of the assistant's next turn. Closing the iterator aborts the request."""
        given = {name: value for name, value in fields.items() if value is not None}
        with self._response("/v1/chat/completions", {"messages": messages, "stream": True, **given}) as response:
            while line := response.readline(_MAX_BYTES):
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                event = self._json(data)
                if "error" in event:
                    raise GenerationError(_error_message(event))
                yield from _pieces(event)
        raise Unavailable(f"{self.address} closed the connection before the answer ended")

    def close(self) -> None:
        """Each call has a connection of its own, so none is left open."""

    @contextmanager
    def _connection(self, timeout: float) -> Iterator[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection(self._host, self._port, timeout=timeout)
        if self._tls:
            connection = http.client.HTTPSConnection(self._host, self._port, timeout=timeout, context=self._tls)
        try:
            with closing(connection):
                yield connection
        except TimeoutError:
            raise Unavailable(f"{self.address} did not answer in time") from None
        except (OSError, http.client.HTTPException) as error:
            hint = "the certificates, and that it serves HTTPS" if self._tls else "that it serves HTTP without TLS"
            if isinstance(error, ConnectionRefusedError):
                hint = "that a server listens there"
            raise Unavailable(f"cannot talk to {self.address}: check {hint} ({one_line(str(error))[:200]})") from None

    @contextmanager
    def _response(self, path: str, body: Mapping[str, Any] | None) -> Iterator[http.client.HTTPResponse]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        with self._connection(_TIMEOUT) as connection:
            if body is None:
                connection.request("GET", self._prefix + path, headers=headers)
            else:
                headers["Content-Type"] = "application/json"
                connection.request("POST", self._prefix + path, json.dumps(body), headers)
                connection.sock.settimeout(None)  # An answer may wait in the queue for minutes.
            with closing(connection.getresponse()) as response:
                if response.status != 200:
                    raise self._explain(response)
                yield response

    def _explain(self, response: http.client.HTTPResponse) -> EnfiladeError:
        if response.status == 401:
            wanted = "refused the API key" if self._key else "wants an API key: set ENFILADE_API_KEY"
            return AccessDenied(f"{self.address} {wanted}")
        if response.status == 404:
            return self._not_ours()
        try:
            cause = _error_message(self._json(response.read(_MAX_BYTES)))
        except Unavailable:
            cause = f"{self.address} answered with status {response.status}"
        return _ERRORS.get(response.status, Unavailable)(cause)

    def _json(self, data: bytes) -> dict[str, Any]:
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise self._not_ours()
        return value

    def _not_ours(self) -> Unavailable:
        return Unavailable(f"{self.address} answers, but not as `launch serve` does")


def _split_url(url: str) -> tuple[str, str, int, str]:
    """The scheme, host, port and the path before `/v1`."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        parts = None
    is_plain = url.isascii() and url.isprintable() and " " not in url
    if not (parts and parts.hostname and is_plain) or "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError("the address must look like http://HOST:PORT, with no login or query")
    return parts.scheme, parts.hostname, port, parts.path.rstrip("/").removesuffix("/v1")


def _error_message(body: Mapping[str, Any]) -> str:
    error = body.get("error")
    return one_line(str(error.get("message") if isinstance(error, dict) else body))


def _pieces(chunk: Mapping[str, Any]) -> Iterator[Completion]:
    for choice in chunk.get("choices", ()):
        delta = choice["delta"]
        yield Completion(
            request_id=chunk["id"],
            index=choice["index"],
            prompt_tokens=0,
            text=delta.get("content") or "",
            reasoning=delta.get("reasoning") or delta.get("reasoning_content") or "",
            finish_reason=choice.get("finish_reason"),
        )
