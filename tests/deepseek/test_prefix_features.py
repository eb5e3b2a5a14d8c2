"""The draft heads after prefix hits, with their features and without."""

from contextlib import contextmanager

import pytest

from enfilade import LLM
from tests.deepseek.checks import EXACT
from tests.deepseek.equations import network
from tests.deepseek.test_heads import SHALLOW
from tests.deepseek.tiny import write_deepseek
from tests.runtime.drafters.prefix_checks import CLUMSY, Hits, assert_graphs_read_floors


@pytest.fixture(scope="module", params=["mtp", "dspark"])
def head(request):
    return request.param


@pytest.fixture(scope="module")
def folder(head, tmp_path_factory):
    taps = {"dspark_target_layer_ids": [1, 0]} if head == "dspark" else {}
    return write_deepseek(tmp_path_factory.mktemp(head), head, **SHALLOW, **taps)


@pytest.fixture
def start(head, folder):
    model, speculative = network(folder), {"method": head, "num_speculative_tokens": 3}

    def oracle(ids, floor):
        return getattr(model, head)(model.trunk(ids), ids, 3, lambda logits, _: int(logits.argmax()), floor=floor)

    @contextmanager
    def start(**options):
        with LLM(folder, speculative_config=speculative, **EXACT | CLUMSY | options) as llm:
            yield Hits(llm, oracle, 128)

    return start


@pytest.mark.parametrize("pp", [1, pytest.param(2, marks=pytest.mark.full)])
def test_after_a_hit_the_proposals_are_the_cold_runs(start, pp):
    with start(pp=pp) as hits:
        hits.assert_as_cold()


def test_with_features_off_the_heads_window_starts_at_the_floor(start):
    with start(prefix_features="off") as hits:
        hits.assert_floored()


@pytest.mark.full
@pytest.mark.parametrize("pp", [1, 2])
def test_failed_copies_change_no_answer_and_features_return(start, pp):
    with start(pp=pp) as hits:
        hits.assert_features_return()
        hits.assert_failed_copies_harm_nobody()


@pytest.mark.gpu
def test_graphs_read_floors(head, folder, tmp_path):
    speculative = {"method": head, "num_speculative_tokens": 3}
    assert_graphs_read_floors(folder, speculative, 128, tmp_path / "trace", kv_cache_dtype="unquantized")
