"""SmolLM2's smallest model drafts for the next larger, across two pipeline stages."""

import pytest

from enfilade import LLM
from tests.checkpoints import SMOL
from tests.oracle import logprobs
from tests.runtime.drafters.tiny import read_rounds
from tests.runtime.helpers import greedy_params, ids_of

pytestmark = pytest.mark.full
TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = "Why is the sky blue?", "Write a Python function that merges two sorted lists."
DRAFTS, LENGTH = 3, 32


def plain_loop(prompt):
    """Greedy speculation with no cache. Returns the answer, and each round's (anchor's position, drafts, accepted)."""
    tokens, end, rounds = [*prompt, int(logprobs(TARGET, prompt)[-1].argmax())], len(prompt) + LENGTH, []
    while len(tokens) < end:
        drafts = []
        for _ in range(min(DRAFTS, end - len(tokens) - 1)):
            drafts.append(int(logprobs(SMOL, tokens + drafts)[-1].argmax()))
        picks = logprobs(TARGET, tokens + drafts)[len(tokens) - 1 :].argmax(1).tolist()
        accepted = next((i for i, draft in enumerate(drafts) if draft != picks[i]), len(drafts))
        rounds.append((len(tokens) - 1, drafts, accepted))
        tokens += picks[: accepted + 1]
    return tokens[len(prompt) :], rounds


def test_ids_equal_those_without_drafts_and_rounds_equal_a_plain_loop(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": each}] for each in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    speculative = {"model": SMOL, "num_speculative_tokens": DRAFTS}
    options = {"device": "cpu", "max_model_len": 128, "max_num_seqs": 2, "num_gpu_blocks_override": 32}
    with LLM(TARGET, pp=2, speculative_config=speculative, trace_rounds=tmp_path / "trace", **options) as llm:
        results = llm.generate(prompts, greedy_params(LENGTH))
    with LLM(TARGET, **options) as plain:
        assert ids_of(results) == ids_of(plain.generate(prompts, greedy_params(LENGTH)))
    for prompt, result in zip(prompts, results, strict=True):
        assert (result.token_ids, read_rounds(tmp_path / "trace", result)) == plain_loop(prompt)
    drafted, accepted = sum(each.draft_tokens for each in results), sum(each.accepted_tokens for each in results)
    assert drafted / 2 < accepted < drafted
