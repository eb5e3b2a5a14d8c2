"""A draft model and the ratio test in CUDA graphs, against the CPU path, which is checked against transformers."""

import random

import pytest
import torch

from enfilade import SamplingParams
from tests.oracle import random_ids
from tests.runtime.drafters.draft_models import assert_proposes_as_transformers, set_lengths
from tests.runtime.drafters.narrow import SETTINGS, VOCABULARY, write_narrow_target
from tests.runtime.drafters.test_on_gpu import PARAMS, PROMPTS, SMALL
from tests.runtime.drafters.tiny import Traced

pytestmark = pytest.mark.gpu
UNSEEDED = [SamplingParams(max_tokens=20, **SETTINGS[2 + i % 2]) for i in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return [write_narrow_target(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


def start(pair, folder, drafts=3, **options):
    return Traced(*pair, folder / "trace", drafts, {"method": "draft_model"}, **SMALL | options)


def rounds_of(llm, params, monkeypatch):
    """Requests with no seed get the same random ones each time."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    return [(result.token_ids, llm.rounds(result)) for result in llm.generate(PROMPTS[: len(params)], params)]


def test_proposals_and_the_ratio_test_equal_the_cpus_and_no_step_waits(pair, tmp_path, monkeypatch):
    batches = PARAMS[:1], PARAMS, UNSEEDED
    with start(pair, tmp_path, device="cpu") as cpu:
        wanted = [rounds_of(cpu, params, monkeypatch) for params in batches]
    assert {accepted for _, rounds in wanted[-1] for *_, accepted in rounds} == {0, 1, 2, 3}
    with start(pair, tmp_path) as llm:
        llm.engine.ranks.call("poison")
        assert [rounds_of(llm, params, monkeypatch) for params in batches[:2]] == wanted[:2]
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert rounds_of(llm, UNSEEDED, monkeypatch) == wanted[2]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert llm.engine.stats().prefix_cache_hits > 0


def test_the_drafter_reads_its_backlog_between_graphs(pair, tmp_path, monkeypatch):
    set_lengths(monkeypatch, lambda step_id: (0, 0, 3)[step_id // 4 % 3])
    params = [SamplingParams(seed=i, temperature=i % 2, max_tokens=30) for i in range(len(PROMPTS))]
    with start(pair, tmp_path, None) as llm:
        llm.engine.ranks.call("poison")
        assert_proposes_as_transformers(llm, pair[1], PROMPTS, params, llm.generate(PROMPTS, params))


def test_voltas_kernels_draft_and_accept_nearly_what_float32_does(pair, tmp_path, monkeypatch):
    prompts, firsts = [random_ids(seed, 30, VOCABULARY) for seed in range(48)], []
    for options in ({"device": "cpu"}, {"dtype": "float16", "kernels": "sm70"}):
        monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
        with start(pair, tmp_path, **options) as llm:
            results = llm.generate(prompts, SamplingParams(temperature=2, top_p=0.9, max_tokens=5))
            firsts.append([(result.token_ids[:2], llm.rounds(result)[0]) for result in results])
    assert sum(ours == theirs for ours, theirs in zip(*firsts, strict=True)) >= 36
