"""Counts the tokens of an answer's reasoning, for its usage."""

import re
from bisect import bisect_right
from collections.abc import Iterable

from enfilade.runtime.chat.markers import THINK, THINK_END
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.chat.turn import Turn

_OPENING = re.compile(rb"\s*" + re.escape(THINK.encode()))
_CLOSING = THINK_END.encode()


class ReasoningTokens:
    """The tokens between the reasoning's markers. It looks at bytes, since a marker need not be one token."""

    def __init__(self, turn: Turn, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._starts_inside = turn.thinking
        self._is_over = not (turn.thinking or turn.syntax.may_think)
        self._text = bytearray()
        """The answer, up to the closing marker."""
        self._token_ends: list[int] = []

    def add(self, token_ids: Iterable[int]) -> None:
        if self._is_over:
            return
        searched = max(0, len(self._text) - len(_CLOSING))
        for token in token_ids:
            self._text += self._tokenizer.token_bytes[token]
            self._token_ends.append(len(self._text))
        closing = self._text.find(_CLOSING, searched)
        if closing >= 0:
            del self._text[closing:]
            self._is_over = True

    @property
    def count(self) -> int:
        before_closing = bisect_right(self._token_ends, len(self._text))
        if opening := _OPENING.match(self._text):
            return before_closing - bisect_right(self._token_ends, opening.end())
        return before_closing if self._starts_inside else 0
