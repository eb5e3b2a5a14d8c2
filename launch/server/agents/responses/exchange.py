"""`/v1/responses`: its response, and the events of its stream."""

import itertools
import time
from typing import Any

from enfilade.launch.server.agents.blocks import Block, Change
from enfilade.launch.server.agents.exchange import TurnExchange, read_chat, server_event
from enfilade.launch.server.agents.fields import parts_of
from enfilade.launch.server.agents.responses.request import ResponsesBody, chat_fields, refuse_stored_state
from enfilade.launch.server.agents.responses.tools import Toolbox, custom_input
from enfilade.launch.server.openai.errors import ContextOverflow, StreamedRefusal, error_response
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.settings import ChatSettings

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded", 503: "server_is_overloaded"}
"""Codex decides by the code whether to try again."""
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseExchange(TurnExchange):
    PREFIX = "resp"

    def __init__(
        self, body: ResponsesBody, value: dict[str, Any], served: ServedModel, settings: ChatSettings | None
    ) -> None:
        refuse_stored_state(value)
        self._toolbox = Toolbox()
        kept_tools = [tool.fields for tool in parts_of("tools", body.tools) if self._toolbox.add(tool)]
        chat = read_chat(value, chat_fields(body, self._toolbox))
        super().__init__(chat, body.model or served.default_name)
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "tools": kept_tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "store": False,
        }
        self._sequence = itertools.count()
        self._sent_items: list[dict[str, Any]] = []
        try:
            self._open_turn(chat, served, settings)
        except ContextOverflow as error:
            if self.stream:  # Codex knows this error only as an event, and answers it by compacting its history.
                raise StreamedRefusal(str(error), self.first_events() + self.error_events(error)) from None
            raise

    def first_events(self) -> str:
        return self._event("created", response=self._response("in_progress", [])) + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress", self._sent_items))

    def last_events(self) -> str:
        response = self._ended(self._sent_items)
        return self._event(response["status"], response=response)

    def error_events(self, error: BaseException) -> str:
        status, body = error_response(error)
        code = body["error"]["code"] or _FAILURE_CODES.get(status, "server_error")
        failure = {"code": code, "message": body["error"]["message"]}
        return self._event("failed", response=self._response("failed", self._sent_items) | {"error": failure})

    def _whole(self) -> dict[str, Any]:
        return self._ended([self._item(block) for block in self._blocks.all if not block.is_cut])

    def _response(self, status: str, output: list[dict[str, Any]]) -> dict[str, Any]:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._head | {"status": status, "output": output} | unset

    def _ended(self, output: list[dict[str, Any]]) -> dict[str, Any]:
        response = self._response("incomplete" if self._is_cut else "completed", output)
        if self._is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._answer_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens.count},
            "total_tokens": self._prompt_tokens + self._answer_tokens,
        }
        return response

    def _item(self, block: Block, empty: bool = False) -> dict[str, Any]:
        """With `empty`, as it is when it opens."""
        status = "incomplete" if block.is_cut else "completed"
        item: dict[str, Any] = {"id": _item_id(block), "status": "in_progress" if empty else status}
        if block.kind != "call":
            item["content"] = [] if empty else [_part(block, block.text)]
            if block.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        origin = self._toolbox.origin(block.name)
        item |= {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.is_custom:
            return item | {"type": "custom_tool_call", "input": "" if empty else custom_input(block.text)}
        return item | {"type": "function_call", "arguments": "" if empty else block.text}

    def _events(self, change: Change) -> str:
        step, block, text = change
        if block.kind == "call" and self._toolbox.origin(block.name).is_custom:
            return self._custom_call(block) if step == "close" and not block.is_cut else ""
        if block.kind == "call":
            if step == "open":
                return self._added(block)
            if step == "grow":
                return self._item_event("function_call_arguments.delta", block, delta=text)
            name = self._toolbox.origin(block.name).name
            whole = self._item_event("function_call_arguments.done", block, name=name, arguments=block.text)
            return whole + self._done(block)
        return self._text_events(change)

    def _text_events(self, change: Change) -> str:
        step, block, text = change
        name = "reasoning_text" if block.kind == "reasoning" else "output_text"
        fields: dict[str, Any] = {"content_index": 0, "logprobs": []} if block.kind == "text" else {"content_index": 0}
        if step == "grow":
            return self._item_event(f"{name}.delta", block, delta=text, **fields)
        if step == "open":
            added = self._added(block)
            return added + self._item_event("content_part.added", block, content_index=0, part=_part(block, ""))
        events = self._item_event(f"{name}.done", block, text=block.text, **fields)
        events += self._item_event("content_part.done", block, content_index=0, part=_part(block, block.text))
        return events + self._done(block)

    def _custom_call(self, block: Block) -> str:
        """It is sent when it ends, since only the whole of the arguments shows what its input is."""
        text = custom_input(block.text)
        events = self._added(block)
        events += self._item_event("custom_tool_call_input.delta", block, delta=text)
        events += self._item_event("custom_tool_call_input.done", block, input=text)
        return events + self._done(block)

    def _added(self, block: Block) -> str:
        return self._event("output_item.added", output_index=len(self._sent_items), item=self._item(block, empty=True))

    def _done(self, block: Block) -> str:
        index = len(self._sent_items)
        self._sent_items.append(self._item(block))
        return self._event("output_item.done", output_index=index, item=self._sent_items[index])

    def _item_event(self, kind: str, block: Block, **fields: Any) -> str:
        return self._event(kind, item_id=_item_id(block), output_index=len(self._sent_items), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return server_event(f"response.{kind}", {"sequence_number": next(self._sequence), **fields})


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
