"""Decides which control tokens are ordinary text in which parts of a conversation."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.control_tokens import ControlTokens, Hider
from enfilade.runtime.chat.deepseek.markers import TURNS as DEEPSEEK_TURNS

_TRIAL_ANSWER = "What the assistant said."
_TRIAL = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _TRIAL_ANSWER}]
_LONGER_TRIAL = [*_TRIAL, _TRIAL[0]]


class Guard:
    """Hides control tokens in messages, for one tokenizer and template. An empty template is DeepSeek-V4's format."""

    def __init__(self, hf: Any, template: str) -> None:
        self.tokens = tokens = ControlTokens(hf, template)
        # A short trial conversation shows which tokens the template opens and ends turns with.
        trial = _render_trial(hf, template, _TRIAL) if template else "".join(DEEPSEEK_TURNS)
        if trial.rstrip().endswith(_TRIAL_ANSWER):  # GLM ends its turn by opening the user's.
            trial = _render_trial(hf, template, _LONGER_TRIAL)
        turn_tokens = set(tokens.hide.pattern.findall(trial)) - set(markers.ANSWER_TOKENS)
        # An answer's text has no special tokens but its markers, so any other that it spells was written as text.
        special = {added.content for added in hf.added_tokens_decoder.values() if added.special}
        others = {hf.eos_token, *special, *markers.CONTROL_TOKENS} & tokens.ids.keys()
        self._hide_turns = Hider(turn_tokens | (others - set(markers.ANSWER_TOKENS)), kept=markers.ANSWER_TOKENS)

        after_answer = trial.partition(_TRIAL_ANSWER)[2].lstrip()
        closer = tokens.hide.pattern.match(after_answer)
        ends = [closer[0]] if closer and closer[0] in turn_tokens else []
        ends += [token for token in markers.RESULT_REQUESTS if token in template and token in tokens.ids]
        self.turn_ends = tuple(tokens.ids[token] for token in ends)
        """The tokens with which the template ends the assistant's turn, or its calls."""

    def messages(self, messages: Any) -> Any:
        """The messages with their control tokens hidden. Malformed ones pass unchanged, for the format to refuse."""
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
        if "tool_responses" in message:  # Gemma 4's template also takes the results here.
            message = {**message, "tool_responses": self.tokens.hide(message["tool_responses"])}
        return self._hide_turns(message)

    def _call(self, call: Any) -> Any:
        """Hide tokens in a call's parsed arguments, since JSON can also spell a token's bracket as \\u003c.

        Arguments that hold no token keep the text that they were given in.
        """
        parsed = _with_parsed_arguments(call)
        hidden = self.tokens.hide(parsed)
        return hidden if hidden != parsed else self.tokens.hide(call)


def _with_parsed_arguments(call: Any) -> Any:
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        function = call.get("function", call) if isinstance(call, Mapping) else call
        arguments = json.loads(function["arguments"])
        if isinstance(arguments, dict):
            parsed = {**function, "arguments": arguments}
            return parsed if function is call else {**call, "function": parsed}
    return call


def _render_trial(hf: Any, template: str, messages: list[dict[str, str]]) -> str:
    try:
        return hf.apply_chat_template(messages, chat_template=template, tokenize=False)
    except Exception:  # The template may still take a real conversation. If not, that request gets the error.
        return ""
