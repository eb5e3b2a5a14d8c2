"""Decides which control tokens are ordinary text in which parts of a conversation."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.control_tokens import ControlTokens, Hider
from enfilade.runtime.errors import InvalidRequest

_T = TypeVar("_T")
_TRIAL_ANSWER = "What the assistant said."
_TRIAL = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _TRIAL_ANSWER}]


class Guard:
    """For a tokenizer and a Jinja template. With no template, for DeepSeek-V4's format."""

    def __init__(self, hf: Any, template: str) -> None:
        self.tokens = tokens = ControlTokens(hf, template)
        trial = _render_trial(hf, template) if template else "".join(markers.DEEPSEEK_TURNS)
        turn_tokens = set(tokens.hide.pattern.findall(trial)) - set(markers.ANSWER_TOKENS)
        self._hide_turns = Hider(turn_tokens | {hf.eos_token} & tokens.ids.keys())

        after_answer = tokens.hide.pattern.match(trial.partition(_TRIAL_ANSWER)[2].lstrip())
        self.end_of_turn = tokens.ids[after_answer[0]] if after_answer and after_answer[0] in turn_tokens else None
        """The token with which the template ends the assistant's turn."""

    def messages(self, messages: Any) -> Any:
        """What is malformed is left for the format to refuse."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._message(message) if isinstance(message, Mapping) else message for message in messages]

    def _message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        role = message.get("role")
        if role in ("system", "developer"):  # The application's own text, which may show the model its markup.
            return message
        if role != "assistant":
            return {**self.tokens.hide(message), "role": role}
        # The model may have repeated a user's text. Its reasoning and calls stay markup, but it can end no turn.
        calls = message.get("tool_calls")
        if isinstance(calls, list | tuple):
            message = {**message, "tool_calls": list(map(self._call, calls))}
        return self._hide_turns(message)

    def _call(self, call: Any) -> Any:
        """JSON has other ways to spell a token, such as \\u003c for its bracket. Other arguments stay as typed."""
        parsed = _with_parsed_arguments(call)
        hidden = self.tokens.hide(parsed)
        return hidden if hidden != parsed else self.tokens.hide(call)


def write_hidden(write: Callable[[_T], str], hidden: _T, given: _T) -> str:
    """The prompt that `write` makes of hidden texts. If they are refused, the error quotes the given ones."""
    try:
        return write(hidden)
    except InvalidRequest:
        write(given)
        raise


def _with_parsed_arguments(call: Any) -> Any:
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        function = call.get("function", call) if isinstance(call, Mapping) else call
        if isinstance(arguments := json.loads(function["arguments"]), dict):
            parsed = {**function, "arguments": arguments}
            return parsed if function is call else {**call, "function": parsed}
    return call


def _render_trial(hf: Any, template: str) -> str:
    try:
        return hf.apply_chat_template(_TRIAL, chat_template=template, tokenize=False)
    except Exception:  # The real conversation may have what it wants, or will get its own error.
        return ""
