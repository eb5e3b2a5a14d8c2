"""Over gRPC, every layout gives transformers' ids, and the same seeded samples, with or without drafts."""

import os
import signal
from functools import cache

import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from smg_grpc_proto import vllm_engine_pb2 as pb

from tests import oracle
from tests.checkpoints import SMOL
from tests.launch.clients import NGRAM, NOT_SERVING, SERVING, refusal, serving, split

SMALL = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 128}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "top_k": 50}


@cache
def cases(model):
    """Requests, each with the ids that it must give: transformers' if greedy, and one plain rank's if sampled."""
    if model == SMOL:
        from transformers import AutoTokenizer

        texts = "red green blue, red green blue, red green blue, red", "The capital of France is", "def add(a, b):"
        prompts, count = AutoTokenizer.from_pretrained(model)(list(texts)).input_ids, 12
    else:
        prompts, count = [oracle.random_ids(seed, size) for seed, size in enumerate((1, 17, 90))], 64
    greedy = [(prompt, {"temperature": 0, "max_tokens": count}) for prompt in prompts]
    sampled = [(prompt, SAMPLED | {"seed": seed, "max_tokens": count}) for seed, prompt in enumerate(prompts[:2])]
    expected = [oracle.greedy(model, prompt, count) for prompt in prompts]
    with serving(model, enable_prefix_caching=False, **SMALL) as client:
        samples = [list(client.complete(prompt, **sampling).output_ids) for prompt, sampling in sampled]
    assert samples != expected[:2]
    return greedy + sampled, expected + samples


@pytest.mark.parametrize(
    ("family", "pp", "tp", "drafts"),
    [
        ("qwen3", 1, 1, False),
        ("qwen3", 1, 1, True),
        ("qwen3", 2, 1, True),
        pytest.param("smol", 2, 1, True, marks=pytest.mark.full),
        *(pytest.param("smol", 1, 1, drafts, marks=pytest.mark.full) for drafts in (False, True)),
        *(
            pytest.param(family, *layout, marks=pytest.mark.full)
            for family in ("qwen3", "smol")
            for layout in ((2, 1, False), (2, 2, False), (2, 2, True))
        ),
    ],
)
def test_ids_depend_on_neither_layout_drafts_nor_company(family, pp, tp, drafts, tiny_qwen3):
    model = SMOL if family == "smol" else tiny_qwen3
    requests, expected = cases(model)
    with serving(model, pp=pp, tp=tp, speculative_config=NGRAM if drafts else None, **SMALL) as client:
        calls = [client.start(prompt, **sampling) for prompt, sampling in requests]
        together = [split(call) for call in calls]
        steps_together = client.engine.stats().steps
        alone = [split(client.start(prompt, **sampling)) for prompt, sampling in requests]
        assert steps_together < client.engine.stats().steps - steps_together, "the requests shared no step"
    for run in (alone, together):
        assert [[token for chunk in chunks for token in chunk.token_ids] for chunks, _ in run] == expected
        assert [list(complete.output_ids) for _, (complete,) in run] == expected
        accepted = sum(complete.spec_accepted_tokens for _, (complete,) in run)
        drafted = sum(complete.spec_draft_tokens for _, (complete,) in run)
        assert 0 < accepted <= drafted if drafts else accepted == drafted == 0
        assert sum(len(chunk.token_ids) - 1 for chunks, _ in run for chunk in chunks) == accepted


def test_a_killed_rank_is_named_by_calls_and_by_health(roomy_qwen3):
    worker = "tests.launch.workers:FindableWorker"
    options = {"pp": 2, "max_num_seqs": 2, "max_restarts": 0, "worker_cls": worker}
    with serving(roomy_qwen3, speculative_config=NGRAM, **options) as client:
        pids = client.engine.ranks.call("pid")
        watch = client.health.Watch(health_pb2.HealthCheckRequest(), timeout=120)
        assert next(watch).status == SERVING
        call = client.endless(timeout=60)
        os.kill(pids[1], signal.SIGKILL)

        for action in (lambda: list(call), lambda: client.complete([1], max_tokens=1)):
            code, details = refusal(action)
            assert code == StatusCode.UNAVAILABLE and details.startswith("rank 1 died")
        assert next(watch).status == client.status() == NOT_SERVING
        health = client.stub.HealthCheck(pb.HealthCheckRequest())
        assert not health.healthy and health.message.startswith("rank 1 died")
        assert client.stub.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 0
