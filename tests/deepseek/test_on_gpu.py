"""The tiny models on a card, through Triton, CUDA graphs and NCCL."""

import json

import pytest
import torch

from enfilade import LLM, Request, SamplingParams
from tests.checkpoints import write_tiny
from tests.deepseek.checks import (
    EXACT,
    assert_agrees_with_transformers,
    assert_greedy,
    assert_proposes_as_the_equations,
)
from tests.deepseek.tiny import write_deepseek
from tests.oracle import random_ids
from tests.probes import CYCLE, ORACLE
from tests.runtime.helpers import greedy_params, ids_of

pytestmark = pytest.mark.gpu
SMALL = {"max_num_batched_tokens": 100, "num_gpu_blocks_override": 40, "prefix_checkpoint_bytes": 2**24, **EXACT}
HEADS = pytest.mark.parametrize(("release", "method"), [("first_release", "mtp"), ("second_release", "dspark")])


def test_graphs_agree_with_transformers_with_drafts_across_both_boundaries(first_release):
    with LLM(first_release, **SMALL, **ORACLE) as llm:
        assert_agrees_with_transformers(llm, first_release)
        prompts = [random_ids(i, 120 - 9 * i) for i in range(5)]
        plain = llm.run([Request(prompt, greedy_params(30), speculate=False) for prompt in prompts])
        llm.engine.ranks.call("wrong_from", CYCLE)
        results = llm.run(
            [Request(p, greedy_params(30), script=r.token_ids) for p, r in zip(prompts, plain, strict=True)]
        )
    assert ids_of(results) == ids_of(plain)
    assert all(0 < result.accepted_tokens < result.draft_tokens for result in results)
    assert_greedy(first_release, prompts[0], results[0])


def test_packed_weights_agree_with_the_cpu(tmp_path):
    folder, prompt = write_deepseek(tmp_path, packed=True), random_ids(0, 250)
    found = []
    for device in ("cuda", "cpu"):
        with LLM(folder, device=device, **SMALL) as llm:
            result = llm.generate([prompt], greedy_params(16, logprobs=0, prompt_logprobs=0))[0]
        found.append([entry.logprob for entry in result.prompt_logprobs[1:] + result.logprobs])
    assert found[0] == pytest.approx(found[1], abs=1e-3)


@HEADS
def test_the_heads_propose_as_the_equations_and_the_same_in_graphs(request, release, method, tmp_path):
    folder, traces = request.getfixturevalue(release), [tmp_path / "eager", tmp_path / "graphs"]
    speculative = {"method": method, "num_speculative_tokens": 4}
    for trace in traces:
        eager = trace.name == "eager"
        with LLM(folder, speculative_config=speculative, enforce_eager=eager, trace_rounds=trace, **SMALL) as llm:
            llm.run([Request(random_ids(i, 120 + i), greedy_params(12), request_id=str(i)) for i in range(3)])
            drafts = sorted(
                (line["request_id"], line["drafts"]) for line in map(json.loads, trace.read_text().splitlines())
            )
            if eager:
                wanted = drafts
                assert assert_proposes_as_the_equations(llm, folder) == {4}
    assert drafts == wanted and len(drafts) > 20


@pytest.mark.parametrize(("dtype", "head"), [("bfloat16", "dspark"), ("float16", "mtp")])
def test_everything_packed_is_repeatable_and_never_waits_for_the_device(tmp_path, dtype, head):
    folder = write_deepseek(tmp_path, head, packed=True)
    options = SMALL | {"dtype": dtype, "kv_cache_dtype": "auto", "enable_prefix_caching": False}
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=5)
    with LLM(folder, speculative_config={"method": head, "num_speculative_tokens": 3}, **options) as llm:
        runs = []
        for batch in (1, 8, 3, 1):
            llm.engine.ranks.call("poison")
            torch.cuda.set_sync_debug_mode("error")
            try:
                runs.append(llm.generate([random_ids(i, 120 - 4 * i) for i in range(batch)], params))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert not any(llm.engine.ranks.call("spare_row_is_written"))
    assert runs[0][0].logprobs == runs[3][0].logprobs
    assert all(len(result.token_ids) == 20 for run in runs for result in run)


def test_pp2_tp2_ep2_with_dspark_over_nccl(second_release):
    speculative = {"method": "dspark", "num_speculative_tokens": 5}
    options = SMALL | {"max_num_seqs": 2, "share_gpus": True, "rank_timeout": 60}
    with LLM(second_release, pp=2, tp=2, ep=2, speculative_config=speculative, **options) as llm:
        assert_agrees_with_transformers(llm, second_release)


def test_qwen3_moe_agrees_with_transformers(tmp_path):
    experts = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 28, "norm_topk_prob": True}
    folder = write_tiny(tmp_path, "qwen3_moe", tokenizer=False, num_hidden_layers=2, **experts)
    with LLM(folder, **SMALL) as llm:
        assert_agrees_with_transformers(llm, folder)
