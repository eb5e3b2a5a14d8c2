"""The engine on a card: Triton kernels, CUDA graphs and NCCL, against transformers and against one rank."""

import os

import pytest
import torch

from enfilade import LLM, Request, SamplingParams
from enfilade.parallel.ray.cluster import connected_address
from enfilade.parallel.ray.local_ray import connect_ray
from tests import oracle as hf
from tests.checkpoints import write_tiny
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.helpers import assert_same_logprobs, greedy_params, ids_of, with_oracle
from tests.waiting import eventually

pytestmark = pytest.mark.gpu
SMALL = {"dtype": "float32", "max_num_seqs": 12, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 40}
PROMPTS = [hf.random_ids(seed, length) for seed, length in enumerate((1, 15, 16, 17, 200, 60, 33, 2, 90))]
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=2, head_dim=64, tokenizer=False)


@pytest.fixture(scope="module")
def one_rank(model):
    with LLM(model, **SMALL, **ORACLE, **PROBE) as llm:
        yield llm


def mixed_params():
    settings = [{"temperature": 0} if i % 2 else SAMPLED for i in range(len(PROMPTS))]
    return [
        SamplingParams(seed=i, max_tokens=20 + 3 * i, ignore_eos=True, logprobs=3, **own)
        for i, own in enumerate(settings)
    ]


def test_graphs_give_transformers_ids_as_batches_grow_and_shrink(model, one_rank):
    wanted = [hf.greedy(model, prompt, 12 + 3 * i, eos_token_id=None) for i, prompt in enumerate(PROMPTS)]
    one_rank.engine.ranks.call("wrong_from", CYCLE)
    alone = []
    for batch, speculate in ((1, True), (8, True), (3, False), (9, False), (9, True), (1, True)):
        one_rank.engine.reset_prefix_cache()
        one_rank.engine.ranks.call("poison")
        requests = [
            Request(prompt, greedy_params(len(ids), logprobs=5), script=ids, speculate=speculate)
            for prompt, ids in zip(PROMPTS[:batch], wanted, strict=False)
        ]
        results = one_rank.run(requests)
        assert ids_of(results) == wanted[:batch]
        assert any(result.accepted_tokens for result in results) == speculate
        alone += [results[0].logprobs] * (batch == 1)
    assert alone[0] == alone[1]


def test_seeded_ids_are_those_of_the_cpu(model, one_rank):
    with LLM(model, device="cpu", show_progress=False) as cpu:
        wanted, requests = with_oracle(cpu, PROMPTS, mixed_params())
    assert ids_of(one_rank.run(requests)) == ids_of(wanted)


def test_no_step_waits_for_the_device(one_rank):
    requests = [Request(prompt, params) for prompt, params in zip(PROMPTS, mixed_params(), strict=True)]
    requests.append(Request(PROMPTS[4], SamplingParams(prompt_logprobs=2, logit_bias={3: 1.0})))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = one_rank.run(requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.finish_reason in ("length", "stop") for result in results)


def test_on_a_cluster_the_cards_are_asked_about_and_one_rank_is_an_actor(model, one_rank):
    connect_ray()
    with LLM(model, ray_address=connected_address(), **SMALL, **PROBE) as llm:
        assert ids_of(llm.generate(PROMPTS, greedy_params(9))) == ids_of(one_rank.generate(PROMPTS, greedy_params(9)))
        (status,) = llm.engine.rank_status()
        assert status.device.startswith("cuda:") and status.pid != os.getpid()
        eventually(lambda: llm.engine.rank_status()[0].step_seconds > 0, 30)


def test_pp2_tp2_with_drafts_over_nccl_agrees_with_one_rank(model, one_rank):
    wanted, requests = with_oracle(one_rank, PROMPTS, mixed_params())
    with LLM(model, pp=2, tp=2, share_gpus=True, **SMALL, **ORACLE, **PROBE) as llm:
        results = llm.run(requests)
    assert ids_of(results) == ids_of(wanted)
    assert 0 < sum(r.accepted_tokens for r in results) < sum(r.draft_tokens for r in results)
    for result, alone in zip(results, wanted, strict=True):
        assert_same_logprobs(result.logprobs, alone.logprobs, tolerance=1e-3)
