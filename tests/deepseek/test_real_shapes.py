"""Random weights at the published shapes, on a card."""

import gc
import json
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch

from enfilade import LLM, Request
from enfilade.kernels import ops, reference
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.plan.gpus import GpuSpec
from enfilade.launch.tools.plan.layouts import make_plan
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.hardware import has_fp8_cores
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.capacity import fit
from enfilade.runtime.rank import worker
from enfilade.runtime.rank.inputs import prepare_inputs
from enfilade.runtime.steps import Admission, Chunk, RowParams
from tests.deepseek.checks import scores_of
from tests.deepseek.tiny import write_config
from tests.oracle import random_ids
from tests.probes import ORACLE, PROBE
from tests.runtime.helpers import greedy_params

pytestmark = pytest.mark.gpu
FLASH = SHAPES / "deepseek-v4-flash-0731"
CHOOSES_FROM, PROMPT, ANSWER = 2051, 2670, 40


@pytest.fixture
def logprobs(tmp_path, monkeypatch):
    """Of four layers, one of each kind, at the positions where the indexer chooses. Rounds of drafts cross 2,688."""
    layers = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1, "n_routed_experts": 64}
    folder = write_config(tmp_path, json.loads((FLASH / "config.json").read_text()) | layers)
    sizes = {"max_model_len": 4096, "max_num_seqs": 1, "max_num_batched_tokens": 1500, "num_gpu_blocks_override": 32}
    prompt, answer = random_ids(0, PROMPT, 129_280), random_ids(1, ANSWER, 129_280)

    def run(dtype, cache, kernels="auto", fp8_activations=False, **patches):
        options = {"dtype": dtype, "kv_cache_dtype": cache, "kernels": kernels, "enforce_eager": bool(patches)}
        options |= sizes | ORACLE | PROBE | {"fp8_activations": fp8_activations}
        with monkeypatch.context() as patch:
            for name, value in patches.items():
                patch.setattr(ops, name, value)
            if patches:
                patch.setattr(worker.Worker, "_warm_up", lambda *_: None)
            with LLM(folder, load_format="dummy", enable_prefix_caching=False, **options) as llm:
                params = greedy_params(ANSWER, logprobs=0, prompt_logprobs=0)
                result = llm.run([Request(prompt, params, script=answer, forced=True)])[0]
        assert 0 < result.accepted_tokens < result.draft_tokens
        return scores_of(result)[CHOOSES_FROM:]

    return run


def test_float32_layers_agree_with_the_reference_route(logprobs):
    """A near tie among experts or entries may fall either way, so one position in twenty may differ."""
    choose = ops.indexer_topk

    def choose_the_worst(q, weights, *rest):
        return choose(q, -weights, *rest)

    wanted = logprobs("float32", "unquantized", _backend=lambda _: reference)
    errors = (logprobs("float32", "unquantized") - wanted).abs()
    planted = (logprobs("float32", "unquantized", indexer_topk=choose_the_worst) - wanted).abs()
    print(f"median {errors.median():.2e}, largest {errors.max():.2e}, with a planted fault {planted.median():.2e}")
    assert max(errors.quantile(0.95), errors[-ANSWER:].quantile(0.95)) < 1e-3 < planted.median()


@pytest.mark.parametrize(("dtype", "kernels"), [("bfloat16", "triton"), ("float16", "sm70")])
def test_packed_layers_are_as_near_float32_as_the_reference_route_is(logprobs, dtype, kernels):
    truth = logprobs("float32", "auto", _backend=lambda _: reference)
    theirs = (logprobs(dtype, "auto", _backend=lambda _: reference) - truth).abs()
    ours = (logprobs(dtype, "auto", kernels) - truth).abs()
    print(f"median error {ours.median():.4f}, in rounds {ours[-ANSWER:].median():.4f}; reference {theirs.median():.4f}")
    assert ours.median() < 1.25 * theirs.median() < 0.1
    assert ours[-ANSWER:].median() < 2 * theirs.median()


