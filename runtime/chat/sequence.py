"""Fits the sequence of messages that an agent sends to a template that would refuse it, or lose a part of it.

Each message is changed by what stands before it or right after it. So a later prompt still starts with an earlier one.
"""

from itertools import pairwise

from enfilade.runtime.chat.instructions import Shaped, joined, text_of
from enfilade.runtime.chat.traits import Traits

_ACKNOWLEDGEMENT = {"role": "assistant", "content": "Understood."}
_REASONING = ("reasoning", "reasoning_content")


def fit_sequence(messages: list[Shaped], traits: Traits) -> list[Shaped]:
    fitted: list[Shaped] = []
    for message in messages:
        last = fitted[-1] if fitted else {"role": ""}
        if message["role"] == "tool":
            message = _fit_result(message, last, traits)
        roles = last["role"], message["role"]
        if traits.awaits_answer and roles == ("tool", "user"):
            fitted.append(_ACKNOWLEDGEMENT)
        elif traits.alternates and roles in (("user",) * 2, ("assistant",) * 2) and "tool_calls" not in last:
            message = fitted.pop() | message | {"content": joined([last, message])}
        fitted.append(message)
    return _with_text_before_calls(fitted) if traits.misplaces_text else fitted


def result_as_text(result: Shaped) -> str:
    return f"The call returned: {text_of(result)}"


def _fit_result(result: Shaped, last: Shaped, traits: Traits) -> Shaped:
    follows_calls = last["role"] == "tool" or "tool_calls" in last
    if traits.drops_stray_results and not follows_calls:
        return {"role": "user", "content": result_as_text(result)}
    return result if traits.takes_data else result | {"content": text_of(result)}


def _with_text_before_calls(messages: list[Shaped]) -> list[Shaped]:
    """Gemma 4's template would write that text after the results, end the turn there, and open no other."""
    split = []
    for message, following in pairwise(messages):
        if following["role"] == "tool" and "tool_calls" in message and text_of(message).strip():
            split.append({name: value for name, value in message.items() if name != "tool_calls"})
            split.append({name: value for name, value in message.items() if name not in _REASONING} | {"content": ""})
        else:
            split.append(message)
    return [*split, messages[-1]]
