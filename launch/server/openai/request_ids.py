"""The id that a caller gives its request, in the `X-Request-Id` header or the `request_id` field."""

import re
from typing import Any

_USABLE = re.compile(r"[!-~]{1,256}")


def usable_id(given: Any) -> str | None:
    """None for an id that is not safe in a header and a log line. The server then makes its own."""
    return given if isinstance(given, str) and _USABLE.fullmatch(given) else None
