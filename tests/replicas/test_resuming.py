"""An answer goes on from its delivered tokens as if nothing had happened, wherever it is cut."""

import logging
import queue
import random
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count

import pytest

from enfilade import Output, Request, SamplingParams
from enfilade.runtime.chat.call_formats import TOOL_PARSERS
from enfilade.runtime.chat.harmony.header import Header
from enfilade.runtime.chat.harmony.turn import HARMONY_TAGS, HarmonyTurn
from enfilade.runtime.chat.parser import Syntax
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import make_seqs
from enfilade.runtime.driver.seeds import Seeds
from enfilade.runtime.errors import GenerationError, PromptTooLong, RankFailure
from enfilade.runtime.replicas import hosted as hosted_module
from enfilade.runtime.replicas import wire
from enfilade.runtime.replicas.flights import Flight
from enfilade.runtime.replicas.host import Host
from enfilade.runtime.replicas.hosted import Brief, HostedEngine, Job
from enfilade.runtime.replicas.identity import Identity
from enfilade.runtime.replicas.wire_requests import pack_request, unpack_request
from tests.invariant.kinds import KINDS
from tests.oracle import random_ids
from tests.replicas.streams import Answers, assert_same, options_for, varied_requests, with_scripts
from tests.runtime.chat_models import function

KEYS = count()


def as_sent(value):
    return wire.unpack(wire.pack(value))


class Pieces(queue.SimpleQueue):
    """Stands for an engine's link."""

    def send(self, kind, *arguments):
        if kind == "turn":
            for piece in as_sent(arguments[2]):
                self.put(piece)


@contextmanager
def hosted_like(engine):
    pieces = Pieces()
    brief = Brief(Identity.of(engine.config), None, {}, logging.INFO, 0)
    with closing(HostedEngine(pieces, brief, Future())) as twin:
        yield twin, pieces


@pytest.fixture(scope="module")
def hosted(alone):
    with hosted_like(alone) as made:
        yield made


def flight_of(engine, request):
    seqs = make_seqs(request, engine.config, engine.capacity.max_model_len, engine.tokenizer)
    Seeds(None).assign(seqs, request.params.seed, request.caller)
    return Flight(request, seqs, print)


def keep_moving(engine, pieces, requests, chance):
    """Returns the answers, and how often they moved. After each piece, its request moves with this chance."""
    placed, found, moves, rng = {}, {}, 0, random.Random(0)

    def move(flight):
        engine.end([answer.key for answer in flight.answers if placed.pop(answer.key, None)], False)
        for answer in flight.answers:
            answer.key = next(KEYS) + 1
            placed[answer.key] = answer
        engine.run([Job(*as_sent(flight.job(engine.capacity.max_model_len)))])

    for request in requests:
        move(flight_of(engine, request))
    while placed:
        written = pieces.get(timeout=120)
        if answer := placed.get(written[0]):
            piece = answer.receive(written)
            key = piece.request_id, piece.index
            assert not (piece.prompt_logprobs and key in found)
            found.setdefault(key, Output(*key, piece.prompt_tokens)).extend(piece)
            if piece.finish_reason:
                answer.flight.answers.remove(placed.pop(answer.key))
            elif rng.random() < chance:
                move(answer.flight)
                moves += 1
    return found, moves


def test_requests_that_move_after_every_few_pieces(alone, hosted):
    engine, pieces = hosted
    requests = varied_requests(alone.tokenizer, 18)
    wanted = Answers(alone, requests).wait()
    assert len({len(wanted["several", index].token_ids) for index in range(4)}) > 1
    assert [wanted[name, 0].stop_reason for name in ("held back", "early stop", "chat")] == ["STOP", "ba", "STOP"]
    found, moves = keep_moving(engine, pieces, with_scripts(requests, wanted), 0.8)
    assert_same(found, wanted)
    assert moves > 100 and sum(answer.accepted_tokens for answer in found.values()) > 20
    assert not any(answer.cached_tokens for answer in found.values()) and engine.stats().prefix_cache_hits == 0


@pytest.mark.full
@pytest.mark.parametrize("name", ["windows", "deltanet", "deepseek unquantised"])
def test_models_with_windows_or_recurrent_state_move_too(tmp_path, name):
    kind = KINDS[name]
    options = options_for(kind.write(tmp_path, False), speculative_config=kind.drafter, **kind.options)
    params = SamplingParams(n=2, seed=5, max_tokens=40, ignore_eos=True, repetition_penalty=1.2, logprobs=1)
    requests = [Request(random_ids(length, length), params, str(length)) for length in (3, 30, 140)]
    with closing(Engine(options)) as alone, hosted_like(alone) as (engine, pieces):
        found, moves = keep_moving(engine, pieces, requests, 0.1)
        assert_same(found, Answers(alone, requests).wait())
    assert moves > 10


