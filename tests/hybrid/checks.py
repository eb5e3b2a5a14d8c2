"""What must hold in every layout and on every device."""

import pytest

from enfilade import Request
from tests import oracle as hf
from tests.probes import CYCLE
from tests.runtime.helpers import greedy_params, ids_of

PROMPTS = [hf.random_ids(seed, length) for seed, length in enumerate((1, 2, 75, 17, 40, 3))]


def assert_logprobs(llm, folder):
    """Of prompts in chunks and of answers in rounds. Returns the answers."""
    results = llm.generate(PROMPTS, greedy_params(20, logprobs=5, prompt_logprobs=5))
    for prompt, result in zip(PROMPTS, results, strict=True):
        wanted = hf.logprobs(folder, prompt + result.token_ids)[:-1]
        for entry, line in zip([*result.prompt_logprobs[1:], *result.logprobs], wanted, strict=True):
            assert entry.logprob == pytest.approx(line[entry.token_id].item(), abs=1e-3)
            assert list(entry.top.values()) == pytest.approx(line[list(entry.top)].tolist(), abs=1e-3)
    return ids_of(results)


def assert_drafts_change_nothing(llm, answers, vocab_size=301):
    """In one batch, a row's drafts are all wrong, all right, or wrong here and there. Then all go wrong by turns."""
    spoiled = [lambda i: True, lambda i: False, lambda i: i % 5 == 3] * 2
    requests = [
        Request(prompt, greedy_params(len(ids)), script=[(t + wrong(i)) % vocab_size for i, t in enumerate(ids)])
        for prompt, ids, wrong in zip(PROMPTS, answers, spoiled, strict=True)
    ]
    for place in (CYCLE, 7):
        llm.engine.reset_prefix_cache()
        llm.engine.ranks.call("wrong_from", place)
        results = llm.run(requests)
        assert ids_of(results) == answers
    for none, every, some in (results[:3], results[3:]):
        assert none.accepted_tokens == 0 < none.draft_tokens
        assert 0 < every.accepted_tokens == every.draft_tokens
        assert 0 < some.accepted_tokens < some.draft_tokens
    assert not any(llm.engine.ranks.call("spare_row_is_written"))


def assert_a_cut_round_leaves_a_clean_checkpoint(llm, folder, answer):
    """A stop id ends the answer inside a round whose later drafts are right too. The next turn goes on differently."""
    prompt = PROMPTS[3]
    llm.engine.ranks.call("wrong_from", 7)
    stops = [i for i in range(1, 16) if answer.index(answer[i]) == i]
    assert len(stops) > 8
    for stop in stops[::3]:
        llm.engine.reset_prefix_cache()
        (cut,) = llm.run([Request(prompt, greedy_params(20, stop_token_ids=[answer[stop]]), script=answer)])
        assert cut.token_ids == answer[: stop + 1] and cut.draft_tokens >= 7
        for more in ([5], hf.random_ids(9, 20)):
            assert_resumes(llm, folder, prompt + answer[:stop] + more, len(prompt) + stop)


def assert_resumes(llm, folder, turn, cached, **settings):
    """Each answer starts from a hit, and has transformers' logprobs. Returns the last one's ids."""
    for result in llm.generate([turn], greedy_params(3, logprobs=0, **settings)):
        assert result.cached_tokens == cached
        wanted = hf.logprobs(folder, turn + result.token_ids)[len(turn) - 1 : -1]
        found = [entry.logprob for entry in result.logprobs]
        assert found == pytest.approx(wanted[range(3), result.token_ids].tolist(), abs=1e-3)
    return result.token_ids
