"""Arranges a conversation's messages as gpt-oss's template needs them.

The template shows only the first call of a message, gives each result the name of the call before it, and refuses
a call that has both reasoning and content.
"""

from collections import deque

from enfilade.runtime.chat.harmony.markers import COMMENTARY, NEXT_MESSAGE
from enfilade.runtime.chat.instructions import Shaped


def arrange(messages: list[Shaped]) -> list[Shaped]:
    """Give each call a message of its own, and put its result before the next call."""
    runs: list[list[Shaped]] = [[]]  # Each but the first is a call, and all that follows it until the next.
    runs_by_id: dict[str, list[Shaped]] = {}
    unanswered: deque[list[Shaped]] = deque()  # Of the latest message with calls, for results that name no call.
    for message in messages:
        if message["role"] == "tool":
            while unanswered and len(unanswered[0]) > 1:
                unanswered.popleft()
            in_order = unanswered[0] if unanswered else runs[-1]
            runs_by_id.pop(str(message.get("tool_call_id")), in_order).append(message)
        elif message["role"] != "assistant":
            runs[-1].append(message)
        elif "tool_calls" in message:
            unanswered = deque([single] for single in _single_calls(message))
            runs += unanswered
            for call, run in reversed(list(zip(message["tool_calls"], unanswered, strict=True))):
                if call.get("id"):  # Of calls that share an id, the first gets it, and the others go by order.
                    runs_by_id[str(call["id"])] = run
        else:
            runs[-1].append(_with_thinking({"role": "assistant", "content": message["content"]}, _reasoning(message)))
    return [message for run in runs for message in run]


def _single_calls(message: Shaped) -> list[Shaped]:
    singles = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in message["tool_calls"]]
    reasoning, content = _reasoning(message), message["content"]
    if reasoning and content:
        # The template writes this as one message. With these markers it is the two that the model wrote.
        reasoning += NEXT_MESSAGE + COMMENTARY + content
    else:
        singles[0]["content"] = content
    return [_with_thinking(singles[0], reasoning), *singles[1:]]


def _reasoning(message: Shaped) -> str:
    """`thinking` is the template's own name for it."""
    thinking = message.get("thinking")
    return message.get("reasoning") or (thinking if isinstance(thinking, str) else "")


def _with_thinking(message: Shaped, reasoning: str) -> Shaped:
    return message | {"thinking": reasoning} if reasoning else message
