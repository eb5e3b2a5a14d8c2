"""What an OpenAI request means in DeepSeek-V4's format."""

from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.deepseek.markers import ASSISTANT
from enfilade.runtime.chat.deepseek.prompt import render
from enfilade.runtime.chat.deepseek.texts import Texts
from enfilade.runtime.chat.markers import THINK, THINK_END
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}
"""DeepSeek's level for each of OpenAI's."""
_check = Checks(InvalidRequest)


def write_prompt(conversation: Conversation, texts: Texts) -> str:
    thinking = bool(conversation.wants_thinking())
    drop_thinking = conversation.template_kwargs.get("drop_thinking", True)
    text = render(
        _messages(conversation),
        texts,
        tools=conversation.tools.declared,
        response_format=conversation.response_format,
        thinking=thinking,
        keep_reasoning=not _check.switch("chat_template_kwargs.drop_thinking", drop_thinking),
        reasoning_effort=_effort(conversation),
        openai_roles=not conversation.verbatim,
    )
    if conversation.add_generation_prompt or conversation.continue_final_message:
        return text
    return text.removesuffix(ASSISTANT + (THINK if thinking else THINK_END))


def _messages(conversation: Conversation) -> list[Mapping[str, Any]]:
    messages = list(conversation.messages)
    if conversation.continue_final_message:
        if messages[-1].get("role") != "assistant":
            raise InvalidRequest("continue_final_message needs the last message to be the assistant's")
        messages[-1] = {**messages[-1], "wo_eos": True}
    return messages


def _effort(conversation: Conversation) -> str | None:
    if conversation.verbatim:
        return conversation.reasoning_effort
    effort = conversation.reasoning_effort or conversation.template_kwargs.get("reasoning_effort") or "low"
    return _EFFORTS[_check.choice("reasoning_effort", effort, _EFFORTS)]
