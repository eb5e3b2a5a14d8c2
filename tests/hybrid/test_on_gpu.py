"""Qwen3.5 in CUDA graphs, on both routes."""

import pytest
import torch

from enfilade import LLM
from tests import oracle as hf
from tests.hybrid import checks
from tests.probes import ORACLE, PROBE
from tests.runtime.helpers import greedy_params

pytestmark = pytest.mark.gpu
SMALL = {"max_num_seqs": 6, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 64}
SMALL |= {"prefix_checkpoint_bytes": 2**21, "max_model_len": 128}


def test_float32_is_right_with_drafts_and_cuts(hybrid):
    with LLM(hybrid, dtype="float32", **SMALL, **ORACLE, **PROBE) as llm:
        answers = checks.assert_logprobs(llm, hybrid)
        checks.assert_a_cut_round_leaves_a_clean_checkpoint(llm, hybrid, answers[3])
        checks.assert_drafts_change_nothing(llm, answers)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = llm.generate(checks.PROMPTS)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        stats = llm.engine.stats()  # A sync in a checkpoint's copy would fail that copy, and no request.
        assert results[2].cached_tokens and (stats.failed_captures, stats.failed_restores) == (0, 0)


@pytest.mark.parametrize(("kernels", "dtype"), [("triton", "bfloat16"), ("sm70", "float16")])
def test_sixteen_bits_are_about_as_near_to_float32_as_transformers_is(hybrid, kernels, dtype):
    from transformers import AutoModelForCausalLM

    with LLM(hybrid, dtype=dtype, kernels=kernels, **SMALL, **PROBE) as llm:
        results = llm.generate(checks.PROMPTS, greedy_params(30, logprobs=0, prompt_logprobs=0))
    narrow, ours, theirs = AutoModelForCausalLM.from_pretrained(hybrid, dtype=getattr(torch, dtype)), 0, 0
    for prompt, result in zip(checks.PROMPTS, results, strict=True):
        ids = prompt + result.token_ids
        places = range(len(ids) - 1), ids[1:]
        wanted = hf.logprobs(hybrid, ids)[places]
        found = torch.tensor([entry.logprob for entry in (*result.prompt_logprobs[1:], *result.logprobs)])
        ours += (found - wanted).abs().sum()
        theirs += (narrow(torch.tensor([ids])).logits[0].float().log_softmax(-1)[places] - wanted).abs().sum()
    assert ours < 1.5 * theirs
