"""Under TP an engine samples without gathering the vocabulary, and gives one rank's tokens, drafts and logprobs."""

import random
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest

from enfilade import LLM, SamplingParams
from enfilade.kernels import ops
from enfilade.runtime.rank.worker import Worker
from enfilade.runtime.steps import Step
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
SMALL = {"dtype": "float32", "max_model_len": 48, "max_num_batched_tokens": 128, "show_progress": False}
SMALL |= {"num_gpu_blocks_override": 256, "prefix_checkpoint_bytes": 2**24, "kv_cache_dtype": "unquantized"}
KINDS = ["dspark", "dflash", "dflash2", "eagle3", "draft_model", "mtp", "deepseek-dspark", "deepseek-mtp"]


class CountsSamples(Worker):
    """Counts the calls of `sample_sharded` in steps. On a GPU, those of a graph are made as it is captured."""

    @contextmanager
    def counting(self):
        with mock.patch.object(ops, "sample_sharded", wraps=ops.sample_sharded) as sharded:
            yield
        self.calls.update("target" if call.args[-1] is None else "drafter" for call in sharded.call_args_list)

    def start(self, *args, **options):
        self.calls = Counter()
        with self.counting():
            return super().start(*args, **options)

    def step(self, message):
        with self.counting():
            super().step(message)
        self.calls["wide top-k"] += self.round.sampler.always_gathers

    def counted(self):
        return dict(self.calls)


class CountsGathers(Worker):
    """Notes the bytes of every gather's result, in the steps that verify 64 requests' drafts."""

    rounds = ()

    def step(self, message):
        gather, sizes, step = self.mesh.all_gather, [], Step(*message)

        def counted(x):
            result = gather(x)
            sizes.append(result.nbytes)
            return result

        with mock.patch.object(self.mesh, "all_gather", counted):
            super().step(message)
        if (len(step.rounds), step.width) == (64, 6):
            self.rounds += (sizes,)

    def gathered(self):
        return self.rounds


def write_models(kind, tmp_path_factory):
    """The target, a speculative config and the vocabulary's size."""
    folder, head = tmp_path_factory.mktemp(kind), kind.removeprefix("deepseek-")
    if head != kind:
        return write_deepseek(folder, head), {"method": head}, VOCAB_SIZE
    return *write_pair(kind, write_narrow_target(tmp_path_factory.mktemp("target")), folder), VOCABULARY


def answers(target, speculative, vocabulary, monkeypatch, **options):
    """The requests end one after another, so the steps shrink until they gather."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    prompts = [random_ids(i, 3, vocabulary) for i in range(14)]
    lengths = [3 if i % 7 == 5 else 6 + i // 2 for i in range(14)]
    params = [SamplingParams(max_tokens=n, ignore_eos=True, **SETTINGS[i % 7]) for i, n in enumerate(lengths)]
    options |= {"speculative_config": speculative | {"num_speculative_tokens": 2}, "max_num_seqs": 16}
    with LLM(target, worker_cls=f"{__name__}:CountsSamples", **SMALL, **options) as llm:
        return llm.generate(prompts, params), llm.engine.ranks.call("counted")[-1]


def assert_one_ranks_answers(kind, tp, device, tmp_path_factory, monkeypatch):
    models = write_models(kind, tmp_path_factory)
    wanted, _ = answers(*models, monkeypatch, device=device)
    found, calls = answers(*models, monkeypatch, device=device, tp=tp, share_gpus=True, rank_timeout=120)
    assert calls["target"] and bool(calls["wide top-k"]) == kind.startswith("deepseek")
    assert kind in ("dflash2", "eagle3") or calls["drafter"]
    assert sum(result.accepted_tokens for result in wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.token_ids, ours.accepted_tokens) == (theirs.token_ids, theirs.accepted_tokens)
        for a, b in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert a.top == pytest.approx(b.top, abs=1e-4) and a.logprob == pytest.approx(b.logprob, abs=1e-4)


@pytest.mark.parametrize("kind", [KINDS[0], *(pytest.param(kind, marks=pytest.mark.full) for kind in KINDS[1:])])
def test_shards_give_one_ranks_answers(tmp_path_factory, monkeypatch, kind):
    assert_one_ranks_answers(kind, 4 if kind == "dflash" else 2, "cpu", tmp_path_factory, monkeypatch)


@pytest.mark.full
def test_grammars_penalties_and_processed_logprobs_are_one_ranks_at_pp2_tp2(tiny_qwen3):
    kinds = [
        {"structured_outputs": {"regex": "(ab|[x-z]{2}|[0-9]é)+"}, "top_p": 0.8},
        {"structured_outputs": {"regex": "[a-c]{30}"}, "top_k": 2, "repetition_penalty": 1.3},
        {"presence_penalty": -2.0, "min_tokens": 8, "stop_token_ids": list(range(100, 200)), "min_p": 0.2},
    ]
    params = [SamplingParams(max_tokens=10 + i, seed=i, logprobs=i % 2, **kinds[i % 3]) for i in range(15)]
    options = {"device": "cpu", "logprobs_mode": "processed_logprobs", "max_num_seqs": 16, "rank_timeout": 120}
    options |= {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
    prompts = [f"abcabc {i} abcab" for i in range(15)]
    with LLM(tiny_qwen3, **SMALL, **options) as llm:
        wanted = llm.generate(prompts, params)
    with LLM(tiny_qwen3, pp=2, tp=2, worker_cls=f"{__name__}:CountsSamples", **SMALL, **options) as llm:
        found = llm.generate(prompts, params)
        assert llm.engine.ranks.call("counted")[-1]["target"]
    assert sum(result.accepted_tokens for result in wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.token_ids == theirs.token_ids
        for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert a.top == pytest.approx(b.top, abs=1e-4) and a.logprob == pytest.approx(b.logprob, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dspark", "draft_model", "deepseek-dspark"])
def test_shards_on_one_gpu_give_one_ranks_answers_in_graphs(tmp_path_factory, monkeypatch, kind):
    assert_one_ranks_answers(kind, 2, "cuda", tmp_path_factory, monkeypatch)


@pytest.mark.full
def test_a_dspark_round_of_64_requests_moves_at_most_two_percent_of_its_logits(tmp_path):
    """With DeepSeek-V4's vocabulary and five drafts, at TP 4. Nothing else in such a step is gathered."""
    layers = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0, "dspark_target_layer_ids": [0]}
    target = write_deepseek(tmp_path, "dspark", vocab_size=129280, **layers)
    options = SMALL | {"max_num_seqs": 64, "max_num_batched_tokens": 384, "device": "cpu", "rank_timeout": 600}
    options |= {"speculative_config": {"method": "dspark", "num_speculative_tokens": 5}, "enforce_eager": True}
    params = SamplingParams(temperature=0.7, top_p=0.9, max_tokens=3, ignore_eos=True)
    with LLM(target, tp=4, worker_cls=f"{__name__}:CountsGathers", **options) as llm:
        results = llm.generate([[i, i + 1] for i in range(64)], params)
        rounds = llm.engine.ranks.call("gathered")[0]
    assert rounds and all(len(result.token_ids) == 3 for result in results)
    for sizes in rounds:
        assert len(sizes) == 25 and sum(sizes) <= 0.02 * 347 * 2**20
