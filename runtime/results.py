"""What comes out of the engine."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from enfilade.runtime.errors import EnfiladeError


class TokenLogprobs(NamedTuple):
    token_id: int
    logprob: float | None
    """None for the prompt's first token."""
    top: dict[int, float]
    """The likeliest tokens at its position, best first."""


def json_logprob(logprob: float | None) -> float | None:
    """JSON has no infinity, so -9999 is the least. NaN is null: it must not pass for a token that is unlikely."""
    return None if logprob is None or math.isnan(logprob) else max(-9999.0, logprob)


@dataclass(slots=True)
class Output:
    """One answer, or in a stream what one round added to it."""

    request_id: str
    index: int
    """Which of the request's `n` answers this is."""
    prompt_tokens: int
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    token_ids: list[int] = field(default_factory=list)
    """A stop id is the last of these, and is not in the text."""
    text: str = ""
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    """In a stream, only the first piece has these."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    finish_reason: str | None = None
    """"stop", "length", "abort" or "error". In a stream, only the last piece has one."""
    stop_reason: int | str | None = None
    """The stop id or string that was met."""
    error: EnfiladeError | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def cumulative_logprob(self) -> float | None:
        """The sum of its tokens' logprobs. As in vLLM, it is None unless the request asks for `logprobs`."""
        return None if self.logprobs is None else sum(entry.logprob or 0.0 for entry in self.logprobs)

    @property
    def num_cached_tokens(self) -> int:
        """vLLM's name."""
        return self.cached_tokens

    def extend(self, piece: "Output") -> None:
        """Append the next piece of the same answer."""
        self.token_ids += piece.token_ids
        self.text += piece.text
        if piece.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += piece.logprobs
        self.prompt_logprobs = self.prompt_logprobs or piece.prompt_logprobs
        self.draft_tokens += piece.draft_tokens
        self.accepted_tokens += piece.accepted_tokens
        self.cached_tokens = piece.cached_tokens
        self.finish_reason = piece.finish_reason
        self.stop_reason = piece.stop_reason
        self.error = piece.error


@dataclass(slots=True)
class Result(Output):
    """A prompt's first answer, with all `n` of them in `outputs`."""

    prompt: str | None = None
    """None if it was given as ids."""
    prompt_token_ids: list[int] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)


@dataclass(slots=True)
class PositionCounts:
    """How many drafts were verified, and how many accepted, at each position of a round."""

    verified: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)

    def add(self, verified: int, accepted: int) -> None:
        """Count one round."""
        for position in range(verified):
            if position == len(self.verified):
                self.accepted.append(0)
                self.verified.append(0)
            self.verified[position] += 1
            self.accepted[position] += position < accepted

    def shares(self) -> list[float]:
        return [accepted / verified for verified, accepted in zip(self.verified, self.accepted, strict=True)]
