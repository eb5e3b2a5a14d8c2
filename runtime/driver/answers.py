"""Makes a sequence's confirmed tokens into the pieces that its caller sees. Stop strings are found here."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.driver.detokenizer import Detokenizer
from enfilade.runtime.driver.guides import Guide
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.driver.stops import Stops
from enfilade.runtime.driver.trace import RoundTrace
from enfilade.runtime.driver.watching import Times
from enfilade.runtime.errors import EnfiladeError, GenerationError
from enfilade.runtime.results import Output, TokenLogprobs

Sink = Callable[[Output], object]
"""Receives a request's pieces, on the engine's thread. It must not block."""


class Answer:
    """One of a request's `n` answers. A piece is the `Output` that one step adds to it."""

    def __init__(
        self,
        request: Request,
        index: int,
        seq: Seq,
        tokenizer: Tokenizer | None,
        sink: Sink,
        *,
        guide: Guide | None = None,
    ) -> None:
        self.request_id = request.request_id
        self.seq = seq
        self.sink = sink
        self.guide = guide
        self.index = index
        self._params = request.params
        self._num_tokens = 0
        self.caller = request.caller
        self.replica = 0
        self._tokenizer = tokenizer
        self._stops = Stops(request.params)
        self._arrived = time.monotonic()
        self._first_token: float | None = None
        self._last_token: float | None = None
        self._detokenizer = None
        if tokenizer and (request.params.detokenize or request.params.stop):
            special = tokenizer.unparsed_ids if request.params.keep_markers else tokenizer.special_ids
            skipped = special if request.params.skip_special_tokens else ()
            self._detokenizer = Detokenizer(tokenizer, () if request.params.starts_text else seq.tokens, skipped)

    def resume(self, tokens: list[int]) -> None:
        """Go on after tokens that another engine has delivered, and hold back the text that it was holding back."""
        seq = self.seq
        if self._detokenizer:
            self._add_text(Output(self.request_id, self.index, 0, token_ids=tokens), self._detokenizer)
        self._num_tokens = len(tokens)
        seq.tokens = seq.tokens + tokens  # A new list, since the request's answers share their prompt.
        seq.page_keys = []
        seq.prompt_logprobs = None
        if seq.budget:
            for token in tokens:
                seq.budget.advance(token)

    def advance(self, progress: Progress) -> Output:
        """The piece for one round. Tokens after a stop string are dropped, with their logprobs."""
        seq, piece = self.seq, self._piece()
        for position, (score, *_) in enumerate(seq.prompt_scores, 1):
            if math.isnan(score):
                piece.finish_reason = "error"
                piece.error = _not_finite(position)
                return piece
        piece.token_ids = progress.tokens
        piece.finish_reason = progress.finish
        if progress.finish == "stop":
            piece.stop_reason = progress.tokens[-1]
        if self._detokenizer:
            self._add_text(piece, self._detokenizer)
        if piece.finish_reason == "error":
            failure = self.guide.failure if self.guide else None
            piece.error = failure or _not_finite(len(seq.tokens), ", or no token is allowed there")
        if progress.scores is not None:
            piece.logprobs = _logprobs(piece.token_ids, progress.scores)
        if self._num_tokens == 0 and self._params.prompt_logprobs is not None:
            piece.prompt_logprobs = [TokenLogprobs(seq.tokens[0], None, {})]
            piece.prompt_logprobs += _logprobs(seq.tokens[1:], seq.prompt_scores)
            seq.prompt_scores = []
        self._num_tokens += len(piece.token_ids)
        if progress.drafts:
            piece.draft_tokens = len(progress.drafts)
            piece.accepted_tokens = min(len(piece.token_ids), progress.accepted)
        return piece

    def times(self, piece: Output, now: float) -> Times:
        """The answer's times as of this piece. Call it once for each, since it notes when tokens came."""
        previous = self._last_token
        if piece.token_ids:
            self._first_token = self._first_token or now
            self._last_token = now
        request = self._params.n, self._params.max_tokens, self.caller, self.replica
        return Times(self._arrived, self.seq.scheduled_at, self._first_token, previous, now, self._num_tokens, *request)

    def trace(self, progress: Progress, trace: RoundTrace) -> None:
        if progress.drafts is not None:
            anchor = len(self.seq.tokens) - len(progress.tokens) - 1
            index = self.index if self._params.n > 1 else None
            trace.write(self.request_id, index, anchor, progress.drafts, progress.accepted)

    def end(self, error: EnfiladeError | None) -> Output:
        """The last piece of an answer that was aborted, or whose engine failed."""
        piece = self._piece()
        piece.finish_reason = "error" if error else "abort"
        piece.error = error
        if self._detokenizer and self._params.detokenize:
            piece.text, _ = self._stops.push(self._detokenizer.flush(), may_stop=False, last=True)
        return piece

    def _piece(self) -> Output:
        return Output(self.request_id, self.index, self.seq.params.prompt_length, self.seq.cached_tokens or 0)

    def _add_text(self, piece: Output, detokenizer: Detokenizer) -> None:
        """Detokenise the piece's tokens, and end it at the first stop string."""
        hide_last = piece.finish_reason == "stop" and not self._params.include_stop_str_in_output
        visible = piece.token_ids[:-1] if hide_last else piece.token_ids
        for count, token in enumerate(visible, 1):
            may_stop = self._num_tokens + count > self._params.min_tokens
            if self._stops and self._tokenizer and token in detokenizer.skipped:
                shown, stop = self._stops.push_special(self._tokenizer.token_bytes[token].decode(), may_stop)
            else:
                shown, stop = self._stops.push(detokenizer.push(token), may_stop)
            piece.text += shown
            if stop is not None:
                piece.token_ids = piece.token_ids[:count]
                piece.finish_reason = "stop"
                piece.stop_reason = stop
                break
        else:
            if piece.finish_reason:
                may_stop = self._num_tokens + len(piece.token_ids) > self._params.min_tokens
                shown, stop = self._stops.push(detokenizer.flush(), may_stop, last=True)
                piece.text += shown
                if stop is not None and piece.finish_reason != "error":
                    piece.finish_reason = "stop"
                    piece.stop_reason = stop
        if not self._params.detokenize:
            piece.text = ""


def _not_finite(position: int, otherwise: str = "") -> GenerationError:
    return GenerationError(
        f"the model's logits at position {position} are not finite{otherwise}; "
        "in float16, try bfloat16 or float32, which need Ampere or later"
    )


def _logprobs(tokens: Sequence[int], scores: list[Any]) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token, own, dict(zip(ids, values, strict=True)))
        for token, (own, ids, values) in zip(tokens, scores, strict=False)
    ]
