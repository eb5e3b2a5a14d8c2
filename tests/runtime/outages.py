"""Eight open streams with drafts, through a fault. It imports no pytest fixture, so a driver on any host can run it."""

import time

from enfilade import Request, SamplingParams
from tests.oracle import random_ids
from tests.runtime.helpers import Stream
from tests.waiting import eventually

NOTICED_WITHIN = 10


def eight_requests(length, scripts=None):
    """Greedy and seeded in turn, with penalties, whose counts a rank must rebuild too."""
    sampled = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.4, "logprobs": 1}
    params = [
        SamplingParams(seed=i, max_tokens=length, ignore_eos=True, **(sampled if i % 2 else {"temperature": 0}))
        for i in range(8)
    ]
    return [
        Request(random_ids(i, 5 + 4 * i), params[i], str(i), script=scripts[i] if scripts else ()) for i in range(8)
    ]


def through_fault(llm, wanted, fault):
    """`wanted` are the undisturbed results. Returns the trouble, and the seconds until it was noticed and was over."""
    engine, restarts = llm.engine, llm.engine.restarts
    stream = Stream(llm, *eight_requests(len(wanted[0].token_ids), [result.token_ids for result in wanted]))
    while len({piece.request_id for piece in stream.seen if piece.draft_tokens}) < 8:
        stream.next()
    began = time.monotonic()
    fault()
    eventually(lambda: engine.trouble, 60)
    noticed, trouble, open_then = time.monotonic() - began, str(engine.trouble), engine.stats()
    eventually(lambda: not engine.trouble or engine.failure, 400)
    tokens = engine.stats().generated_tokens
    eventually(lambda: engine.stats().generated_tokens > tokens or engine.failure, 120)
    resumed = time.monotonic() - began

    assert (engine.failure, engine.restarts, open_then.running + open_then.waiting) == (None, restarts + 1, 8)
    for result in wanted:
        pieces = [piece for piece in stream.drain() if piece.request_id == result.request_id]
        assert [token for piece in pieces for token in piece.token_ids] == result.token_ids
        assert "".join(piece.text for piece in pieces) == result.text
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length"]
        assert sum(len(piece.logprobs or ()) for piece in pieces) == len(result.logprobs or ())
    assert sum(piece.accepted_tokens for piece in stream.seen[-40:]) > 0
    print(f"{trouble}: noticed after {noticed:.1f} s, resumed after {resumed:.1f} s")
    return trouble, noticed, resumed
