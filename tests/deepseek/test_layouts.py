"""Both mixtures of experts across Ray ranks. DeepSeek's last hash-routed layer is on the second stage."""

import pytest

from enfilade import LLM, Request
from tests.checkpoints import write_tiny
from tests.deepseek.checks import (
    EXACT,
    assert_agrees_with_transformers,
    assert_greedy,
    assert_proposes_as_the_equations,
)
from tests.deepseek.tiny import write_deepseek
from tests.oracle import random_ids
from tests.probes import ORACLE
from tests.runtime.helpers import greedy_params

OPTIONS = {"max_num_batched_tokens": 100, "rank_timeout": 60, **EXACT}
EIGHT_RANKS = [(2, 4, 1), (2, 4, 4), (1, 8, 8)]


def layouts(quick, long):
    values = [*quick, *(pytest.param(layout, marks=pytest.mark.full) for layout in long)]
    return pytest.mark.parametrize("layout", values, ids=lambda layout: "pp{}-tp{}-ep{}".format(*layout))


def start(folder, layout, **options):
    return LLM(folder, **dict(zip(("pp", "tp", "ep"), layout, strict=True)), **OPTIONS, **options)


@layouts([], [(2, 2, 2), *EIGHT_RANKS, (1, 4, 2)])
def test_deepseek_as_published(tmp_path, layout):
    tp = layout[1]  # The shared expert is cut between its blocks of 128.
    sizes = {"moe_intermediate_size": 128 * tp, "o_groups": max(tp, 4), "n_routed_experts": 8}
    folder = write_deepseek(tmp_path, packed=True, **sizes)
    with start(folder, layout, **ORACLE) as llm:
        assert_agrees_with_transformers(llm, folder)

        # Oracle drafts carry both answers across a multiple of 128, and the second starts from a prefix hit.
        stem = random_ids(2, 245)
        for prompt, cached in ((stem, 0), (stem[:200] + random_ids(3, 48), 128)):
            plain = llm.run([Request(prompt, greedy_params(16), speculate=False)])[0]
            assert plain.cached_tokens == cached
            assert_greedy(folder, prompt, plain)
            result = llm.run([Request(prompt, greedy_params(16), script=plain.token_ids)])[0]
            assert (result.token_ids, result.cached_tokens) == (plain.token_ids, 128)
            assert 0 < result.accepted_tokens < result.draft_tokens


@pytest.mark.parametrize(("release", "method"), [("first_release", "mtp"), ("second_release", "dspark")])
@layouts([], [(2, 2, 2), (3, 1, 1)])
def test_the_draft_heads(request, release, method, layout):
    """DSpark's first tap is on an earlier stage."""
    folder = request.getfixturevalue(release)
    with start(folder, layout, speculative_config={"method": method, "num_speculative_tokens": 4}) as llm:
        assert assert_proposes_as_the_equations(llm, folder) == {4}


@layouts([(1, 1, 1)], [(2, 2, 2), *EIGHT_RANKS, (1, 4, 2)])
def test_qwen3_moe(tmp_path, layout):
    """Its experts divide evenly neither in number nor in width, and one layer is dense."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "mlp_only_layers": [1]}
    experts = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 28}
    folder = write_tiny(tmp_path, "qwen3_moe", tokenizer=False, norm_topk_prob=layout != (1, 4, 2), **heads, **experts)
    with start(folder, layout) as llm:
        assert_agrees_with_transformers(llm, folder)
