"""Logprobs in their three layouts: that of completions, that of chat, and vLLM's for prompts."""

import codecs
from collections.abc import Sequence
from typing import Any

from enfilade.launch.server.openai.spelling import Spelling
from enfilade.runtime.results import TokenLogprobs, json_logprob


class Columns:
    """The logprobs of one completion, piece by piece. It keeps count of where each token begins in the text."""

    def __init__(self, spelling: Spelling, skip_special: bool) -> None:
        self._spelling = spelling
        self._skipped = spelling.special_ids if skip_special else ()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of(self, entries: Sequence[TokenLogprobs], prompt: Sequence[TokenLogprobs] = (), echo: str = "") -> Any:
        """The `logprobs` object for one piece. With `echo`, the prompt's text, the entries in `prompt` go first."""
        offsets = self._prompt_offsets(prompt, echo) if prompt else []
        for entry in entries:
            offsets.append(self._offset)
            if entry.token_id not in self._skipped:
                self._offset += len(self._decoder.decode(self._spelling.raw(entry.token_id)))
        entries = [*prompt, *entries]
        return {
            "tokens": [self._spelling.text(entry.token_id) for entry in entries],
            "token_logprobs": [json_logprob(entry.logprob) for entry in entries],
            "top_logprobs": list(map(self._top, entries)),
            "text_offset": offsets,
        }

    def _prompt_offsets(self, prompt: Sequence[TokenLogprobs], echo: str) -> list[int]:
        """A tokenizer may have added a special token or a first space, which take no room in the text."""
        offsets = []
        for token, *_ in prompt:
            offsets.append(min(self._offset, len(echo)))
            text = self._decoder.decode(self._spelling.raw(token))
            if not echo.startswith(text, self._offset):
                if token in self._spelling.special_ids:
                    text = ""
                elif self._offset == 0:
                    text = text.removeprefix(" ")
            self._offset += len(text)
        self._decoder.reset()
        self._offset = len(echo)
        return offsets

    def _top(self, entry: TokenLogprobs) -> dict[str, float | None] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float | None] = {}
        for token, logprob in _with_own(entry).items():
            top.setdefault(self._spelling.text(token), json_logprob(logprob))
        return top


def chat_logprobs(entries: Sequence[TokenLogprobs], spelling: Spelling) -> dict[str, Any]:
    def one(token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": spelling.text(token), "logprob": json_logprob(logprob), "bytes": list(spelling.raw(token))}

    content = [one(token, own) | {"top_logprobs": [one(*each) for each in top.items()]} for token, own, top in entries]
    return {"content": content, "refusal": None}


def prompt_logprobs(entries: Sequence[TokenLogprobs], spelling: Spelling) -> list[Any]:
    """vLLM's layout. A token that is not among the top ones has a null `rank`, since the engine does not compute it."""

    def position(entry: TokenLogprobs) -> dict[str, Any]:
        return {
            str(token): {
                "logprob": json_logprob(logprob),
                "rank": rank if token in entry.top else None,
                "decoded_token": spelling.text(token),
            }
            for rank, (token, logprob) in enumerate(_with_own(entry).items(), 1)
        }

    return [None if entry.logprob is None else position(entry) for entry in entries]


def _with_own(entry: TokenLogprobs) -> dict[int, Any]:
    """The top logprobs, and that of the token itself."""
    return entry.top | {entry.token_id: entry.logprob}
