"""A trained model's answers in bfloat16, where rounding changes most of them unless the engine is batch-invariant.

`SMOLLM2_FOLDER` may name a copy of the model, for a host that lacks it in the hub's cache.
"""

import os
from itertools import product

import pytest

from enfilade import LLM, SamplingParams
from tests.checkpoints import SMOL
from tests.invariant.harness import first_change

MODEL = os.environ.get("SMOLLM2_FOLDER", SMOL)
TASKS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "List five facts about {}, and then repeat the list in reverse.",
    "What do people often get wrong about {}? Answer in detail.",
    "Write a poem about {}.",
    "Write a Python function that prints a quiz on {}.",
)
TOPICS = ("the tides", "chess", "bread", "volcanoes", "the Roman Empire", "prime numbers", "honey bees", "railways")
CHATS = [[{"role": "user", "content": task.format(topic)}] for task, topic in product(TASKS, TOPICS)]
ENGINE = {"dtype": "bfloat16", "max_model_len": 512, "max_num_seqs": 48, "max_num_batched_tokens": 512}
ENGINE |= {"num_gpu_blocks_override": 2048, "generation_config": "vllm", "show_progress": False}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 4}


def count_changes(chats, max_tokens, temperature, **options):
    """By axis, how many answers have other tokens than alone, and how many have other logprobs."""
    params = [
        SamplingParams(temperature=temperature, seed=i, max_tokens=max_tokens, logprobs=5) for i in range(len(chats))
    ]
    with LLM(MODEL, **ENGINE, **options) as llm:
        alone = []
        for chat, own in zip(chats, params, strict=True):
            alone += llm.chat(chat, own)
            llm.reset_prefix_cache()
        runs = {"batch": llm.chat(chats, params), "hit": llm.chat(chats, params)}
    with LLM(MODEL, speculative_config=NGRAM, **ENGINE, **options) as llm:
        runs["drafts"] = llm.chat(chats, params)
    assert not any(result.cached_tokens for result in alone) and all(result.cached_tokens for result in runs["hit"])
    assert any(result.draft_tokens for result in runs["drafts"])

    def count(results):
        pairs = list(zip(results, alone, strict=True))
        same = [(ours.logprobs, theirs.logprobs) for ours, theirs in pairs if ours.token_ids == theirs.token_ids]
        other_tokens = len(pairs) - len(same)
        return other_tokens, other_tokens + sum(bool(first_change([ours], [theirs])) for ours, theirs in same)

    counts = {axis: count(results) for axis, results in runs.items()}
    print(f"Of {len(chats)} answers at temperature {temperature}, (tokens, logprobs) changed in: {counts}")
    return counts


UNCHANGED = {"batch": (0, 0), "hit": (0, 0), "drafts": (0, 0)}


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_none_of_48_answers_changes(temperature):
    assert count_changes(CHATS, 200, temperature, device="cuda", batch_invariant=True) == UNCHANGED


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_without_the_flag_some_do(temperature):
    counts = count_changes(CHATS, 200, temperature, device="cuda", batch_invariant=False)
    assert all(other_tokens for other_tokens, _ in counts.values())


@pytest.mark.full
def test_none_changes_on_the_cpu():
    assert count_changes(CHATS[::17], 20, 0.8, device="cpu", batch_invariant=True) == UNCHANGED
