"""What MTP and DSpark propose. A broken head would still give the right text."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from enfilade import LLM, Request
from tests.deepseek.checks import EXACT, assert_greedy, assert_proposes_as_the_equations
from tests.deepseek.equations import network
from tests.deepseek.tiny import write_deepseek
from tests.oracle import random_ids
from tests.runtime.helpers import greedy_params


def start(folder, **speculative):
    return LLM(folder, speculative_config=speculative, max_num_batched_tokens=50, **EXACT)


def test_mtp_proposes_as_the_equations(first_release):
    with start(first_release, method="mtp", num_speculative_tokens=3) as llm:
        assert assert_proposes_as_the_equations(llm, first_release) == {3}


@pytest.mark.parametrize("count", [5, *(pytest.param(count, marks=pytest.mark.full) for count in (3, 7))])
def test_dspark_proposes_as_the_equations(second_release, count):
    with start(second_release, method="dspark", num_speculative_tokens=count) as llm:
        assert assert_proposes_as_the_equations(llm, second_release) == {count}


@pytest.mark.full
@pytest.mark.parametrize(("release", "method"), [("first_release", "mtp"), ("second_release", "dspark")])
def test_the_heads_propose_as_the_equations_under_batch_invariance(request, release, method):
    folder, speculative = request.getfixturevalue(release), {"method": method, "num_speculative_tokens": 3}
    with LLM(folder, speculative_config=speculative, tp=2, batch_invariant=True, **EXACT) as llm:
        assert assert_proposes_as_the_equations(llm, folder) == {3}


@pytest.mark.full
def test_dspark_stops_where_its_confidence_falls(second_release):
    with start(second_release, method="dspark", num_speculative_tokens=5, confidence_threshold=0.4) as llm:
        assert len(assert_proposes_as_the_equations(llm, second_release, threshold=0.4)) > 2


@pytest.mark.parametrize(
    ("release", "method", "longest"), [("first_release", "mtp", 3), ("second_release", "dspark", 5)]
)
def test_a_padded_batch_with_its_own_drafts_gives_transformers_tokens(request, release, method, longest):
    folder, prompts = request.getfixturevalue(release), [random_ids(i, 1 + 9 * i) for i in range(3)]
    with start(folder, method=method) as llm:
        assert llm.engine.config.max_drafts == longest
        results = llm.generate(prompts, [greedy_params(3 + 2 * i) for i in range(3)])
        assert not any(llm.engine.ranks.call("spare_row_is_written"))
    assert any(result.draft_tokens for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(folder, prompt, result)


SHALLOW = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1, "n_routed_experts": 6}
SHALLOW |= {"num_experts_per_tok": 2}


@pytest.mark.parametrize(("head", "count"), [("dspark", 16), pytest.param("mtp", 16, marks=pytest.mark.full)])
def test_proposals_hold_with_the_most_drafts_through_preemption_and_up_to_the_last_position(tmp_path, head, count):
    taps = {"dspark_target_layer_ids": [1, 0]} if head == "dspark" else {}
    model = network(write_deepseek(tmp_path, head, **SHALLOW, **taps))
    sizes = EXACT | {"max_model_len": 150, "num_gpu_blocks_override": 3, "max_num_batched_tokens": 140}
    prompts = [random_ids(0, 100), random_ids(1, 101), random_ids(2, 149)]
    requests = [Request(p, greedy_params(150 - len(p)), script=random_ids(3, 50), forced=True) for p in prompts]
    with LLM(tmp_path, speculative_config={"method": head, "num_speculative_tokens": count}, **sizes) as llm:
        llm.engine.ranks.call("shadow")
        results = llm.run(requests)
        (seen,) = llm.engine.ranks.call("shadow")
        assert llm.engine.stats().preemptions > 0
    assert [len(result.token_ids) for result in results] == [50, 49, 1] and max(len(ids) for ids, _ in seen) > 140
    for ids, drafts in seen:
        wanted = getattr(model, head)(model.trunk(ids), ids, count, lambda logits, _: int(logits.argmax()))
        assert drafts == (wanted[: 150 - len(ids)] if head == "mtp" else wanted)


def test_dspark_proposes_from_streams_past_float16s_range(tmp_path):
    write_deepseek(tmp_path, "dspark", **SHALLOW, dspark_target_layer_ids=[0, 1])
    path = tmp_path / "model-embed-weight.safetensors"
    table = load_file(path)["embed.weight"].clone()
    table[7] = 60_000 * table[7].sign()
    save_file({"embed.weight": table}, path)
    last = tmp_path / "model-layers-0.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(last).items()}
    tensors["layers.0.attn.wo_b.weight"] *= 2e4
    save_file(tensors, last)
    prompt = [3, 7, 7, 5]
    assert network(tmp_path).trunk(prompt)[0].mean(1).abs().max() > torch.finfo(torch.float16).max
    with LLM(tmp_path, speculative_config={"method": "dspark"}, **EXACT | {"dtype": "float16"}) as llm:
        llm.engine.ranks.call("shadow")
        llm.generate([prompt], greedy_params(2))
        assert any(llm.engine.ranks.call("shadow")[0][0][1])  # Drafts from logits that are not finite are zeros.
