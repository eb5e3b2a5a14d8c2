"""What an engine must do in every layout."""

import pytest
import torch

from enfilade import Request
from enfilade.kernels.reference.sampling import gumbel_noise
from tests.deepseek.equations import network
from tests.oracle import logprobs, random_ids
from tests.probes import PROBE
from tests.runtime.helpers import greedy_params

EXACT = {"dtype": "float32", "kv_cache_dtype": "unquantized", "max_num_seqs": 8, "max_model_len": 400, **PROBE}


def scores_of(result):
    return torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:] + result.logprobs])


def assert_agrees_with_transformers(llm, folder):
    """Prefill in chunks, then decoding across position 256, where both kinds of entry end."""
    prompt = random_ids(1, 250)
    result = llm.generate([prompt], greedy_params(16, logprobs=3, prompt_logprobs=3))[0]
    wanted = logprobs(folder, prompt + result.token_ids)
    assert result.token_ids == wanted[249:-1].argmax(1).tolist()
    for entry, line in zip(result.prompt_logprobs[1:] + result.logprobs, wanted[:-1], strict=True):
        found = {entry.token_id: entry.logprob, **entry.top}
        assert list(found.values()) == pytest.approx(line[list(found)].tolist(), abs=1e-3)


def assert_greedy(folder, prompt, result):
    """One pass of transformers checks every token, given those before it."""
    assert result.token_ids == logprobs(folder, prompt + result.token_ids)[len(prompt) - 1 : -1].argmax(1).tolist()


def assert_proposes_as_the_equations(llm, folder, threshold=0):
    """Greedy and sampled, with drafts accepted and rejected, and after prefix hits that go on with other tokens."""
    method, count = llm.engine.config.speculative.method, llm.engine.config.max_drafts
    model, extra, lengths = network(folder), {"threshold": threshold} if threshold else {}, set()

    def run(prompt, temperature, cached):
        def pick(logits, position):
            noise = gumbel_noise(torch.tensor(5), position, torch.arange(len(logits)))
            return int((logits / temperature + noise if temperature else logits).argmax())

        params = greedy_params(20, temperature=temperature, seed=5)
        answer = random_ids(len(prompt), 20)
        llm.engine.ranks.call("shadow")
        result = llm.run([Request(prompt, params, script=answer, forced=True)])[0]
        *others, seen = (each for each in llm.engine.ranks.call("shadow") if each is not None)
        assert (result.token_ids, result.cached_tokens) == (answer, cached)
        assert 0 < result.accepted_tokens < result.draft_tokens
        assert len(seen) > 2 and all(each == seen for each in others)
        trunk = model.trunk(prompt + answer)
        for ids, drafts in seen:
            room = len(prompt + answer) - len(ids) if method == "mtp" else count
            assert drafts == getattr(model, method)(trunk, ids, count, pick, **extra)[:room]
            if room >= count:
                lengths.add(len(drafts))
        return prompt + answer

    llm.engine.reset_prefix_cache()
    run(random_ids(2, 2), 0, 0)
    whole = run(random_ids(3, 138), 0.8, 0)
    run([*whole[:128], 301], 0, 128)
    run([*whole[:-1], 302, 303], 0, 157)
    return lengths
