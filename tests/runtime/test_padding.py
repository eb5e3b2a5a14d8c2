"""Small prefills are padded to a graph's shape, and that changes no answer and no proposal."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from enfilade import LLM, Request, SamplingParams
from enfilade.kernels.layouts import SPARE_ROW
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.rank.padding import MOST_SAMPLED_CHUNKS, PrefillPadding, sampled_chunks
from enfilade.runtime.steps import Chunk, Step
from tests import oracle as hf
from tests.deepseek.tiny import write_deepseek
from tests.runtime.drafters.tiny import save_random, tiny_config
from tests.runtime.helpers import assert_same_logprobs, greedy_params, ids_of

SMALL = {"max_num_seqs": 5, "max_num_batched_tokens": 160, "max_model_len": 400, "num_gpu_blocks_override": 120}
SMALL |= {"prefix_checkpoint_bytes": 2**24, "worker_cls": "tests.probes:PaddingWorker", "show_progress": False}
LENGTHS = 5, 1, 40, 17, 70, 3, 230, 16, 33, 2, 100, 9
ON_GPU = pytest.mark.gpu


@pytest.fixture(scope="module")
def config(tiny_qwen3):
    options = EngineOptions(tiny_qwen3, device="cpu", speculative_config={"method": "ngram"})
    return replace(resolve(options), device="cuda")


def sequences(step):
    """Each one's row, its chunk if it is one, and whether it is sampled."""
    every = [(row, None) for row in step.rounds] + [(chunk.row, chunk) for chunk in step.chunks]
    return [(*each, i < step.num_sampled) for i, each in enumerate(every)]


