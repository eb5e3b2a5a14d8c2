"""Tiny draft models, and a plain loop over transformers that says what one must propose."""

import shutil

import torch

from enfilade import SamplingParams
from enfilade.kernels.reference.sampling import gumbel_noise
from enfilade.runtime.driver.draft_length import DraftLength
from tests.checkpoints import TINY, edit_json, edit_weights
from tests.oracle import logprobs, random_ids
from tests.runtime.drafters.tiny import Traced

SMALL = {"device": "cpu", "max_model_len": 128, "max_num_seqs": 6, "max_num_batched_tokens": 32, "block_size": 4}
SMALL |= {"num_gpu_blocks_override": 256}
PROMPTS = [random_ids(seed, size) for seed, size in enumerate((1, 45, 16, 7))]
HOT = 4.0
"""At this temperature the shared noise makes even an unrelated drafter often right."""
PARAMS = [
    SamplingParams(seed=i, temperature=(0, HOT)[i % 2], max_tokens=21 - i, ignore_eos=True) for i in range(len(PROMPTS))
]


def write_sibling(target, folder):
    """The tiny target less its last layer, and with another RoPE. It agrees with the target on some tokens."""
    shutil.copytree(target, folder, dirs_exist_ok=True)
    depth = TINY["num_hidden_layers"] - 1
    rope = {"rope_type": "default", "rope_theta": 3000.0}
    edit_json(folder / "config.json", ["layer_types"], num_hidden_layers=depth, rope_parameters=rope)
    edit_weights(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if f"layers.{depth}." in name])
    return folder


def drafting(target, drafter, trace, drafts, settings=(), **options):
    return Traced(target, drafter, trace, drafts, {"method": "draft_model", **dict(settings)}, **SMALL | options)


def set_lengths(monkeypatch, pick):
    """The engine's own choice depends on the clock."""

    def choose(self, step_id, decoding):
        self.length = min(pick(step_id), self.lengths[-1])
        return self.length

    monkeypatch.setattr(DraftLength, "choose", choose)


def assert_proposes_as_transformers(llm, drafter, prompts, params, results):
    """Each draft must be the drafter's pick after the tokens and drafts before it. Returns the accepted counts."""
    accepted_counts, vocab_size = [], llm.engine.config.model.vocab_size
    for prompt, own, result in zip(prompts, params, results, strict=True):
        tokens = prompt + result.token_ids
        for anchor, drafts, accepted in llm.rounds(result):
            if not drafts:
                continue
            scores = logprobs(drafter, tokens[: anchor + 1] + drafts[:-1])[anchor:, :vocab_size]
            if own.temperature:
                seed, ids = torch.tensor(own.seed), torch.arange(scores.shape[1])
                noise = [gumbel_noise(seed, anchor + 1 + i, ids) for i in range(len(drafts))]
                scores = scores / own.temperature + torch.stack(noise)
            assert drafts == scores.argmax(1).tolist(), f"after position {anchor}"
            accepted_counts.append(accepted)
    assert accepted_counts
    return accepted_counts
