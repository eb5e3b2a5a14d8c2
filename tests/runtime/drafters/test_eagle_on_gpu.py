"""EAGLE-3 in CUDA graphs, against the CPU path, whose proposals are checked against SpecForge's."""

import pytest
import torch

from enfilade import LLM, SamplingParams
from tests.oracle import random_ids
from tests.runtime.drafters.eagle import traced, write_narrow_eagle
from tests.runtime.drafters.narrow import VOCABULARY, write_narrow_target
from tests.runtime.drafters.test_on_gpu import PARAMS, PROMPTS, SMALL, rounds_of
from tests.runtime.helpers import ids_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    target = write_narrow_target(tmp_path_factory.mktemp("target"))
    return target, write_narrow_eagle(target, tmp_path_factory.mktemp("eagle"), VOCABULARY)


def test_proposals_in_graphs_equal_the_cpus_and_no_step_waits(narrow, tmp_path):
    with traced(*narrow, tmp_path, device="cpu", **SMALL) as cpu:
        wanted = rounds_of(cpu, 9)
    assert max(accepted for _, rounds in wanted for *_, accepted in rounds) >= 2
    with traced(*narrow, tmp_path, **SMALL) as llm:
        for batch in (1, 9):
            llm.engine.reset_prefix_cache()
            llm.engine.ranks.call("poison")
            assert rounds_of(llm, batch) == wanted[:batch]
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert rounds_of(llm, 9) == wanted
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert llm.engine.stats().prefix_cache_hits > 0


def test_an_automatic_length_changes_no_id_in_graphs(narrow, tmp_path):
    with LLM(narrow[0], device="cpu", show_progress=False, **SMALL) as cpu:
        wanted = ids_of(cpu.generate(PROMPTS, PARAMS))
    with traced(*narrow, tmp_path, None, **SMALL) as llm:
        for _ in range(2):
            assert ids_of(llm.generate(PROMPTS, PARAMS)) == wanted
        assert llm.engine.stats().draft_tokens > 0


def test_voltas_kernels_propose_nearly_what_float32_does(narrow, tmp_path):
    prompts, firsts = [random_ids(seed, 30, VOCABULARY) for seed in range(48)], []
    for options in ({"device": "cpu"}, {"dtype": "float16", "kernels": "sm70"}):
        with traced(*narrow, tmp_path, **SMALL | options) as llm:
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6))
            firsts.append([(result.token_ids[0], llm.rounds(result)[0][1]) for result in results])
    assert sum(ours == theirs for ours, theirs in zip(*firsts, strict=True)) >= 36
