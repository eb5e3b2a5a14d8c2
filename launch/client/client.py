"""A client of `enfilade.v1.Enfilade`."""

import json
import logging
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import grpc

from enfilade.launch.access import Identity, checked_key, is_loopback, key_from_environment, read_authorities
from enfilade.launch.client.completion import Completion, from_piece, join, to_message, to_structure, to_tool_choice
from enfilade.launch.console import one_line
from enfilade.launch.remote import protocol
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError, EnfiladeError, GenerationError, InvalidRequest, QueueFull
from enfilade.runtime.sampling.structured import read_structure

_ADDRESS = re.compile(r"(?:(?P<scheme>grpcs?)://)?(?P<host>[\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)
_log = logging.getLogger("enfilade")


class AccessDenied(EnfiladeError):
    """The server wants an API key, or another one."""


class Unavailable(EnfiladeError, RuntimeError):
    """The server cannot be reached, did not answer in time, or cannot serve now."""


class Client:
    """Talks to `launch serve` at HOST:PORT. Any thread may use it.

    `api_key` defaults to $ENFILADE_API_KEY or $VLLM_API_KEY. TLS is on with `tls`, a `grpcs://` address or any of the
    files: `ssl_ca_certs` is trusted in place of the public authorities, and the other two identify this client.
    """

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ssl_ca_certs: str | Path | None = None,
        ssl_certfile: str | Path | None = None,
        ssl_keyfile: str | Path | None = None,
    ) -> None:
        found = _ADDRESS.fullmatch(address)
        if not found or not 0 < int(found["port"]) < 2**16:
            raise ConfigError(f"the address must be HOST:PORT, not {address!r}")
        self.address = f"{found['host']}:{found['port']}"
        local = is_loopback(found["host"])
        key = key_from_environment() if api_key is None else checked_key(api_key)
        self._metadata = [("authorization", f"Bearer {key}")] if key else []
        authorities = None if ssl_ca_certs is None else read_authorities(ssl_ca_certs)
        identity = None if ssl_certfile is None and ssl_keyfile is None else Identity(ssl_certfile, ssl_keyfile)
        self._tls = bool(tls or authorities or identity or found["scheme"] == "grpcs")
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", int(not local)),
            ("grpc.use_local_subchannel_pool", 1),  # A connection of its own, since the server's limits are for each.
            ("grpc.max_reconnect_backoff_ms", 2000),
            # A stream may be silent for minutes, so only pings show that its server has vanished.
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if self._tls:
            own = (identity.key, identity.chain) if identity else ()
            credentials = grpc.ssl_channel_credentials(authorities, *own)
            self._channel = grpc.secure_channel(f"dns:///{self.address}", credentials, options)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{self.address}", options)
            if key and not local:
                _log.warning("The API key goes to %s unencrypted, because TLS is off", self.address)

    def generate(self, prompt: str, **options: Any) -> Completion:
        """The whole of `stream`'s answer."""
        return join(self.stream(prompt, **options))

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Completion:
        """The whole of `stream_chat`'s answer."""
        return join(self.stream_chat(messages, **options))

    def stream(
        self, prompt: str, *, request_id: str = "", priority: int = 0, timeout: float | None = None, **sampling: Any
    ) -> Generator[Completion, None, None]:
        """Continue a text. `sampling` has the fields of `SamplingParams`. Closing the iterator aborts the request."""
        with _encoding():
            request = protocol.GenerateRequest(
                prompt=prompt, request_id=request_id, priority=priority, sampling=_sampling(sampling)
            )
        return self._pieces("Generate", request, timeout)

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        keep_reasoning: bool = False,
        request_id: str = "",
        priority: int = 0,
        timeout: float | None = None,
        **sampling: Any,
    ) -> Generator[Completion, None, None]:
        """Like `stream`, for the assistant's next turn. Messages and tools have OpenAI's form."""
        with _encoding():
            request = protocol.ChatRequest(
                messages=[to_message(message) for message in messages],
                tools_json=json.dumps(tools, ensure_ascii=False) if tools else "",
                **to_tool_choice(tool_choice),
                parallel_tool_calls=parallel_tool_calls,
                thinking=thinking,
                reasoning_effort=reasoning_effort,
                keep_reasoning=keep_reasoning,
                request_id=request_id,
                priority=priority,
                sampling=_sampling(sampling),
            )
        return self._pieces("Chat", request, timeout)

    def status(self, timeout: float | None = 10.0) -> dict[str, Any]:
        """Every field of `StatusResponse`, as plain values."""
        path = f"/{protocol.SERVICE.full_name}/Status"
        method = self._channel.unary_unary(path, response_deserializer=protocol.StatusResponse.FromString)
        try:
            return protocol.to_plain(method(b"", timeout=timeout, metadata=self._metadata))
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def close(self) -> None:
        """Open streams are cancelled."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, name: str, request: Any, timeout: float | None) -> Generator[Completion, None, None]:
        path = f"/{protocol.SERVICE.full_name}/{name}"
        method = self._channel.unary_stream(path, response_deserializer=protocol.Piece.FromString)
        call = method(request.SerializeToString(), timeout=timeout, metadata=self._metadata)
        try:
            yield from map(from_piece, call)
        except grpc.RpcError as error:
            raise self._explain(error) from None
        finally:
            call.cancel()

    def _explain(self, error: Any) -> EnfiladeError:
        code = error.code()
        cause = one_line(error.details() or error.code().name)
        if code == grpc.StatusCode.UNAUTHENTICATED:
            wanted = "refused the API key" if self._metadata else "wants an API key: set ENFILADE_API_KEY"
            return AccessDenied(f"{self.address} {wanted}")
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return Unavailable(f"{self.address} did not answer in time")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Unavailable(f"{self.address} does not serve {protocol.SERVICE.full_name}")
        if cause.startswith("failed to connect"):
            cause = cause.rpartition("last error: ")[2]
            hint = "the certificates, and that it uses TLS" if self._tls else "whether it uses TLS"
            hint = "that a server listens there" if "refused" in cause else hint
            return Unavailable(f"cannot connect to {self.address}: check {hint} ({cause})")
        kinds = {"INVALID_ARGUMENT": InvalidRequest, "RESOURCE_EXHAUSTED": QueueFull, "INTERNAL": GenerationError}
        return kinds.get(code.name, Unavailable)(cause)


@contextmanager
def _encoding() -> Iterator[None]:
    """Report a value that protobuf cannot encode as an `InvalidRequest`."""
    try:
        yield
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request cannot be sent: {error}") from None


def _sampling(fields: dict[str, Any]) -> Any:
    Checks(InvalidRequest).known("sampling field", fields, list(protocol.Sampling.DESCRIPTOR.fields_by_name))
    structure = read_structure(fields.pop("structured_outputs", None))
    sampling = protocol.Sampling(structured_outputs=to_structure(structure) if structure else None)
    for name, value in fields.items():
        is_one_stop = name == "stop" and type(value) is str
        try:  # A field at a time, so that an error can name it.
            sampling.MergeFrom(protocol.Sampling(**{name: [value] if is_one_stop else value}))
        except (TypeError, ValueError, AttributeError):
            Checks(InvalidRequest).refuse(name, "of its field's type and range", value)
    return sampling
