"""What an OpenAI request means in DeepSeek-V4's format."""

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.prompt import render
from enfilade.runtime.chat.texts import Texts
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
_check = Checks(InvalidRequest)


def write_prompt(conversation: Conversation, texts: Texts) -> str:
    messages, options = list(conversation.messages), conversation.template_kwargs
    if len(messages) > 1 and messages[0].get("role") == "developer" and messages[1].get("role") == "user":
        messages[0] = {**messages[0], "role": "system"}  # OpenAI's meaning. DeepSeek's own would drop it.
    if conversation.continue_final_message:
        if messages[-1].get("role") != "assistant":
            raise InvalidRequest("continue_final_message needs the last message to be the assistant's")
        messages[-1] = {**messages[-1], "wo_eos": True}
    effort = conversation.reasoning_effort or options.get("reasoning_effort") or "low"
    thinking = bool(conversation.wants_thinking())
    text = render(
        messages,
        texts,
        tools=conversation.tools.declared,
        response_format=conversation.response_format,
        thinking=thinking,
        keep_reasoning=not _check.switch("chat_template_kwargs.drop_thinking", options.get("drop_thinking", True)),
        reasoning_effort=_EFFORTS[_check.choice("reasoning_effort", effort, _EFFORTS)],
    )
    if conversation.add_generation_prompt or conversation.continue_final_message:
        return text
    return text.removesuffix(markers.ASSISTANT + (markers.THINK if thinking else markers.THINK_END))
