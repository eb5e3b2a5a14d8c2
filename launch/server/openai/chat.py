"""`/v1/chat/completions`."""

from collections import Counter, defaultdict
from typing import Any

from enfilade.launch.server.limits import MAX_MESSAGES
from enfilade.launch.server.openai.body import check, fields_of
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.exchange import Exchange
from enfilade.launch.server.openai.logprobs import chat_logprobs
from enfilade.launch.server.openai.protocol import ChatBody, ChatPrompt
from enfilade.launch.server.openai.reasoning_tokens import reasoning_counter
from enfilade.launch.server.openai.sampling import sampling_params
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.parser import ReplyParser
from enfilade.runtime.chat.reply import CallPiece
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams


class Chat(Exchange):
    PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: ChatBody, served: ServedModel, settings: ChatSettings | None) -> None:
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        params = sampling_params(body, served, logprobs=body.top_logprobs if body.logprobs else None)
        turn, ids = open_turn(body, served, settings, params)
        ids = served.fit("messages", ids, params, reserves_answer=body.asked_max_tokens is not None)
        super().__init__(body, served, [ids], turn.params(params))
        self._parsers: dict[int, ReplyParser] = defaultdict(turn.parser)
        self._opened_calls: Counter[int] = Counter()  # By choice.
        self._whole_calls: Counter[int] = Counter()
        self._reasoning_tokens = [reasoning_counter(turn, served.tokenizer) for _ in range(params.n)]
        self._shows_reasoning = body.include_reasoning
        self._echo = _assistant_text(body.messages[-1]) if body.echo else ""

    def _usage(self) -> dict[str, Any]:
        reasoning_tokens = sum(each.count for each in self._reasoning_tokens)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    def _about_prompt(self, output: Output) -> dict[str, Any]:
        return self._prompt_fields(0, output)

    def _choice(self, index: int, output: Output, first: bool, whole: bool) -> dict[str, Any]:
        self._reasoning_tokens[index].add(output.token_ids)
        finish = output.finish_reason
        reply = self._parsers[index].feed(output.text, last=finish is not None)
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        if reply.reasoning and self._shows_reasoning:  # vLLM's name, and SGLang's and DeepSeek's.
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if reply.call_pieces:
            message["tool_calls"] = [_call_fields(piece, whole) for piece in reply.call_pieces]
            self._opened_calls[index] = reply.call_pieces[-1].index + 1
            self._whole_calls[index] += len(reply.tool_calls)
        content = self._echo + reply.content if first else reply.content
        if whole:
            message["content"] = content or (None if reply.call_pieces else "")
        elif content or first or not message:
            message["content"] = content
        logprobs = None if self._params.logprobs is None else chat_logprobs(output.logprobs or (), self._spelling)
        if finish == "stop" and self._opened_calls[index]:
            # Clients know from "length" that a call's arguments may be incomplete.
            finish = "tool_calls" if self._whole_calls[index] == self._opened_calls[index] else "length"
        return {"index": index, "message" if whole else "delta": message, "logprobs": logprobs, "finish_reason": finish}


def _call_fields(piece: CallPiece, whole: bool) -> dict[str, Any]:
    """An answer that is parsed at once has one piece for each call."""
    fields: dict[str, Any] = {} if whole else {"index": piece.index}
    if piece.id is None:
        return fields | {"function": {"arguments": piece.arguments}}
    return fields | {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}


def open_turn(
    body: ChatPrompt, served: ServedModel, settings: ChatSettings | None, params: SamplingParams | None
) -> tuple[Turn, list[int]]:
    """The assistant's turn in the body's conversation, and the ids of its prompt."""
    _check_messages(body.messages)
    template_kwargs = fields_of("chat_template_kwargs", body.chat_template_kwargs)
    if body.documents is not None:
        template_kwargs["documents"] = body.documents
    served.check_size("messages", [body.messages, template_kwargs, body.tools, body.response_format])
    with served.token_limit("messages", params) as limit:
        turn = served.tokenizer.open_chat(
            body.messages,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            thinking=body.wants_thinking,
            reasoning_effort=body.reasoning_effort,
            response_format=body.response_format,
            template_kwargs=template_kwargs,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            settings=settings,
            limit=limit,
        )
    leading_ids = _leading_ids(served.tokenizer) if body.add_special_tokens else []
    return turn, leading_ids + turn.ids


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        check.refuse("messages", "a list of one or more objects", messages)
    calls = sum(len(each["tool_calls"]) for each in messages if isinstance(each.get("tool_calls"), list))
    if len(messages) + calls > MAX_MESSAGES:
        raise Refusal(f"a conversation may have {MAX_MESSAGES} messages and tool calls at most", param="messages")


def _leading_ids(tokenizer: Tokenizer) -> list[int]:
    """The special tokens, such as BOS, that the tokenizer puts before any text."""
    with_special = tokenizer.encode("a")
    plain = tokenizer.encode("a", add_special_tokens=False)
    return with_special[: with_special.index(plain[0])]


def _assistant_text(message: dict[str, Any]) -> str:
    if message.get("role") != "assistant":
        return ""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
