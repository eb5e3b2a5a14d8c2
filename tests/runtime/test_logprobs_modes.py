"""Each `logprobs_mode`, under drafts, against transformers' logits processors."""

import pytest
import torch
import transformers as hf

from enfilade import LLM, Request, SamplingParams
from tests.checkpoints import VOCAB_SIZE
from tests.oracle import random_ids, reference_model
from tests.probes import ORACLE, PROBE
from tests.runtime.helpers import ids_of

PROMPT = random_ids(1, 11)
FEW = [3, 7, 40, 64, 300]
CASES = [
    ({}, []),
    (
        {"temperature": 1.4, "min_p": 0.01, "top_k": 30, "top_p": 0.9, "repetition_penalty": 0.6},
        [
            hf.RepetitionPenaltyLogitsProcessor(0.6),
            hf.TemperatureLogitsWarper(1.4),
            hf.MinPLogitsWarper(0.01),
            hf.TopKLogitsWarper(30),
            hf.TopPLogitsWarper(0.9),
        ],
    ),
    (
        {"temperature": 0, "top_k": 2, "logit_bias": {7: 20.0}, "stop_token_ids": [7], "min_tokens": 9},
        [hf.SequenceBiasLogitsProcessor([[[7], 20.0]]), hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 9, 7)],
    ),
    (
        {"allowed_token_ids": FEW, "frequency_penalty": 0.7, "presence_penalty": 0.4, "top_k": 4},
        [
            hf.PrefixConstrainedLogitsProcessor(lambda *_: FEW, 1),
            lambda ids, scores: scores - 0.7 * answer_counts(ids) - 0.4 * (answer_counts(ids) > 0),
            hf.TopKLogitsWarper(4),
        ],
    ),
]


def answer_counts(ids):
    return torch.bincount(ids[0, len(PROMPT) :], minlength=VOCAB_SIZE)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_every_value_is_that_of_transformers(tiny_qwen3, plain, mode):
    shared = {"seed": 2, "max_tokens": 20, "ignore_eos": True}
    wanted = plain.generate([PROMPT] * len(CASES), [SamplingParams(**shared, **ours) for ours, _ in CASES])
    requests = [
        Request(PROMPT, SamplingParams(**shared, **ours, logprobs=-1, prompt_logprobs=0), script=own.token_ids)
        for (ours, _), own in zip(CASES, wanted, strict=True)
    ]
    with LLM(tiny_qwen3, device="cpu", logprobs_mode=mode, max_logprobs=-1, **ORACLE, **PROBE) as llm:
        results = llm.run(requests)
    assert ids_of(results) == ids_of(wanted)

    normalised = (lambda scores: scores) if mode.endswith("logits") else (lambda scores: scores.log_softmax(-1))
    for result, (_, processors) in zip(results, CASES, strict=True):
        assert result.accepted_tokens > 2
        ids = torch.tensor([PROMPT + result.token_ids])
        logits = reference_model(tiny_qwen3)(ids).logits[0].detach()
        for position, entry in enumerate(result.prompt_logprobs[1:]):
            assert entry.logprob == pytest.approx(normalised(logits[position])[entry.token_id].item(), abs=1e-4)
        for position, entry in enumerate(result.logprobs, len(PROMPT)):
            scores = logits[None, position - 1]
            for processor in processors if mode.startswith("processed") else ():
                scores = processor(ids[:, :position], scores)
            found = torch.tensor([entry.top[token] for token in range(VOCAB_SIZE)])
            torch.testing.assert_close(found, normalised(scores[0]), atol=1e-4, rtol=0)
            assert entry.logprob == entry.top[entry.token_id] > -torch.inf
