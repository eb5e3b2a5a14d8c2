"""Turns an answer's ids into text as they arrive, without splitting a character."""

import codecs
from collections.abc import Collection, Sequence

from enfilade.runtime.chat.tokenizer import Tokenizer

_CONTEXT = 8
"""If this many of the prompt's last tokens have no text, the answer is decoded as the start of a text."""


class Detokenizer:
    """Only bytes that may yet form a character wait for the next token."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._starts_text = all(token in skipped for token in prompt[-_CONTEXT:])

    def push(self, token: int) -> str:
        if token in self.skipped:
            return ""
        data = self._tokenizer.token_bytes[token]
        if self._starts_text and data:
            self._starts_text = False
            if data.startswith(b" "):  # SentencePiece drops the space that it puts before a text.
                alone = self._tokenizer.decode([token])
                kept = len(alone) - len(alone.lstrip(" "))
                data = b" " * kept + data.lstrip(b" ")
        return self._utf8.decode(data)

    def flush(self) -> str:
        """What is left when the answer ends inside a character."""
        return self._utf8.decode(b"", final=True)
