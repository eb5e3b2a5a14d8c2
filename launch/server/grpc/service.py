"""The methods of `VllmEngine`."""

import asyncio
import time
from contextlib import aclosing
from typing import Any

from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_proto.generated import common_pb2

from enfilade.launch.access import Access
from enfilade.launch.console import one_line
from enfilade.launch.server.frontend import Call, Frontend
from enfilade.launch.server.grpc.generation import to_chunk, to_complete, to_request, to_trailers
from enfilade.launch.server.grpc.guard import authorization, caller_of
from enfilade.launch.server.grpc.info import LoadMeter, model_info, server_info, tokenizer_chunks
from enfilade.launch.server.grpc.refusals import refuse, refusing
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output, PositionCounts

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["VllmEngine"].full_name
_POLL = 0.05


class EngineService(vllm_engine_pb2_grpc.VllmEngineServicer):
    """Answers UNAVAILABLE until it is given an engine."""

    def __init__(self, frontend: Frontend | None = None, access: Access | None = None) -> None:
        self._frontend = frontend or Frontend()
        self._access = access or Access()
        # An `Abort` can come before the engine knows the request. So each call that has had no output yet is listed
        # here by caller and request id, with whether it was aborted, and the abort is repeated at its first output.
        self._starting: dict[tuple[str, str], bool] = {}
        self._last_request = 0.0
        self._tokenizer_chunks: list[Any] = []
        self._zipping = asyncio.Lock()

    def attach(self, engine: EngineClient, served_model_name: str | None) -> None:
        self._model_info = model_info(engine, served_model_name)
        self._meter = LoadMeter(engine)
        self._frontend.attach(engine, served_model_name)

    def trouble(self) -> str | None:
        """Why the server is unhealthy, or None if it is healthy."""
        _, trouble = self._frontend.condition()
        return str(trouble) if trouble else None

    async def Generate(self, request: Any, context: Any) -> None:
        self._last_request = time.time()
        answers: dict[int, Output] = {}
        counts = PositionCounts()
        caller = caller_of(self._access, context)
        key = caller, request.request_id
        self._starting.setdefault(key, False)
        try:
            async with refusing(context):
                with self._frontend.call(context.peer(), request.ByteSize(), caller) as call:
                    engine_request = to_request(request, call.engine.capacity.max_model_len)
                    # A cancelled call or a missed deadline cancels this task. Leaving the stream aborts the request.
                    async with aclosing(call.pieces(engine_request)) as pieces:
                        async for piece in pieces:
                            if self._starting.pop(key, False):
                                call.engine.abort(request.request_id, caller=caller)
                            counts.add(piece.draft_tokens, piece.accepted_tokens)
                            await _pass_on(piece, answers, request.stream, call, context)
            context.set_trailing_metadata(to_trailers(counts))
        finally:
            self._starting.pop(key, None)

    async def Abort(self, request: Any, context: Any) -> Any:
        caller = caller_of(self._access, context)
        if engine := self._frontend.engine:
            for request_id in request.request_ids:
                engine.abort(request_id, caller=caller)
                if (caller, request_id) in self._starting:
                    self._starting[caller, request_id] = True
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        healthy, message = self._frontend.health(self._access.allows(authorization(context.invocation_metadata())))
        return pb.HealthCheckResponse(healthy=healthy, message=one_line(message))

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        await self._loaded(context)
        return self._model_info

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        return server_info(await self._loaded(context), self._frontend.uptime(), self._last_request)

    async def GetLoads(self, request: Any, context: Any) -> Any:
        last = (await self._loaded(context)).config.options.data_parallel_size - 1
        if not 0 <= request.dp_rank <= last:
            await refuse(context, StatusCode.INVALID_ARGUMENT, f"dp_rank must be 0 to {last}, not {request.dp_rank}")
        return self._meter.read(request.dp_rank if request.HasField("dp_rank") else None)

    async def GetTokenizer(self, request: Any, context: Any) -> None:
        engine = await self._loaded(context)
        if engine.tokenizer is None:
            await refuse(context, StatusCode.FAILED_PRECONDITION, "the model has no tokenizer")
        async with self._zipping:  # The zip is made once, so that stalled readers share one copy.
            if not self._tokenizer_chunks:
                folders = engine.tokenizer.folder, engine.config.model.folder
                self._tokenizer_chunks = await asyncio.to_thread(tokenizer_chunks, *folders)
        async with refusing(context):
            with self._frontend.call(context.peer(), request.ByteSize()) as call:
                for chunk in self._tokenizer_chunks:
                    await call.send(context.write(chunk))

    async def FlushCache(self, request: Any, context: Any) -> Any:
        engine = await self._loaded(context)
        deadline = time.monotonic() + request.timeout_s
        while (busy := _in_flight(engine)) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL)
        if trouble := self.trouble():
            await refuse(context, StatusCode.UNAVAILABLE, trouble)
        if busy:
            return common_pb2.FlushCacheResponse(success=False, message=f"requests are still in flight: {busy}")
        engine.reset_prefix_cache(caller_of(self._access, context))
        return common_pb2.FlushCacheResponse(success=True, message="the prefix cache is empty")

    async def _unimplemented(self, request: Any, context: Any) -> None:
        """The generated default would also log a traceback for each call."""
        await refuse(context, StatusCode.UNIMPLEMENTED, "this method is not supported")

    Embed = StartProfile = StopProfile = SubscribeKvEvents = _unimplemented

    async def _loaded(self, context: Any) -> EngineClient:
        async with refusing(context):
            return self._frontend.loaded()


def _in_flight(engine: EngineClient) -> int:
    stats = engine.stats()
    return stats.running + stats.waiting


async def _pass_on(piece: Output, answers: dict[int, Output], stream: bool, call: Call, context: Any) -> None:
    """Send the messages for one piece. `answers` gathers each unfinished answer, for its final message."""
    if piece.index in answers:
        answers[piece.index].extend(piece)
    else:
        answers[piece.index] = piece
    if stream and piece.token_ids:
        await call.send(context.write(to_chunk(piece)), answers.values())
    if piece.finish_reason:
        await call.send(context.write(to_complete(answers[piece.index])), answers.values())
        del answers[piece.index]
