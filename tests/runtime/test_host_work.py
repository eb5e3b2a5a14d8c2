"""What the host must not do between decode steps, since the GPU would wait for it."""

import gc

import pytest

from enfilade import LLM
from enfilade.runtime.driver.garbage import collect_less_often
from enfilade.runtime.rank import graphs
from tests import oracle as hf
from tests.runtime.helpers import greedy_params

INSTANT = "enfilade.launch.tools.bench.frontend.instant:InstantWorker"


@pytest.fixture
def own_thresholds():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


def count_collections():
    return sum(generation["collections"] for generation in gc.get_stats())


def test_a_full_batchs_steps_set_off_no_garbage_collections(tiny_qwen3, own_thresholds):
    gc.set_threshold(700, 10, 10)
    with LLM(tiny_qwen3, device="cpu", worker_cls=INSTANT, max_num_seqs=256) as llm:
        before = count_collections()
        llm.generate([[1, 2, 3]] * 256, greedy_params(200))
        assert count_collections() - before < 10  # The requests themselves are worth a few.


@pytest.mark.parametrize("thresholds", [(0, 10, 10), (50_000, 3, 7)])
def test_a_program_that_collects_even_less_keeps_its_thresholds(thresholds, own_thresholds):
    gc.set_threshold(*thresholds)
    collect_less_often(256)
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_decode_graphs_rows_are_uploaded_only_when_they_change(tiny_qwen3, device, monkeypatch):
    uploads, staged = [], graphs.staged

    def note_upload(values, target):
        uploads.append(values)
        return staged(values, target)

    monkeypatch.setattr(graphs, "staged", note_upload)
    prompts, lengths = [hf.random_ids(seed, 5) for seed in range(4)], (5, 10, 15, 20)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 160, "max_model_len": 400, "num_gpu_blocks_override": 120}
    with LLM(tiny_qwen3, device=device, dtype="float32", **sizes) as llm:
        results = llm.generate(prompts, [greedy_params(length) for length in lengths])
    # The graph for four rows runs again with three, and the spare row. Only a prefill's upload is longer.
    assert [rows for rows in uploads if len(rows) <= 4] == [[1, 2, 3, 4], [2, 3, 4, 0], [3, 4], [4]]
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == hf.logprobs(tiny_qwen3, prompt + result.token_ids)[4:-1].argmax(1).tolist()
