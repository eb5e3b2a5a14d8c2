"""The methods of `enfilade.v1.Enfilade`."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc

from enfilade.launch.access import Access
from enfilade.launch.remote import protocol
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.grpc.guard import caller_of
from enfilade.launch.server.grpc.refusals import refusing
from enfilade.launch.server.grpc.text.messages import MakeParser, chat_request, text_request, to_piece
from enfilade.launch.server.status import status
from enfilade.runtime.chat.parser import ReplyParser
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.replicas.client import EngineClient


class TextService:
    def __init__(self, frontend: Frontend, access: Access) -> None:
        self._frontend = frontend
        self._access = access

    def handler(self) -> Any:
        """The service's methods, in the form that a server's `add_generic_rpc_handlers` takes."""
        methods = {}
        for method in protocol.SERVICE.methods:
            make = (
                grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )
            request = protocol.message_class(method.input_type.name)
            response = protocol.message_class(method.output_type.name)
            methods[method.name] = make(getattr(self, method.name), request.FromString, response.SerializeToString)
        return grpc.method_handlers_generic_handler(protocol.SERVICE.full_name, methods)

    async def Generate(self, message: Any, context: Any) -> None:
        await self._answer(text_request, message, context)

    async def Chat(self, message: Any, context: Any) -> None:
        await self._answer(partial(chat_request, settings=self._frontend.chat_settings), message, context)

    async def Status(self, message: Any, context: Any) -> Any:
        return status(self._frontend)

    async def _answer(
        self, read: Callable[[Any, EngineClient], tuple[Request, MakeParser]], message: Any, context: Any
    ) -> None:
        async with refusing(context):
            with self._frontend.call(context.peer(), message.ByteSize(), caller_of(self._access, context)) as call:
                request, make_parser = await call.run(partial(read, message, call.engine))
                parsers: dict[int, ReplyParser] = defaultdict(make_parser)
                # A cancelled call or a missed deadline cancels this task. Leaving the stream aborts the request.
                async with aclosing(call.pieces(request)) as pieces:
                    async for piece in pieces:
                        reply = parsers[piece.index].feed(piece.text, last=piece.finish_reason is not None)
                        await call.send(context.write(to_piece(piece, reply)), [piece])
