"""Counts what the engine's thread reports. Only that thread writes, so it takes no lock."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from enfilade.runtime.driver.watching import Times
from enfilade.runtime.results import Output

_STEPS = 1, 1.5, 2, 3, 5, 7.5
_SECONDS = [round(step * 10**power, 6) for power in range(-3, 4) for step in _STEPS]
"""From a millisecond to two hours."""
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Histogram:
    def __init__(self, meaning: str, bounds: Sequence[float]) -> None:
        self.meaning, self.total, self._bounds = meaning, 0.0, bounds
        self._counts = [0] * (len(bounds) + 1)

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, int]]:
        """Each upper bound, and how many values were at most that."""
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts.copy()), strict=True))


class Record:
    """What one replica has done. Each of a request's `n` answers counts as a request."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.histograms: dict[str, Histogram] = {}

        def histogram(name: str, meaning: str) -> Histogram:
            self.histograms[name] = Histogram(meaning, _SECONDS if name.endswith("_seconds") else _TOKENS)
            return self.histograms[name]

        self._first = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._gap = histogram("inter_token_latency_seconds", "Between two rounds of a request.")
        self._per_token = histogram("request_time_per_output_token_seconds", "A request's mean, after its first token.")
        self._whole = histogram("e2e_request_latency_seconds", "From a request's arrival to its end.")
        self._queue = histogram("request_queue_time_seconds", "From a request's arrival to its first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From a request's first step to its first token.")
        self._decode = histogram("request_decode_time_seconds", "From a request's first token to its last.")
        self._prompt = histogram("request_prompt_tokens", "Tokens in the prompt of a request that ended.")
        self._answer = histogram("request_generation_tokens", "Tokens in the answer of a request that ended.")
        self._inference = histogram("request_inference_time_seconds", "From a request's first step to its last token.")
        self._computed = histogram("request_prefill_kv_computed_tokens", "Tokens of a prompt that were not cached.")
        self._max_tokens = histogram("request_params_max_tokens", "The max_tokens of a request that ended.")
        self._n = histogram("request_params_n", "The n of a request, counted once.")
        self._longest = histogram("request_max_num_generation_tokens", "Tokens in the longest of its n answers.")
        self._step = histogram("iteration_tokens_total", "Tokens in a step, drafts included.")

    def add_step(self, tokens: int) -> None:
        self._step.add(tokens)

    def add_piece(self, piece: Output, times: Times) -> None:
        if piece.token_ids:
            if times.previous_token is None:
                self._first.add(times.now - times.arrived)
                self.prompt_tokens += piece.prompt_tokens
                self.cached_tokens += piece.cached_tokens
            else:
                self._gap.add(times.now - times.previous_token)
        if piece.finish_reason:
            self._end(piece, times)
            self.finished[piece.finish_reason] += 1

    def add_request(self, lengths: Sequence[int]) -> None:
        """Count what belongs to a whole request, from the lengths of all its answers."""
        self._n.add(len(lengths))
        self._longest.add(max(lengths))

    def _end(self, piece: Output, times: Times) -> None:
        self._whole.add(times.now - times.arrived)
        self._prompt.add(piece.prompt_tokens)
        self._answer.add(times.tokens)
        if times.max_tokens is not None:
            self._max_tokens.add(times.max_tokens)
        if times.scheduled is None:
            return
        self._queue.add(times.scheduled - times.arrived)
        if times.first_token is None:
            return
        self._prefill.add(times.first_token - times.scheduled)
        last_token = times.now if piece.token_ids or times.previous_token is None else times.previous_token
        self._decode.add(last_token - times.first_token)
        self._inference.add(last_token - times.scheduled)
        self._computed.add(piece.prompt_tokens - piece.cached_tokens)
        if times.tokens > 1:
            self._per_token.add((last_token - times.first_token) / (times.tokens - 1))


class Recorder:
    """A `Watcher`. What happens to a request that moves is counted for the replica that has it at the time."""

    def __init__(self) -> None:
        self._records: dict[int, Record] = {}
        self._ended_answers: dict[tuple[str, str], list[int]] = {}
        """By caller and request, the lengths of the answers that ended while others go on."""

    def of(self, replica: int) -> Record:
        """Safe on any thread."""
        return self._records.get(replica) or self._records.setdefault(replica, Record())

    def on_step(self, tokens: int, replica: int = 0) -> None:
        self.of(replica).add_step(tokens)

    def on_piece(self, piece: Output, times: Times) -> None:
        record = self.of(times.replica)
        record.add_piece(piece, times)
        if piece.finish_reason:
            key = times.caller, piece.request_id
            lengths = self._ended_answers.setdefault(key, [])
            lengths.append(times.tokens)
            if len(lengths) >= times.n:
                record.add_request(self._ended_answers.pop(key))
