"""Under TP an engine samples without gathering the vocabulary, and gives one rank's tokens, drafts and logprobs."""

import random
from collections import Counter
from unittest import mock

import pytest

from enfilade import LLM, SamplingParams
from enfilade.kernels import ops
from enfilade.runtime.rank.worker import Worker
from tests.deepseek.tiny import VOCAB_SIZE, write_deepseek
from tests.oracle import random_ids
from tests.runtime.drafters.narrow import VOCABULARY, write_narrow_target
from tests.runtime.drafters.test_exactness import write_pair

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_p": 0.9, "seed": 1, "logprobs": 2},
    {"temperature": 1.5, "top_k": 5, "top_p": 0.8, "frequency_penalty": 0.5, "logit_bias": {3: 2.0}},
    {"temperature": 1.0, "min_p": 0.1, "allowed_token_ids": [1, 2, 3, 5], "logprobs": 1},
    {"temperature": 2.0, "top_k": 300, "top_p": 0.95, "seed": 2},
    {"temperature": 1.0},
]


class CountsSamples(Worker):
    def step(self, message):
        with mock.patch.object(ops, "sample_sharded", wraps=ops.sample_sharded) as sharded:
            super().step(message)
        self.calls = getattr(self, "calls", Counter())
        self.calls.update("target" if call.args[-1] is None else "drafter" for call in sharded.call_args_list)
        self.calls["wide top-k"] += self.round.sampler.always_gathers

    def counted(self):
        return dict(self.calls)


def answers(target, speculative, vocabulary, tp, monkeypatch):
    """The requests end one after another, so the steps shrink until they gather."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    prompts = [random_ids(i, 3, vocabulary) for i in range(14)]
    lengths = [2 if i % 7 == 5 else 6 + i // 2 for i in range(14)]
    params = [SamplingParams(max_tokens=n, ignore_eos=True, **SETTINGS[i % 7]) for i, n in enumerate(lengths)]
    options = {"dtype": "float32", "max_model_len": 48, "max_num_seqs": 16, "show_progress": False}
    options |= {"speculative_config": speculative | {"num_speculative_tokens": 2}, "device": "cpu"}
    with LLM(target, tp=tp, worker_cls=f"{__name__}:CountsSamples", **options) as llm:
        return llm.generate(prompts, params), llm.engine.ranks.call("counted")[-1]


@pytest.mark.parametrize(
    ("kind", "tp"),
    [
        ("dspark", 2),
        *(pytest.param(*case, marks=pytest.mark.full) for case in (("deepseek", 4), ("dflash", 4), ("mtp", 2))),
    ],
)
def test_shards_give_one_ranks_answers(tmp_path_factory, monkeypatch, kind, tp):
    folder, vocabulary = tmp_path_factory.mktemp(kind), VOCABULARY
    if kind == "deepseek":
        target, speculative, vocabulary = write_deepseek(folder, "dspark"), {"method": "dspark"}, VOCAB_SIZE
    else:
        target, speculative = write_pair(kind, write_narrow_target(tmp_path_factory.mktemp("target")), folder)
    wanted, _ = answers(target, speculative, vocabulary, 1, monkeypatch)
    found, calls = answers(target, speculative, vocabulary, tp, monkeypatch)
    assert calls["target"] and calls["drafter"] and bool(calls["wide top-k"]) == (kind == "deepseek")
    assert sum(result.accepted_tokens for result in wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.token_ids, ours.accepted_tokens) == (theirs.token_ids, theirs.accepted_tokens)
        for a, b in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert a.top == pytest.approx(b.top, abs=1e-4) and a.logprob == pytest.approx(b.logprob, abs=1e-4)
