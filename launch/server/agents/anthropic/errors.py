"""The body with which Anthropic reports an error."""

from typing import Any

from enfilade.launch.server.openai.errors import ContextOverflow, error_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status is the same as on OpenAI's routes."""
    status, body = error_response(error)
    message = body["error"]["message"]
    if isinstance(error, ContextOverflow):  # Claude Code compacts its history when it reads these words.
        sizes = f"{error.prompt_tokens} tokens > {error.room} maximum" if error.prompt_tokens else message
        message = f"prompt is too long: {sizes}"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}