@given(st.integers(0, 40), st.lists(st.integers(1, 150), min_size=1, max_size=6), st.integers(0, 2), st.data())
def test_a_padded_step_has_its_graphs_shape_and_means_the_same(config, rounds, sizes, unsampled, data):
    width = 1 + data.draw(st.sampled_from(config.draft_lengths)) if rounds else 1
    chunks = [Chunk(100 + i, 7 * i, size) for i, size in enumerate(sizes)]
    sampled = rounds + max(len(chunks) - unsampled, 0)
    scored, slots = [(i, i) for i in range(sampled)], list(range(sampled * width))
    step = Step(1, 0, [], [], [], width, True, list(range(1, rounds + 1)), chunks, sampled, scored, [], [(b"", slots)])
    pad = PrefillPadding(config, 40)
    if not (padded := pad(step)):
        assert rounds * width + sum(sizes) > 700
        return
    tokens = sum(chunk.size for chunk in padded.chunks)
    assert (len(padded.rounds), width, tokens) in pad.shapes and min(chunk.size for chunk in padded.chunks) > 0
    assert padded.num_sampled == len(padded.rounds) + sampled_chunks(tokens) <= 40 + MOST_SAMPLED_CHUNKS
    assert len(padded.chunks) == sampled_chunks(tokens) + 2
    before, after = sequences(step), sequences(padded)
    assert [each for each in after if each[0] != SPARE_ROW] == before
    assert [after[i] for i, _ in padded.logprobs] == before[:sampled]
    assert [(after[s // width], s % width) for s in padded.masks[0][1]] == [
        (before[s // width], s % width) for s in slots
    ]


def test_a_prompt_alone_grows_by_about_half_at_most_from_128_tokens_on(config):
    pad = PrefillPadding(config, 8)
    for size in range(128, 1000):
        padded = pad(Step(1, 0, [], [], [], 1, False, [], [Chunk(1, 0, size)], 1, [], []))
        assert not padded.rounds and size < padded.size < 1.54 * size


def test_what_no_graph_holds_is_left_alone(config):
    step = Step(1, 0, [], [], [], 1, False, [], [Chunk(1, 0, 9)], 1, [], [])
    assert PrefillPadding(config, 8)(step)
    for changes in {"prompt_logprobs": [(0, 8, 0)]}, {"chunks": [Chunk(1, 0, 1024)]}, {"chunks": step.chunks * 4}:
        assert not PrefillPadding(config, 8)(step._replace(**changes))
    for other in replace(config, device="cpu"), replace(config, options=replace(config.options, enforce_eager=True)):
        assert not PrefillPadding(other, 8)(step)


@pytest.fixture
def family(request, tiny_qwen3, hybrid, tmp_path):
    """A model, and the options for its drafter."""
    if request.param in ("mtp", "dspark"):
        packed = request.node.callspec.params.get("dtype") is not None
        folder = write_deepseek(tmp_path / "model", request.param, packed=packed, tokenizer=True)
        drafter, options = {"method": request.param}, {"kv_cache_dtype": "unquantized"}
    else:
        folder, options = hybrid if request.param == "hybrid" else tiny_qwen3, {}
        drafter = {"model": save_random(tmp_path / "drafter", tiny_config("dflash2"), folder)}
    return folder, SMALL | options | {"speculative_config": drafter | {"num_speculative_tokens": 3}}


def staggered():
    """More requests than rows, which end at different times, so that prompts arrive beside rounds."""
    kinds = {"temperature": 0}, {"logprobs": 2}, {"structured_outputs": {"regex": "[a-z]{40}"}, "logprobs": 0}
    params = [SamplingParams(seed=i, max_tokens=3 + i * 5 % 9, **kinds[i % 3]) for i in range(len(LENGTHS))]
    return [Request(hf.random_ids(i, length), params[i], str(i)) for i, length in enumerate(LENGTHS)]


def run_both(folder, options, requests, trace):
    """The results and the proposals of an engine that pads nothing, and then of one that does."""
    for eager in (True, False):
        trace.unlink(missing_ok=True)
        own = options | {"pp": 1, "tp": 1} if eager else options
        with LLM(folder, enforce_eager=eager, trace_rounds=trace, **own) as llm:
            llm.engine.ranks.call("poison")
            results = llm.run(requests)
            assert (min(llm.engine.ranks.call("padded_steps")) > 1) != eager
        lines = map(json.loads, trace.read_text().splitlines())
        yield results, {(line["request_id"], line["position"]): line["drafts"] for line in lines}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((name, {"device": "cpu"}) for name in ("dense", "hybrid")),
        *(pytest.param(name, {"device": "cpu"}, marks=pytest.mark.full) for name in ("mtp", "dspark")),
        pytest.param("hybrid", {"device": "cpu", "pp": 2}, marks=pytest.mark.full),
        pytest.param("dense", {"device": "cpu", "pp": 2, "tp": 2}, marks=pytest.mark.full),
        *(pytest.param(name, {}, marks=ON_GPU) for name in ("dense", "hybrid", "mtp", "dspark")),
        pytest.param("dense", {"pp": 2, "tp": 2, "share_gpus": True}, marks=ON_GPU),
    ],
    indirect=["family"],
)
def test_padding_changes_no_id_logprob_or_proposal(family, layout, tmp_path):
    (folder, options), requests = family, staggered()
    both = run_both(folder, options | layout | {"dtype": "float32"}, requests, tmp_path / "trace")
    (wanted, wanted_drafts), (results, drafts) = both
    assert ids_of(results) == ids_of(wanted) and drafts == wanted_drafts and len(drafts) > 30
    for request, result, alone in zip(requests, results, wanted, strict=True):
        assert_same_logprobs(result.logprobs or (), alone.logprobs or (), tolerance=1e-3)
        if request.params.temperature == 0:
            scores = hf.logprobs(folder, request.prompt + result.token_ids)
            assert result.token_ids == scores[len(request.prompt) - 1 : -1].argmax(1).tolist()


@ON_GPU
@pytest.mark.parametrize("family", ["dense", "hybrid", "dspark"], indirect=True)
@pytest.mark.parametrize(("kernels", "dtype"), [("triton", "bfloat16"), ("sm70", "float16")])
def test_in_sixteen_bits_padding_costs_no_accuracy(family, kernels, dtype, tmp_path):
    (folder, options), errors = family, []
    answers = [hf.random_ids(50 + i, request.params.max_tokens) for i, request in enumerate(staggered())]
    requests = [
        replace(request, params=greedy_params(len(answer), logprobs=0), script=answer, forced=True)
        for request, answer in zip(staggered(), answers, strict=True)
    ]

    def scores(results):
        return torch.tensor([entry.logprob for result in results for entry in result.logprobs])

    with LLM(folder, device="cpu", **options) as llm:
        wanted = scores(llm.run(requests))
    for results, _ in run_both(folder, options | {"kernels": kernels, "dtype": dtype}, requests, tmp_path / "trace"):
        errors.append((scores(results) - wanted).abs().quantile(0.8))
    assert errors[1] < 2 * errors[0]
