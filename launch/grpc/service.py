"""The methods of `VllmEngine`, and the standard health service that goes with them."""

import asyncio
import time
from contextlib import aclosing
from typing import Any, NoReturn

from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from enfilade.launch.console import one_line
from enfilade.launch.grpc.generation import to_chunk, to_complete, to_request, to_trailers
from enfilade.launch.grpc.info import LoadMeter, model_info, server_info, tokenizer_chunks
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.streams import stream_request
from enfilade.runtime.errors import EnfiladeError, EngineClosed, InvalidRequest, QueueFull, RankFailure
from enfilade.runtime.results import Output, PositionCounts

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["VllmEngine"].full_name
_LOADING = "the model is loading"
_STATUS = {
    InvalidRequest: StatusCode.INVALID_ARGUMENT,
    QueueFull: StatusCode.RESOURCE_EXHAUSTED,
    RankFailure: StatusCode.UNAVAILABLE,
    EngineClosed: StatusCode.UNAVAILABLE,
}
_MAX_DETAILS = 500  # Clients drop a status of more than 8 KiB, and a character can take 12 bytes there.
_POLL = 0.05


class EngineService(vllm_engine_pb2_grpc.VllmEngineServicer):
    """Answers UNAVAILABLE until it is given an engine."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        # Calls that have had no piece yet, and whether they were aborted: the engine may not have known of them then.
        self._starting: dict[str, bool] = {}
        self._started, self._last_request = time.monotonic(), 0.0

    def attach(self, engine: Engine, served_model_name: str | None) -> None:
        self._model_info, self._meter = model_info(engine, served_model_name), LoadMeter(engine)
        self._engine = engine

    def trouble(self) -> str | None:
        """Why no request can be served now, or None if one can."""
        if self._engine is None:
            return _LOADING
        return str(self._engine.failure) if self._engine.failure else None

    async def Generate(self, request: Any, context: Any) -> None:
        engine = await self._loaded(context)
        self._last_request = time.time()
        answers: dict[int, Output] = {}
        counts = PositionCounts()
        self._starting.setdefault(request.request_id, False)
        try:
            # A cancelled call or a missed deadline cancels this task, and leaving the stream aborts the request.
            async with aclosing(stream_request(engine, to_request(request))) as pieces:
                async for piece in pieces:
                    if self._starting.pop(request.request_id, False):
                        engine.abort(request.request_id)
                    counts.add(piece.draft_tokens, piece.accepted_tokens)
                    if request.stream and piece.token_ids:
                        await context.write(to_chunk(piece))
                    if answers.setdefault(piece.index, piece) is not piece:
                        answers[piece.index].extend(piece)
                    if piece.finish_reason:
                        await context.write(to_complete(answers.pop(piece.index)))
            context.set_trailing_metadata(to_trailers(counts))
        except EnfiladeError as error:
            await _refuse(context, _STATUS.get(type(error), StatusCode.INTERNAL), str(error))
        finally:
            self._starting.pop(request.request_id, None)

    async def Abort(self, request: Any, context: Any) -> Any:
        if self._engine:
            for request_id in request.request_ids:
                self._engine.abort(request_id)
                if request_id in self._starting:
                    self._starting[request_id] = True
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        trouble = self.trouble()
        return pb.HealthCheckResponse(healthy=not trouble, message=one_line(trouble or "serving"))

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        await self._loaded(context)
        return self._model_info

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return server_info(await self._loaded(context), time.monotonic() - self._started, self._last_request)

    async def GetLoads(self, request: Any, context: Any) -> Any:
        await self._loaded(context)
        if request.dp_rank:
            await _refuse(context, StatusCode.INVALID_ARGUMENT, f"dp_rank is {request.dp_rank}, and there is only 0")
        return self._meter.read()

    async def GetTokenizer(self, request: Any, context: Any) -> None:
        engine = await self._loaded(context)
        if engine.tokenizer is None:
            await _refuse(context, StatusCode.FAILED_PRECONDITION, "the model has no tokenizer")
        for chunk in await asyncio.to_thread(tokenizer_chunks, engine.tokenizer.folder, engine.config.model.folder):
            await context.write(chunk)

    async def FlushCache(self, request: Any, context: Any) -> Any:
        engine, deadline = await self._loaded(context), time.monotonic() + request.timeout_s
        while (busy := (stats := engine.stats()).running + stats.waiting) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL)
        if trouble := self.trouble():
            await _refuse(context, StatusCode.UNAVAILABLE, trouble)
        if busy:
            return common_pb2.FlushCacheResponse(success=False, message=f"requests are still in flight: {busy}")
        engine.reset_prefix_cache()
        return common_pb2.FlushCacheResponse(success=True, message="the prefix cache is empty")

    async def _unimplemented(self, request: Any, context: Any) -> None:
        """The generated default would also log a traceback for each call."""
        await _refuse(context, StatusCode.UNIMPLEMENTED, "this method is not supported")

    Embed = StartProfile = StopProfile = SubscribeKvEvents = _unimplemented

    async def _loaded(self, context: Any) -> Engine:
        if self._engine is None:
            await _refuse(context, StatusCode.UNAVAILABLE, _LOADING)
        return self._engine


class HealthService(health_pb2_grpc.HealthServicer):
    """`grpc.health.v1.Health`. It asks the engine each time, so it cannot disagree with `HealthCheck`."""

    def __init__(self, service: EngineService) -> None:
        self._service = service

    async def Check(self, request: Any, context: Any) -> Any:
        if (status := self._status(request.service)) == "SERVICE_UNKNOWN":
            await _refuse(context, StatusCode.NOT_FOUND, f"the only service is {SERVICE_NAME}")
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(self, request: Any, context: Any) -> None:
        sent = None
        while True:
            if (status := self._status(request.service)) != sent:
                await context.write(health_pb2.HealthCheckResponse(status=(sent := status)))
            await asyncio.sleep(_POLL)

    def _status(self, name: str) -> str:
        if name not in ("", SERVICE_NAME):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self._service.trouble() else "SERVING"


async def _refuse(context: Any, code: StatusCode, cause: str) -> NoReturn:
    await context.abort(code, one_line(cause)[:_MAX_DETAILS])
    raise AssertionError("abort always raises")