def test_fp8_activations_add_no_more_error_than_in_the_reference_backend(logprobs):
    if not has_fp8_cores(torch.cuda.get_device_capability()):
        pytest.skip("needs Ada or Hopper")
    truth = logprobs("float32", "auto", _backend=lambda _: reference)
    theirs = (logprobs("bfloat16", "auto", fp8_activations=True, _backend=lambda _: reference) - truth).abs()
    ours = (logprobs("bfloat16", "auto", fp8_activations=True) - truth).abs()
    print(f"median error {ours.median():.4f}; reference {theirs.median():.4f}")
    assert 0.8 * theirs.median() < ours.median() < 1.25 * theirs.median()


def test_a_shard_allocates_what_the_plan_says_and_a_32k_prefill_fits(monkeypatch):
    """Each stage of PP 2 x TP 4 in turn, within the share of this card that a V100 would give it."""
    drafter = {"method": "dspark", "num_speculative_tokens": 5}
    total = torch.cuda.get_device_properties(0).total_memory
    layout = {"pp": 2, "tp": 4, "gpu_memory_utilization": 0.9 * 31.7 * 2**30 / total, "speculative_config": drafter}
    options = EngineOptions.from_keywords(FLASH, load_format="dummy", share_gpus=True, **layout)
    report = make_plan(options, 8, "this card", GpuSpec(total / 2**30, 1), (2, 4, 1))
    planned, config = report["layouts"][0], replace(resolve(options), ranks_per_gpu=1)
    monkeypatch.setattr(worker, "connect", lambda place, *_, **__: Alone(place))

    @contextmanager
    def loaded(rank):
        gc.collect()
        torch.cuda.empty_cache()
        with closing(worker.Worker(config, rank, "", lambda *_: None)) as shard:
            shard.load()
            yield shard

    budgets = []
    for rank in (0, 4):
        with loaded(rank) as shard:
            budgets.append(shard.measure())
            print(f"{budgets[-1]}, {torch.cuda.memory_reserved() - torch.cuda.memory_allocated():,} reserved in vain")
    capacity = fit(config, budgets)
    print(capacity, planned)
    for stage, rank in zip(planned["stages"], (0, 4), strict=True):
        with loaded(rank) as shard:
            weights = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            shard.start(capacity.max_num_seqs, capacity.num_pages, capacity.num_snapshots)
            allocated = torch.cuda.memory_allocated()
            prefill(shard, 32_768)
        print(f"rank {rank}: {weights=:,} {allocated=:,} peak={torch.cuda.max_memory_reserved():,}")
        assert weights == pytest.approx(stage["weight_bytes"], rel=0.01)
        assert allocated == pytest.approx(stage["weight_bytes"] + stage["row_bytes"] + stage["cache_bytes"], rel=0.05)
        assert torch.cuda.max_memory_reserved() < report["allowed_bytes"]
    assert capacity.num_pages * capacity.page_size == pytest.approx(planned["cache_tokens"], rel=0.05)
    assert capacity.max_num_seqs == pytest.approx(planned["max_num_seqs"], rel=0.1)


def prefill(shard, length):
    runner, size = shard.round, shard.config.max_num_batched_tokens
    runner.table.admit([Admission(1, 1, random_ids(0, length + 1, 129_280), (), 0, (), RowParams(length, length + 9))])
    runner.table.add_pages([(1, i, i + 1) for i in range(length // 128)])
    for start in range(0, length, size):
        received = {} if shard.parallel.is_first else shard.stage.intermediates
        intermediates = {name: spec.zeros(size, shard.device).normal_() for name, spec in received.items()}
        products = runner.run(prepare_inputs([], 1, [Chunk(1, start, size)], 0, False, shard.device), intermediates)
        assert (products.hidden if shard.parallel.is_last else products.intermediates["streams"][-64:]).isfinite().all()
        del products
