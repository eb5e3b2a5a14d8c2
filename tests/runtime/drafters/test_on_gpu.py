"""Block drafters in CUDA graphs, against the CPU path, whose proposals are checked against the oracles."""

import pytest
import torch

from enfilade import LLM, SamplingParams
from tests.oracle import random_ids
from tests.runtime.drafters.narrow import SETTINGS, VOCABULARY, write_narrow_drafter, write_narrow_target
from tests.runtime.drafters.tiny import DRAFTS, Traced
from tests.runtime.helpers import ids_of

pytestmark = pytest.mark.gpu
SMALL = {"max_model_len": 128, "max_num_seqs": 12, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 256}
SMALL |= {"prefix_checkpoint_bytes": 2**21}
# Several of these run into the context limit.
PROMPTS = [random_ids(seed, size, VOCABULARY) for seed, size in enumerate((100, 1, 125, 16, 127, 60, 33, 119, 17))]
PARAMS = [SamplingParams(seed=i, max_tokens=40 - 2 * i, **SETTINGS[(i + 2) % 4]) for i in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_narrow_target(tmp_path_factory.mktemp("target"))


def rounds_of(llm, batch):
    results = llm.generate(PROMPTS[:batch], PARAMS[:batch])
    return [(result.token_ids, llm.rounds(result)) for result in results]


@pytest.mark.parametrize(("kind", "pp", "tp"), [*((kind, 1, 1) for kind in DRAFTS), ("dflash2", 2, 2)])
def test_proposals_stay_right_as_batches_grow_and_shrink(target, tmp_path, kind, pp, tp):
    drafter, trace = write_narrow_drafter(target, kind, tmp_path), tmp_path / "trace"
    with Traced(target, drafter, trace, DRAFTS[kind], device="cpu", **SMALL) as cpu:
        wanted = rounds_of(cpu, 9)
    assert max(accepted for _, rounds in wanted for *_, accepted in rounds) >= 2
    with Traced(target, drafter, trace, DRAFTS[kind], pp=pp, tp=tp, share_gpus=True, **SMALL) as llm:
        for batch in (1, 9, 3, 8, 1) if pp == 1 else (9,):
            llm.engine.reset_prefix_cache()
            llm.engine.ranks.call("poison")
            assert rounds_of(llm, batch) == wanted[:batch]
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert rounds_of(llm, 9) == wanted
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert llm.engine.stats().prefix_cache_hits > 0


def test_an_automatic_length_changes_no_id_in_graphs(target, tmp_path):
    with LLM(target, device="cpu", show_progress=False, **SMALL) as cpu:
        wanted = ids_of(cpu.generate(PROMPTS, PARAMS))
    with Traced(target, write_narrow_drafter(target, "dflash", tmp_path), tmp_path / "trace", None, **SMALL) as llm:
        for _ in range(3):
            assert ids_of(llm.generate(PROMPTS, PARAMS)) == wanted
        assert llm.engine.stats().draft_tokens > 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_drafters_propose_nearly_what_float32_does(target, tmp_path, dtype):
    drafter, trace = write_narrow_drafter(target, "dflash2", tmp_path), tmp_path / "trace"
    prompts, firsts = [random_ids(seed, 30, VOCABULARY) for seed in range(48)], []
    for options in ({"device": "cpu"}, {"dtype": dtype}):
        with Traced(target, drafter, trace, 7, **SMALL | options) as llm:
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=9))
            firsts.append([(result.token_ids[0], llm.rounds(result)[0][1]) for result in results])
    assert sum(ours == theirs for ours, theirs in zip(*firsts, strict=True)) >= 36
