"""Qwen3.5's MTP head in CUDA graphs, against the CPU path, whose proposals are checked against the oracle."""

import json

import pytest
import torch

from enfilade import LLM, SamplingParams
from tests.hybrid.mtp import MTP, write_with_head
from tests.oracle import random_ids
from tests.probes import PROBE
from tests.runtime.drafters.test_on_gpu import PARAMS, PROMPTS, SMALL

pytestmark = pytest.mark.gpu


def start(folder, trace, **options):
    options = {"dtype": "float32", "show_progress": False} | SMALL | PROBE | options
    return LLM(folder, speculative_config=MTP, trace_rounds=trace, **options)


def rounds_of(llm, trace, prompts, params):
    """Each request's ids, and the position and the drafts of each of its rounds."""
    results = llm.generate(prompts, params)
    lines = [json.loads(line) for line in trace.read_text().splitlines()]
    return [
        (
            result.token_ids,
            [(line["position"], line["drafts"]) for line in lines if line["request_id"] == result.request_id],
        )
        for result in results
    ]


@pytest.mark.parametrize("experts", [False, True])
def test_proposals_in_graphs_are_the_cpus(tmp_path, experts):
    folder, trace = write_with_head(tmp_path / "model", experts=experts), tmp_path / "trace"
    with start(folder, trace, device="cpu") as cpu:
        wanted = rounds_of(cpu, trace, PROMPTS, PARAMS)
        assert cpu.engine.stats().accepted_tokens > 0
    trace.unlink()
    with start(folder, trace) as llm:
        for batch in 1, 9, 3:
            llm.engine.reset_prefix_cache()
            llm.engine.ranks.call("poison")
            assert rounds_of(llm, trace, PROMPTS[:batch], PARAMS[:batch]) == wanted[:batch]
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert rounds_of(llm, trace, PROMPTS, PARAMS) == wanted
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert llm.engine.stats().prefix_cache_hits > 0


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float16", "kernels": "sm70"}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}],
    ids=["sm70", "fp8-cache"],
)
def test_in_sixteen_bits_most_first_drafts_are_those_of_float32(tmp_path, options):
    """By chance one in 301 would be."""
    folder, prompts, firsts = write_with_head(tmp_path / "model"), [random_ids(seed, 30) for seed in range(48)], []
    for trace, chosen in (tmp_path / "cpu", {"device": "cpu"}), (tmp_path / "gpu", options):
        with start(folder, trace, **chosen) as llm:
            found = rounds_of(llm, trace, prompts, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
            firsts.append([(ids[0], rounds[0]) for ids, rounds in found])
    assert sum(ours == theirs for ours, theirs in zip(*firsts, strict=True)) >= 30
