"""Ends a call with the status that an error means."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from grpc import StatusCode

from enfilade.launch.console import one_line
from enfilade.runtime.errors import EnfiladeError, EngineClosed, InvalidRequest, QueueFull, RankFailure

_STATUS = {
    InvalidRequest: StatusCode.INVALID_ARGUMENT,
    QueueFull: StatusCode.RESOURCE_EXHAUSTED,
    RankFailure: StatusCode.UNAVAILABLE,
    EngineClosed: StatusCode.UNAVAILABLE,
}
_MAX_DETAILS = 500  # Clients drop a status of more than 8 KiB, and a character can take 12 bytes there.


async def refuse(context: Any, code: StatusCode, cause: str) -> NoReturn:
    await context.abort(code, one_line(cause[:_MAX_DETAILS])[:_MAX_DETAILS])
    raise AssertionError("abort always raises")


@asynccontextmanager
async def refusing(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except EnfiladeError as error:
        code = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), StatusCode.INTERNAL)
        await refuse(context, code, str(error))