def test_an_answer_that_no_engine_holds_ends_with_the_text_that_was_held_back(alone):
    (answer,) = flight_of(alone, Request([1], SamplingParams(stop="STOP"))).answers
    answer.tokens = alone.tokenizer.encode("a ST", False)
    piece = answer.last_piece(None, alone.tokenizer)
    assert (piece.text, piece.finish_reason, piece.token_ids, piece.prompt_tokens) == ("ST", "abort", [], 1)


def test_a_request_that_the_engine_cannot_take_fails_alone(hosted):
    engine, pieces = hosted
    good, bad = (flight_of(engine, Request([1], SamplingParams(max_tokens=1))) for _ in range(2))
    good.answers[0].key, bad.answers[0].key = -1, -2
    engine.run([bad.job(1), good.job(2)])
    ends = {}
    while len(ends) < 2:
        if (written := pieces.get(timeout=120))[0] < 0:
            ends[written[0]] = wire.read_piece(written, "", 0, 1)
    assert ends[-1].error is None and isinstance(ends[-2].error, GenerationError)


def test_a_large_request_holds_up_no_other_and_can_be_aborted_while_it_is_unpacked(hosted, monkeypatch):
    (engine, pieces), small_has_ended = hosted, threading.Event()
    host = Host(pieces, None)
    host._engine = engine

    def unpack_slowly(data):
        assert len(data) < 1000 or small_has_ended.wait(60)
        return unpack_request(data)

    def run(key, params):
        flight = flight_of(engine, Request([1], params))
        flight.answers[0].key = key
        host.on_run(as_sent([flight.job(engine.capacity.max_model_len)]))

    def next_end():
        while True:
            written = pieces.get(timeout=120)
            if written[0] < 0 and (reason := wire.read_piece(written, "", 0, 1).finish_reason):
                return written[0], reason

    monkeypatch.setattr(hosted_module, "unpack_request", unpack_slowly)
    run(-3, SamplingParams(max_tokens=None, allowed_token_ids=[5] * 2**18))
    host.on_end([-3], True)
    run(-4, SamplingParams(max_tokens=1, ignore_eos=True))
    assert next_end() == (-4, "length")
    small_has_ended.set()
    assert next_end() == (-3, "abort")


def sent(alone, request):
    return unpack_request(pack_request(request, flight_of(alone, request).answers[0].seq))


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_every_parser_reaches_the_engine(alone, name):
    tools = Tools.read([function("f", {"a": {"type": "integer", "maximum": 2**70}})], "auto", False)
    turn = alone.tokenizer.open_chat([{"role": "user", "content": "hi"}])
    turn = replace(turn, syntax=replace(turn.syntax, calls=TOOL_PARSERS[name] and TOOL_PARSERS[name](tools)))
    arrived = sent(alone, Request(turn.ids, turn.params(SamplingParams(stop="x")))).params.reply_parser()._syntax
    assert replace(arrived, calls=None) == replace(turn.syntax, calls=None)
    assert type(arrived.calls) is type(turn.syntax.calls)
    assert not arrived.calls or arrived.calls.tools == replace(tools, declared=())


def test_harmonys_parser_reaches_the_engine(alone):
    tools = Tools.read([function("f")], "auto", True)
    syntax = Syntax(may_think=True, tags=HARMONY_TAGS)
    turn = HarmonyTurn([1], syntax, True, False, {}, tools=tools, open_message=Header("reasoning"))
    parser = sent(alone, Request(turn.ids, turn.params(SamplingParams(stop="x")))).params.reply_parser()
    reply = parser.feed("Hm<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}", last=True)
    assert (reply.reasoning, reply.content, [call.name for call in reply.tool_calls]) == ("Hm", "", ["f"])


@pytest.mark.parametrize("error", [RankFailure(3, "died"), PromptTooLong("\ud800 is long")])
def test_an_error_keeps_its_type_and_its_text(error):
    arrived = wire.read_error(as_sent(wire.write_error(error)))
    assert (type(arrived), arrived.args) == (type(error), error.args)


def test_an_unseeded_request_takes_its_seed_along(hosted):
    engine, pieces = hosted
    flight = flight_of(engine, Request([1], SamplingParams(max_tokens=12, ignore_eos=True)))
    (answer,) = flight.answers

    def finish():
        answer.key = next(KEYS) + 1
        engine.run([Job(*as_sent(flight.job(engine.capacity.max_model_len)))])
        while not ((written := pieces.get(timeout=120))[0] == answer.key and answer.receive(written).finished):
            pass
        return answer.tokens

    whole = finish()
    answer.tokens = whole[:5]
    assert answer.seq.params.unseeded and finish() == whole and len(set(whole)) > 2
