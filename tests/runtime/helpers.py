"""Ways to run requests that several test files share."""

import queue

import pytest

from enfilade import Request, SamplingParams


def greedy_params(max_tokens, **settings):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | settings)


def with_oracle(plain, prompts, params):
    """Plain's results, and the same requests with Plain's answers as their scripts."""
    params = params if isinstance(params, list) else [params] * len(prompts)
    wanted = [plain.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    return wanted, [Request(p, own, script=w.token_ids) for p, own, w in zip(prompts, params, wanted, strict=True)]


def ids_of(results):
    return [result.token_ids for result in results]


def assert_same_logprobs(found, wanted, tolerance=1e-4):
    assert [entry.token_id for entry in found] == [entry.token_id for entry in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=tolerance)
        assert list(ours.top.values()) == pytest.approx(list(theirs.top.values()), abs=tolerance)


class Stream:
    """The pieces of some requests, as they come."""

    def __init__(self, llm, *requests):
        self._pieces, self._open = queue.SimpleQueue(), sum(request.params.n for request in requests)
        self.seen = []
        llm.engine.submit(requests, self._pieces.put)

    def next(self):
        self.seen.append(self._pieces.get(timeout=120))
        self._open -= self.seen[-1].finish_reason is not None
        return self.seen[-1]

    def drain(self):
        while self._open:
            self.next()
        return self.seen

    def token_ids(self):
        return [token for piece in self.drain() for token in piece.token_ids]
