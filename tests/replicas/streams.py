"""Requests with every kind of state that must follow a stream, and what became of them."""

import queue
from dataclasses import replace

from enfilade import Output, Request, SamplingParams
from enfilade.runtime.config.options import EngineOptions
from tests.checkpoints import EOS
from tests.oracle import random_ids
from tests.probes import ORACLE
from tests.runtime.chat_models import function
from tests.runtime.helpers import assert_same_logprobs, greedy_params

OPEN, CLOSE = EOS + 1, EOS + 2
_CALL = "<tool_call>\n<function=f>\n<parameter=a>\nSTOP\n</parameter>\n</function>\n</tool_call>"


def options_for(model, **options):
    usual = {"device": "cpu", "dtype": "float32", "show_progress": False, **ORACLE}
    return EngineOptions.from_keywords(model, **usual | options)


def varied_requests(tokenizer, length):
    """Most answers are about `length` tokens long."""

    def params(**settings):
        return SamplingParams(**{"max_tokens": length, "ignore_eos": True, "seed": 5, "temperature": 0.9} | settings)

    def recited(text, given, prompt=(7, 8)):
        return Request(prompt, replace(given, max_tokens=300), script=tokenizer.encode(text, False), forced=True)

    half, tools = length // 2, [function("f", {"a": {"type": "string", "maximum": 2**70}})]
    turn = tokenizer.open_chat([{"role": "user", "content": "hi"}], tools=tools)
    kinds = {
        "greedy": Request(random_ids(0, 40), params(temperature=0)),
        "penalties": Request(
            random_ids(1, 9), params(frequency_penalty=1.5, presence_penalty=-1.0, repetition_penalty=1.3)
        ),
        "logprobs": Request("Some text", params(logprobs=2, prompt_logprobs=1, seed=2**64 - 1)),
        "min_tokens": Request([3], params(min_tokens=length - 2, logit_bias={EOS: 50}, ignore_eos=False)),
        "allowed": Request([4], params(allowed_token_ids=[70, 71, 72], truncate_prompt_tokens=1)),
        "several": Request([5], params(n=4, stop_token_ids=range(1 + 450 // length))),
        "grammar": Request([6], params(structured_outputs={"regex": f"([a-c][0-9]é){{{length}}}"})),
        "budget": Request([5, OPEN], params(thinking_token_budget=half + 3, logit_bias={CLOSE: -100})),
        "held back": recited("日本STO" * (length // 9) + "STOP!", params(stop=["STOP", "\ud800"])),
        "early stop": recited("ab" * length, params(stop="ba", min_tokens=length - 1)),
        "chat": recited(f"{'STOP' * (half // 4)}</think>\n\n{_CALL}a STOP", turn.params(params(stop="STOP")), turn.ids),
    }
    return [replace(request, request_id=name) for name, request in kinds.items()]


def with_scripts(requests, wanted):
    """So that the oracle drafter has something to propose."""
    return [each if each.forced else replace(each, script=wanted[each.request_id, 0].token_ids) for each in requests]


def sixteen_streams(engine):
    """Requests with drafts, and their undisturbed answers."""
    requests = varied_requests(engine.tokenizer, 200)
    requests += [Request([number], greedy_params(200), str(number)) for number in range(2)]
    wanted = Answers(engine, requests).wait()
    assert len(wanted) == 16
    return with_scripts(requests, wanted), wanted


def all_serve(engines):
    return all(replica.state == "serving" for replica in engines.replica_status())


class Seen(list):
    """A watcher that keeps each piece with its times."""

    def on_step(self, tokens, replica):
        pass

    def on_piece(self, piece, times):
        self.append((piece, times))


class Answers(dict):
    """By request id and index. `on_piece` is called with this after each piece, on the engine's thread."""

    def __init__(self, engine, requests, on_piece=None):
        self.pieces = []
        self._open = sum(request.params.n for request in requests)
        self._ended = queue.SimpleQueue()
        self._on_piece = on_piece
        engine.submit(requests, self._put)

    def _put(self, piece):
        self.pieces.append(piece)
        key = piece.request_id, piece.index
        self.setdefault(key, Output(*key, piece.prompt_tokens)).extend(piece)
        if self._on_piece:
            self._on_piece(self)
        if piece.finish_reason:
            self._ended.put(piece)

    def wait(self):
        while self._open:
            self._ended.get(timeout=300)
            self._open -= 1
        assert sum(piece.finished for piece in self.pieces) == len(self)
        return self


def once(condition, action):
    """An `on_piece` that acts the first time that the answers meet a condition."""
    done = []

    def on_piece(answers):
        if not done and condition(answers):
            done.append(action())

    return on_piece


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for key, theirs in wanted.items():
        ours = found[key]
        for field in ("token_ids", "text", "finish_reason", "stop_reason", "prompt_tokens", "error"):
            assert getattr(ours, field) == getattr(theirs, field), (key, field)
        assert_same_logprobs(ours.logprobs or [], theirs.logprobs or [])
        assert_same_logprobs((ours.prompt_logprobs or [])[1:], (theirs.prompt_logprobs or [])[1:])
