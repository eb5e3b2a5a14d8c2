"""A trained block drafter over gRPC, and acceptance by position."""

import pytest

from tests import oracle
from tests.checkpoints import SMOL
from tests.launch.clients import NGRAM, serving, split
from tests.runtime.drafters.overfit import overfit


def by_position(call):
    trailers = dict(call.trailing_metadata())
    return [[int(n) for n in trailers[f"spec-{kind}-tokens-by-position"].split(",")] for kind in ("draft", "accepted")]


def test_the_counts_by_position_add_up_to_the_totals(tiny_qwen3):
    with serving(tiny_qwen3, speculative_config=NGRAM) as client:
        call = client.start([5, 6], temperature=0, max_tokens=40, logit_bias={5: 99.0, 6: 99.0})
        chunks, (complete,) = split(call)
        drafts, accepted = by_position(call)
    assert (sum(drafts), sum(accepted)) == (complete.spec_draft_tokens, complete.spec_accepted_tokens)
    assert accepted[0] > 0
    assert accepted[1:] == [sum(len(chunk.token_ids) > position + 1 for chunk in chunks) for position in (1, 2, 3)]


@pytest.mark.full
def test_an_overfitted_drafter_commits_over_three_tokens_a_round_at_pp2(tmp_path):
    from transformers import AutoTokenizer

    texts = ["The history of the bicycle began", "To make a good cup of tea, first", "def fibonacci(n):\n"]
    prompts = AutoTokenizer.from_pretrained(SMOL)(texts).input_ids
    answers = [oracle.greedy(SMOL, prompt, 48, eos_token_id=None) for prompt in prompts]
    speculative = {"method": "dflash", "model": overfit(tmp_path, prompts, answers), "num_speculative_tokens": 7}
    with serving(SMOL, pp=2, speculative_config=speculative, max_num_seqs=4) as client:
        calls = [client.start(prompt, temperature=0, max_tokens=48, ignore_eos=True) for prompt in prompts]
        streams = [split(call)[0] for call in calls]
    assert [[token for chunk in chunks for token in chunk.token_ids] for chunks in streams] == answers
    rounds = [len(chunk.token_ids) for chunks in streams for chunk in chunks[1:]]
    print(f"Overfitted on these very prompts: {sum(rounds) / len(rounds):.2f} tokens a round")
    assert sum(rounds) / len(rounds) > 3
