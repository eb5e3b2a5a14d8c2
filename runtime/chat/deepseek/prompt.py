"""Writes a conversation in DeepSeek-V4's format, which has no Jinja template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from enfilade.runtime.chat.deepseek import markers
from enfilade.runtime.chat.deepseek.calls import DeepSeekCalls
from enfilade.runtime.chat.deepseek.texts import EFFORTS, Texts
from enfilade.runtime.chat.markers import THINK, THINK_END
from enfilade.runtime.chat.messages import INSTRUCTING, Message, read_messages, read_response_format, read_tools
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

_ASKING = ("user", "developer")
_OPENERS = {"system": "", "user": markers.USER, "developer": markers.USER, "latest_reminder": markers.REMINDER}
_check = Checks(InvalidRequest)


def render(
    messages: Sequence[Mapping[str, Any]],
    texts: Texts,
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    response_format: Mapping[str, Any] | None = None,
    thinking: bool = False,
    keep_reasoning: bool = False,
    reasoning_effort: str | None = None,
    openai_roles: bool = False,
) -> str:
    """The whole prompt, BOS included. The caller has hidden the control tokens in the messages.

    With `openai_roles`, system and developer messages mean what they do in OpenAI's API, and may stand anywhere.
    """
    _check.switch("thinking", thinking)
    _check.switch("keep_reasoning", keep_reasoning)
    effort = "low" if reasoning_effort is None else _check.choice("reasoning_effort", reasoning_effort, EFFORTS)
    read = read_messages(messages)
    turns = list(_turns(_declare(_place_instructions(read) if openai_roles else read, tools, response_format)))

    # The assistant's reasoning is shown from the turn `start` on.
    if not thinking:
        start = len(turns)
    elif keep_reasoning or any(turn.tools for turn in turns):
        start = 0
    else:
        last = max((index for index, turn in enumerate(turns) if turn.role in _ASKING), default=0)
        past = [turn for turn in turns[:last] if turn.role != "developer"]
        turns = past + turns[last:]
        start = len(past)

    pieces = [markers.BOS, texts.effort(effort) if thinking else ""]
    for index, turn in enumerate(turns):
        reasons = index >= start
        pieces += _answer(turn, reasons) if turn.role == "assistant" else _input(turn, texts)
        is_last = index + 1 == len(turns)
        answered = is_last or turns[index + 1].role in ("assistant", "latest_reminder")
        asks = turn.role in _ASKING
        if openai_roles and turn.role == "system":
            asks = is_last or turns[index + 1].role == "assistant"
        if asks and answered:
            pieces += [markers.ASSISTANT, THINK if reasons else THINK_END]
    return "".join(pieces)


def _place_instructions(messages: list[Message]) -> list[Message]:
    """The opening system and developer messages become one system message, and later ones user text where they stand.

    The format has no marker for a later system message, and drops its own `developer` along with old reasoning.
    """
    opening = list(takewhile(lambda message: message.role in INSTRUCTING, messages))
    rest = messages[len(opening) :]
    is_only_request = [each.role for each in opening] == ["developer"] and (not rest or rest[0].role == "assistant")
    if not opening or is_only_request:
        return list(map(_as_user, messages))
    system = Message(
        "system",
        "\n\n".join(each.content for each in opening if each.content),
        tools=tuple(tool for each in opening for tool in each.tools),
        response_format="\n".join(each.response_format for each in opening if each.response_format),
    )
    return [system, *map(_as_user, rest)]


def _as_user(message: Message) -> Message:
    if message.role not in INSTRUCTING:
        return message
    # Only a developer turn has a place for these.
    return replace(message, role="developer" if message.tools or message.response_format else "user")


def _declare(messages: list[Message], tools: Any, response_format: Any) -> list[Message]:
    """A request's tools and response format belong to the opening system message, which is made if there is none."""
    wanted = None if response_format == {"type": "text"} else response_format
    fields: dict[str, Any] = {
        "tools": read_tools("tools", tools),
        "response_format": read_response_format("response_format", wanted),
    }
    given = {name: value for name, value in fields.items() if value}
    if not given:
        return messages
    system, *rest = messages if messages[0].role == "system" else [Message("system"), *messages]
    for name in given:
        if getattr(system, name):
            raise InvalidRequest(f"give either {name} or messages[0].{name}, not both")
    return [replace(system, **given), *rest]


def _turns(messages: list[Message]) -> Iterator[Message]:
    """Each run of user and tool messages becomes one user turn, with the results in the order of their calls."""
    order: dict[str, int] = {}
    for merged, group in groupby(messages, lambda message: message.role in ("user", "tool")):
        run = list(group)
        if merged:
            results = [message for message in run if message.role == "tool"]
            results.sort(key=lambda result: order.get(result.call_id, 0))
            tagged = (markers.RESULT + result.content + markers.RESULT_END for result in results)
            contents = [next(tagged) if message.role == "tool" else message.content for message in run]
            yield Message("user", "\n\n".join(contents))
            continue
        for message in run:
            if message.calls:
                order = {call.id: index for index, call in enumerate(message.calls) if call.id}
            yield message


def _input(turn: Message, texts: Texts) -> list[str]:
    pieces = [_OPENERS[turn.role], turn.content]
    if turn.tools:
        pieces += ["\n\n", texts.tools(turn.tools)]
    if turn.response_format:
        pieces += ["\n\n", texts.response_format(turn.response_format)]
    return pieces


def _answer(turn: Message, reasons: bool) -> list[str]:
    pieces = [turn.reasoning, THINK_END, turn.content] if reasons else [turn.content]
    if turn.calls:
        pieces += ["\n\n", DeepSeekCalls.write(turn.calls)]
    return pieces if turn.unfinished else [*pieces, markers.EOS]
