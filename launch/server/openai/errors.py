"""The status and the body with which OpenAI reports an error."""

from typing import Any

from enfilade.runtime.errors import EngineClosed, InvalidRequest, QueueFull, RankFailure

_MAX_MESSAGE = 2000
_STATUS = {InvalidRequest: 400, QueueFull: 429, RankFailure: 503, EngineClosed: 503}
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(InvalidRequest):
    """An invalid request for which OpenAI has a status or a code of its own. `param` is the field at fault."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class ContextOverflow(Refusal):
    """The prompt leaves the answer no room. If it was counted, it has `prompt_tokens`, of which `room` would fit."""

    def __init__(self, message: str, param: str, prompt_tokens: int = 0, room: int = 0) -> None:
        super().__init__(message, code="context_length_exceeded", param=param)
        self.prompt_tokens = prompt_tokens
        self.room = room


class StreamedRefusal(Refusal):
    """One that clients understand only in a stream. Its response is a 200 with these `events`."""

    def __init__(self, message: str, events: str) -> None:
        super().__init__(message)
        self.events = events


def error_response(error: BaseException) -> tuple[int, dict[str, Any]]:
    if isinstance(error, Refusal):
        status = error.status
        code = error.code
        param = error.param
    else:
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
        code = param = None
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": str(error)[:_MAX_MESSAGE], "type": kind, "param": param, "code": code}}
