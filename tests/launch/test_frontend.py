"""Readers that stall, and draining."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as pb

from enfilade import Client, Output, QueueFull, Request, Unavailable
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.limits import Limits
from enfilade.runtime.driver.streams import Backlog, stream_request
from tests.launch import clients
from tests.launch.clients import NOT_SERVING, attached, refusal, split
from tests.waiting import eventually

# A connection of its own with a small window, so that a reader that stops is felt after a few pieces.
NARROW = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024), ("grpc.use_local_subchannel_pool", 1)
WORDY = {"logprobs": 20, "ignore_eos": True}


def limited(engine, **limits):
    return attached(engine, frontend=Frontend(Limits(patience=0.2, **limits)))


def test_a_stalled_reader_is_dropped_and_others_go_on(engine):
    with limited(engine, unread_bytes=2**16) as server, closing(clients.Client(server.address, NARROW)) as client:
        stalled, backlog = client.start([1], **WORDY), server.frontend.backlog
        eventually(lambda: backlog.dropped == 1 and engine.stats().running == 0)
        assert backlog.size == 0 and client.complete([1], max_tokens=8, **WORDY).completion_tokens == 8
        code, details = refusal(lambda: list(stalled))
        assert code == StatusCode.RESOURCE_EXHAUSTED and "read too slowly" in details


def test_a_reader_that_pauses_within_the_limit_loses_nothing(engine):
    with limited(engine) as server, closing(clients.Client(server.address, NARROW)) as client:
        paused = client.start([1], max_tokens=40, **WORDY)
        eventually(lambda: server.frontend.backlog.size and engine.stats().running == 0)
        chunks, (complete,) = split(paused)
        assert [token for chunk in chunks for token in chunk.token_ids] == complete.output_ids
        assert complete.completion_tokens == 40 and server.frontend.backlog.size == 0


@pytest.mark.parametrize("limit", ["stalled_bytes_per_peer", "stalled_bytes"])
def test_streams_that_finish_and_are_never_read_are_bounded(engine, limit):
    with limited(engine, **{limit: 2**19}) as server, closing(clients.Client(server.address, NARROW)) as hoarder:
        calls, frontend = [], server.frontend

        def refused():
            calls.append(call := hoarder.start([1] * 16, max_tokens=1, prompt_logprobs=20))
            eventually(lambda: call.done() or len(frontend.sending) == len(calls))
            return call.done()

        eventually(refused)
        assert calls[-1].code() == StatusCode.RESOURCE_EXHAUSTED and "not read" in calls[-1].details()
        assert engine.stats().running == 0
        with Client(server.address) as other:
            if limit == "stalled_bytes":
                with pytest.raises(QueueFull):
                    other.generate("a", max_tokens=1)
            else:
                assert other.generate("a", max_tokens=1).token_ids
        for call in calls:
            call.cancel()
        eventually(lambda: frontend.open_calls == frontend.backlog.size == 0)
        assert hoarder.complete([1], max_tokens=1).output_ids


def test_the_backlog_drops_those_that_hold_most_though_they_have_finished():
    class Instant:
        def submit(self, requests, sink):
            for _ in requests[0].prompt:
                sink(Output("id", 0, 1, text="a" * 600))
            sink(Output("id", 0, 1, finish_reason="stop"))

        def abort(self, *_, caller):
            pass

    async def main():
        backlog, streams = Backlog(30_000, patience=0), {}
        for length in (5, 20, 10):
            streams[length] = stream_request(Instant(), Request([1] * length), backlog)
            await anext(streams[length])
            await asyncio.sleep(0.06)
        quick = stream_request(Instant(), Request([]), backlog)
        assert len([piece async for piece in quick]) == 1 and backlog.dropped == 1
        with pytest.raises(QueueFull, match="too slowly"):
            await anext(streams.pop(20))
        assert [len([piece async for piece in stream]) for stream in streams.values()] == [5, 10]
        assert backlog.size == 0 and not backlog.streams

    asyncio.run(main())


def test_calls_that_the_engine_has_not_seen_yet_are_bounded(engine):
    frontend = Frontend(Limits(spare_calls=1))
    frontend.attach(engine)
    with ExitStack() as calls, pytest.raises(QueueFull):
        for _ in range(34):
            calls.enter_context(frontend.call("peer", 0))
    assert frontend.open_calls == 0


def test_draining_refuses_new_calls_and_waits_for_open_ones(engine):
    with attached(engine) as server, closing(clients.Client(server.address)) as raw, ThreadPoolExecutor(1) as pool:
        call = raw.endless(request_id="open")
        assert not server.frontend.drain(0)
        drained = pool.submit(server.frontend.drain, 120)
        assert raw.status() == NOT_SERVING and not raw.stub.HealthCheck(pb.HealthCheckRequest()).healthy
        assert refusal(lambda: raw.complete([1]))[0] == refusal(raw.load)[0] == StatusCode.UNAVAILABLE
        with Client(server.address) as client, pytest.raises(Unavailable, match="shutting down"):
            assert client.status()["state"] == "draining"
            client.generate("a")
        assert next(call).chunk.token_ids and not drained.done()
        raw.stub.Abort(pb.AbortRequest(request_ids=["open"]))
        assert split(call)[1][0].finish_reason == "abort" and drained.result()
