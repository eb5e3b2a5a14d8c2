"""Runs the loads one after another, each with requests that the server has not seen."""

import contextlib
import logging
import resource
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import islice
from typing import Any

from enfilade.launch.tools.bench.serve.endpoint import Endpoint
from enfilade.launch.tools.bench.serve.load import Load, measure
from enfilade.launch.tools.bench.serve.prompts import Body
from enfilade.runtime.errors import EnfiladeError

_log = logging.getLogger("enfilade")


async def sweep(
    endpoint: Endpoint, bodies: Iterator[Body], loads: Sequence[tuple[Load, int]], warmups: int, seed: int
) -> AsyncIterator[dict[str, Any]]:
    """The result of each load with its number of requests. If no warm-up succeeds, no load is offered."""

    def take(count: int) -> list[bytes]:
        return [endpoint.encode(body) for body in islice(bodies, count)]

    with contextlib.suppress(OSError, ValueError):  # Each open request has a socket.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with endpoint:
        endpoint.shared["model"] = endpoint.shared.get("model") or await endpoint.first_model()
        if warmups:
            warm = await measure(endpoint, take(warmups), Load(None, loads[0][0].concurrency), seed)
            if not warm["completed"]:
                cause = "{kind}: {example}".format_map(warm["failures"][0]).removesuffix(": ")
                raise EnfiladeError(f"the warm-up at {endpoint.root} failed: {cause}")
        for load, count in loads:
            _log.info("Sending %d requests, %s", count, load)
            yield await measure(endpoint, take(count), load, seed)
