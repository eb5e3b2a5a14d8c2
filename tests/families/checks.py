"""The comparison with transformers that the families' tests share."""

import pytest
import torch

from enfilade import LLM
from tests.families.tiny import WINDOW
from tests.oracle import random_ids
from tests.runtime.helpers import greedy_params

SMALL = {"device": "cpu", "show_progress": False, "max_model_len": 128, "max_num_seqs": 4}
SMALL |= {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 128, "prefix_checkpoint_bytes": 2**21}
PROMPTS = [random_ids(0, 4 * WINDOW + 5), random_ids(1, WINDOW - 3)]
"""One spans several windows and prefill chunks. The other's answer crosses the edge of the first window."""


def by_default(names, default):
    """Parameters, of which only those in `default` are not marked `full`."""
    return [name if name in default else pytest.param(name, marks=pytest.mark.full) for name in names]


@torch.no_grad()
def largest_error(llm, model):
    """Over the logprobs of the prompts' and the answers' tokens, and the three likeliest at each position."""
    errors = []
    results = llm.generate(PROMPTS, greedy_params(7, logprobs=3, prompt_logprobs=3))
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = torch.tensor([prompt + result.token_ids[:-1]])
        wanted = model(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)
        for entry, row in zip(result.prompt_logprobs[1:] + result.logprobs, wanted, strict=True):
            found = entry.top | {entry.token_id: entry.logprob}
            errors.append(torch.tensor(list(found.values())) - row[list(found)])
    return torch.cat(errors).abs().max().item()


def assert_matches(folder, model, **options):
    with LLM(folder, **SMALL | options) as llm:
        assert largest_error(llm, model) < 1e-3
