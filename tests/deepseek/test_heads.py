"""What MTP and DSpark propose. A broken head would still give the right text."""

import pytest

from enfilade import LLM
from tests.deepseek.checks import EXACT, assert_greedy, assert_proposes_as_the_equations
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
