"""The messages between a server and an engine's process. They are msgpack, and hold only plain data.

Each is a list: the name of the receiver's method, without its `on_`, and then the arguments.
"""

import traceback
from collections.abc import Sequence
from typing import Any

import msgpack

from enfilade.runtime import errors
from enfilade.runtime.errors import EnfiladeError, RankFailure
from enfilade.runtime.results import Output, TokenLogprobs

_LONE_SURROGATES = "surrogatepass"
"""A request's id or a stop string may have one."""
_ERRORS = {name: getattr(errors, name) for name in errors.__all__}


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors=_LONE_SURROGATES)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False, unicode_errors=_LONE_SURROGATES)


def unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(max_buffer_size=0, strict_map_key=False, unicode_errors=_LONE_SURROGATES)


def write_error(error: EnfiladeError | None) -> Sequence[Any] | None:
    if error is None:
        return None
    kind = next(kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values())
    arguments = (error.rank, error.cause) if isinstance(error, RankFailure) else (str(error),)
    return kind, arguments, error.__cause__ and "".join(traceback.format_exception(error.__cause__))


def read_error(written: Sequence[Any]) -> EnfiladeError:
    kind, arguments, cause = written
    error = _ERRORS[kind](*arguments)
    error.__cause__ = cause and RuntimeError(cause)
    return error


def write_piece(key: int, piece: Output) -> Sequence[Any]:
    """`key` names the answer. Most pieces have none of the rarer fields."""
    rarer = None
    if piece.finish_reason or piece.logprobs is not None or piece.prompt_logprobs is not None:
        error = write_error(piece.error)
        rarer = piece.logprobs, piece.prompt_logprobs, piece.finish_reason, piece.stop_reason, error
    return key, piece.cached_tokens, piece.token_ids, piece.text, piece.draft_tokens, piece.accepted_tokens, rarer


def read_piece(written: Sequence[Any], request_id: str, index: int, prompt_tokens: int) -> Output:
    _, cached_tokens, token_ids, text, drafts, accepted, rarer = written
    piece = Output(request_id, index, prompt_tokens, cached_tokens, token_ids, text, None, None, drafts, accepted)
    if rarer:
        logprobs, prompt_logprobs, piece.finish_reason, piece.stop_reason, error = rarer
        piece.logprobs = logprobs and [TokenLogprobs(*entry) for entry in logprobs]
        piece.prompt_logprobs = prompt_logprobs and [TokenLogprobs(*entry) for entry in prompt_logprobs]
        piece.error = error and read_error(error)
    return piece
