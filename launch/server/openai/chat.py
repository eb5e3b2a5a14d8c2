"""`/v1/chat/completions`."""

from collections import Counter, defaultdict
from typing import Any

from enfilade.launch.server.limits import MAX_MESSAGES
from enfilade.launch.server.openai.body import Body, check, fields_of
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.exchange import Exchange
from enfilade.launch.server.openai.logprobs import chat_logprobs
from enfilade.launch.server.openai.sampling import constraint, fit, sampling_params
from enfilade.runtime.chat.reply import Reply
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams


class Chat(Exchange):
    PREFIX, OBJECT, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, settings: ChatSettings | None) -> None:
        requested, top = constraint(body), check.integer("top_logprobs", body.get("top_logprobs", 0), -1)
        if top and not body.switch("logprobs"):
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = top if body.switch("logprobs") else None
        params = sampling_params(body, logprobs=logprobs, structured_outputs=requested)
        turn, ids = open_turn(body, settings, params)
        super().__init__(body, [fit(body, "messages", ids, params)], turn.params(params))
        self._parsers: dict[int, Any] = defaultdict(turn.parser)
        self._calls: Counter[int] = Counter()
        self._shows_reasoning = body.switch("include_reasoning", True)
        self._echo = _assistant_text(body["messages"][-1]) if body.switch("echo") else ""

    def _about_prompt(self, output: Output) -> dict[str, Any]:
        return self._prompt_fields(0, output)

    def _choice(self, index: int, output: Output, first: bool, whole: bool) -> dict[str, Any]:
        finish = output.finish_reason
        reply = self._parsers[index].feed(output.text, last=finish is not None)
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        if reply.reasoning and self._shows_reasoning:  # vLLM's name, and SGLang's and DeepSeek's.
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = self._tool_calls(index, reply, whole)
        content = self._echo + reply.content if first else reply.content
        if whole:
            message["content"] = content or (None if reply.tool_calls else "")
        elif content or first or not message:
            message["content"] = content
        logprobs = None if self._params.logprobs is None else chat_logprobs(output.logprobs or (), self._spelling)
        finish = "tool_calls" if finish == "stop" and self._calls[index] else finish
        return {"index": index, "message" if whole else "delta": message, "logprobs": logprobs, "finish_reason": finish}

    def _tool_calls(self, index: int, reply: Reply, whole: bool) -> list[dict[str, Any]]:
        calls, before = reply.message()["tool_calls"], self._calls[index]
        self._calls[index] += len(calls)
        return calls if whole else [{"index": place} | call for place, call in enumerate(calls, before)]


def open_turn(body: Body, settings: ChatSettings | None, params: SamplingParams | None) -> tuple[Turn, list[int]]:
    """The assistant's turn in the body's conversation, and the ids of its prompt."""
    messages, keywords = body.needed("messages"), fields_of("chat_template_kwargs", body.get("chat_template_kwargs"))
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        check.refuse("messages", "a list of one or more objects", messages)
    calls = (each["tool_calls"] for each in messages if isinstance(each.get("tool_calls"), list))
    if len(messages) + sum(map(len, calls)) > MAX_MESSAGES:
        raise Refusal(f"a conversation may have {MAX_MESSAGES} messages and tool calls at most", param="messages")
    if "documents" in body:
        keywords["documents"] = body["documents"]
    body.check_size("messages", [messages, keywords, body.get("tools"), body.get("response_format")])
    continues = body.switch("continue_final_message")
    with body.token_limit("messages", params) as limit:
        turn = body.tokenizer.open_chat(
            messages,
            tools=body.get("tools"),
            tool_choice=body.get("tool_choice"),
            parallel_tool_calls=body.switch("parallel_tool_calls", True),
            thinking=_thinking(body),
            reasoning_effort=body.get("reasoning_effort"),
            response_format=body.get("response_format"),
            template_kwargs=keywords or None,
            add_generation_prompt=body.switch("add_generation_prompt", not continues),
            continue_final_message=continues,
            settings=settings,
            limit=limit,
        )
    return turn, [*(_leading_ids(body) if body.switch("add_special_tokens") else ()), *turn.ids]


def _leading_ids(body: Body) -> list[int]:
    """What the tokenizer puts before any text."""
    added, plain = body.tokenizer.encode("a"), body.tokenizer.encode("a", add_special_tokens=False)
    return added[: added.index(plain[0])]


def _thinking(body: Body) -> bool | None:
    """DeepSeek's API has `{"type": "enabled"}`, and Qwen's `enable_thinking`."""
    if isinstance(given := body.get("thinking", body.get("enable_thinking")), dict):
        return check.choice("thinking.type", given.get("type"), ("enabled", "disabled")) == "enabled"
    return None if given is None else check.switch("thinking", given)


def _assistant_text(message: dict[str, Any]) -> str:
    content = message.get("content") or "" if message.get("role") == "assistant" else ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
