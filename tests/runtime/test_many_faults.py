"""A hundred seeded faults of mixed kinds, in one engine's life."""

import contextlib
import os
import queue
import random
import signal

import pytest

from enfilade import LLM
from enfilade.runtime.driver import watchdog
from tests.probes import ORACLE, PROBE
from tests.runtime.outages import eight_requests
from tests.waiting import eventually

FAULTS = 100
KINDS = {"kill": 5, "raise": 4, "kill two": 2, "kill the spare too": 2, "kill again": 2, "freeze": 1, "hang": 1}
"""With how often each is drawn."""


def kill(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def strike(engine, kind, rank, other):
    pids = [status.pid for status in engine.rank_status()]
    if kind in ("raise", "hang"):
        engine.ranks.cast("throw" if kind == "raise" else "hang", rank)
        return
    for pid in {"kill two": [pids[other]], "kill the spare too": engine.ranks.spare_pids()}.get(kind, []):
        kill(pid)
    kill(pids[rank], signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)


def streams_through(engine, requests, draw):
    """The pieces of the requests. The fault comes from the engine's own thread, so the streams are open then."""
    (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
    rank, other = draw.sample(range(4), 2)
    moment, restarts = draw.randint(1, 20), engine.restarts
    pieces, ended = [], queue.SimpleQueue()

    def sink(piece):
        pieces.append(piece)
        if len(pieces) == moment:
            strike(engine, kind, rank, other)
        if piece.finish_reason:
            ended.put(engine.restarts)

    engine.submit(requests, sink)
    if kind == "kill again":
        eventually(lambda: engine.restarts > restarts)
        kill(engine.rank_status()[other].pid)
    assert max(ended.get(timeout=600) for _ in requests) > restarts, kind
    print(kind, rank, engine.restarts, flush=True)
    return pieces


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_no_token_is_lost_or_repeated(tiny_qwen3, plain, spares, monkeypatch):
    monkeypatch.setattr(watchdog, "_SHORTEST_WAIT", 2)
    monkeypatch.setattr(watchdog, "_MARGIN", 1)
    draw, wanted = random.Random(0), plain.run(eight_requests(40))
    requests = eight_requests(40, [result.token_ids for result in wanted])
    with LLM(tiny_qwen3, pp=2, tp=2, device="cpu", max_restarts=10**4, rank_timeout=4, **ORACLE, **PROBE) as llm:
        for fault in range(FAULTS):
            pieces = streams_through(llm.engine, requests, draw)
            for result in wanted:
                own = [piece for piece in pieces if piece.request_id == result.request_id]
                assert [token for piece in own for token in piece.token_ids] == result.token_ids, fault
                assert "".join(piece.text for piece in own) == result.text
                assert [piece.finish_reason for piece in own if piece.finish_reason] == ["length"]
        assert llm.engine.restarts >= FAULTS
