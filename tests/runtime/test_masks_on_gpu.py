"""Thinking budgets and processed logprobs on a card, in graphs and under drafts, against the same engine on the CPU."""

import pytest
import torch

from enfilade import LLM, Request, SamplingParams
from tests.checkpoints import write_tiny
from tests.probes import ORACLE, PROBE
from tests.runtime.chat_models import write_family
from tests.runtime.helpers import ids_of
from tests.runtime.test_logprobs_modes import CASES, PROMPT
from tests.runtime.test_thinking_budget import CLOSE, OPEN, budgeted

pytestmark = pytest.mark.gpu
SMALL = {"dtype": "float32", "max_num_seqs": 12, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 40}
BUDGETS = range(7)


def test_budgets_and_processed_logprobs_are_the_cpus_and_no_step_waits_for_the_device(tmp_path):
    model = write_family(write_tiny(tmp_path, num_hidden_layers=2, head_dim=64), "qwen3.5")
    options = SMALL | {"logprobs_mode": "processed_logprobs"}
    asked = [([5, 6, OPEN], budgeted(budget, 16, logprobs=0)) for budget in BUDGETS]
    asked += [(PROMPT, SamplingParams(seed=2, max_tokens=20, ignore_eos=True, logprobs=0, **own)) for own, _ in CASES]
    with LLM(model, device="cpu", **options) as llm:
        wanted = llm.run([Request(prompt, params) for prompt, params in asked])

    requests = [Request(*entry, script=own.token_ids) for entry, own in zip(asked, wanted, strict=True)]
    with LLM(model, **options, **ORACLE, **PROBE) as llm:
        assert len(llm.engine.ranks._worker.graphs) > 0
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = llm.run(requests)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert ids_of(results) == ids_of(wanted)
    assert [result.token_ids.index(CLOSE) for result in results[: len(BUDGETS)]] == list(BUDGETS)
    for result, own in zip(results, wanted, strict=True):
        assert result.accepted_tokens > 0
        logprobs = [entry.logprob for entry in result.logprobs]
        assert logprobs == pytest.approx([entry.logprob for entry in own.logprobs], abs=1e-3)
