"""Counts the tokens of an answer's reasoning, for its usage."""

import re
from bisect import bisect_right
from collections.abc import Iterable

from enfilade.runtime.chat.harmony.reasoning_tokens import HarmonyReasoningTokens
from enfilade.runtime.chat.harmony.turn import HarmonyTurn
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.chat.turn import Turn


class ReasoningTokens:
    """The tokens between the reasoning's markers. It looks at bytes, since a marker need not be one token."""

    def __init__(self, turn: Turn, tokenizer: Tokenizer) -> None:
        tags = turn.syntax.tags
        self._opening = re.compile(rf"\s*{re.escape(tags.start)}(?:{re.escape(tags.label)})?".encode())
        self._closing = tags.end.encode()
        self._tokenizer = tokenizer
        self._starts_inside = turn.thinking
        self._is_over = not (turn.thinking or turn.syntax.may_think)
        self._text = bytearray()
        """The answer, up to the closing marker."""
        self._token_ends: list[int] = []

    def add(self, token_ids: Iterable[int]) -> None:
        if self._is_over:
            return
        searched = max(0, len(self._text) - len(self._closing))
        for token in token_ids:
            self._text += self._tokenizer.token_bytes[token]
            self._token_ends.append(len(self._text))
        closing = self._text.find(self._closing, searched)
        if closing >= 0:
            del self._text[closing:]
            self._is_over = True

    @property
    def count(self) -> int:
        before_closing = bisect_right(self._token_ends, len(self._text))
        if opening := self._opening.match(self._text):
            return before_closing - bisect_right(self._token_ends, opening.end())
        return before_closing if self._starts_inside else 0


def reasoning_counter(turn: Turn, tokenizer: Tokenizer) -> ReasoningTokens | HarmonyReasoningTokens:
    if isinstance(turn, HarmonyTurn):
        return HarmonyReasoningTokens(turn.thinking, tokenizer.token_bytes)
    return ReasoningTokens(turn, tokenizer)
