"""A request's pieces as an async iterator."""

import asyncio
from collections.abc import AsyncGenerator

from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.results import Output


async def stream_request(engine: Engine, request: Request) -> AsyncGenerator[Output, None]:
    """Yield the pieces of all `n` answers as they come, and raise the first error. Leaving early aborts the request."""
    loop = asyncio.get_running_loop()
    pieces: asyncio.Queue[Output] = asyncio.Queue()

    def abort_if_queued(submitted: asyncio.Future[list[list[int]]]) -> None:
        if not submitted.cancelled() and submitted.exception() is None:
            engine.abort(request.request_id, sink)

    def sink(piece: Output) -> None:
        loop.call_soon_threadsafe(pieces.put_nowait, piece)

    # On another thread, since tokenising a long prompt would hold up other streams.
    submitted = loop.run_in_executor(None, engine.submit, [request], sink)
    unfinished = -1
    try:
        await asyncio.shield(submitted)
        unfinished = request.params.n
        while unfinished:
            piece = await pieces.get()
            unfinished -= piece.finish_reason is not None
            if piece.error:
                raise piece.error.with_traceback(None)
            yield piece
    finally:
        if unfinished and submitted.done():
            abort_if_queued(submitted)
        elif unfinished:
            submitted.add_done_callback(abort_if_queued)
