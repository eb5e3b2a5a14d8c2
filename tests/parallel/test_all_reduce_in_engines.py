"""Engines whose ranks share a GPU, or emulate the custom all-reduce on the CPU."""

import json
import logging
import os
import signal
from contextlib import closing

import pytest
import torch

from enfilade import LLM, Request, SamplingParams
from enfilade.parallel.ray.records import state_folder
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.replicas.start import start_engines
from tests.invariant.harness import GPU_BACKENDS, on_gpu
from tests.invariant.kinds import KINDS
from tests.oracle import random_ids, reference_model
from tests.waiting import eventually

SMALL = {"max_num_seqs": 2, "max_model_len": 64, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 32}
SMALL |= {"show_progress": False, "enable_prefix_caching": False, "logprobs_mode": "raw_logits", "max_logprobs": -1}
LOGIT_ERROR = {"float32": 1e-5, "float16": 0.006, "bfloat16": 0.04}
ON_CPU = pytest.param({"device": "cpu", "dtype": "float32"}, marks=pytest.mark.full, id="emulator")
ON_GPUS = [
    pytest.param(on_gpu(kernels) | {"share_gpus": True}, marks=pytest.mark.gpu, id=kernels) for kernels in GPU_BACKENDS
]


@pytest.fixture
def model(tmp_path, options):
    return KINDS["dense"].write(tmp_path, options["device"] == "cuda")


def logits(llm):
    """Of a prompt's last position, and of two decode steps, whose tokens are given."""
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=-1)
    (result,) = llm.run([Request(random_ids(0, 20), params, script=random_ids(1, 3), forced=True)])
    return torch.tensor([[entry.top[token] for token in range(len(entry.top))] for entry in result.logprobs])


@pytest.mark.parametrize("options", [ON_CPU, *ON_GPUS])
def test_both_fused_forms_run_and_give_transformers_logits(model, options):
    with LLM(model, tp=2, worker_cls="tests.parallel.workers:BothForms", **SMALL, **options) as llm:
        found, forms = logits(llm), llm.engine.ranks.call("forms_launched")
    assert forms == [["1 fused", "1 plain", "2 fused", "2 plain"]] * 2  # The embedding's sum is plain.
    with torch.no_grad():
        wanted = reference_model(model)(torch.tensor([random_ids(0, 20) + random_ids(1, 3)[:2]])).logits[0, -3:]
    errors = (found - wanted).norm(dim=1) / wanted.norm(dim=1)
    print(errors)
    assert errors.max() < LOGIT_ERROR[options["dtype"]]


@pytest.mark.parametrize("options", [ON_CPU, ON_GPUS[0]])
def test_a_recovery_keeps_the_limits_although_their_file_is_lost(model, options, caplog):
    for file in state_folder().glob("all-reduce/*.json"):
        file.unlink()
    with (
        caplog.at_level(logging.INFO, "enfilade"),
        LLM(model, tp=2, worker_cls="tests.parallel.workers:Counting", **SMALL, **options) as llm,
    ):
        wanted, limits = logits(llm), llm.engine.ranks.call("all_reduce_limits")
        (file,) = state_folder().glob("all-reduce/*.json")
        assert f"timed, and stored in {file}" in caplog.text
        stored = json.loads(file.read_text())
        print(stored)
        assert limits == [[stored["one_shot"], stored["two_shot"]]] * 2 and any(limits[0])
        file.unlink()
        os.kill(llm.engine.rank_status()[1].pid, signal.SIGKILL)
        eventually(lambda: llm.engine.trouble or llm.engine.restarts, 30)
        assert torch.equal(logits(llm), wanted)
        assert llm.engine.ranks.call("all_reduce_limits") == limits and not file.exists()


@pytest.mark.full
def test_every_replica_and_a_restarted_engine_take_the_limits_of_replica_0(tiny_qwen3):
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 2, "device": "cpu"}
    options = EngineOptions(str(tiny_qwen3), worker_cls="tests.parallel.workers:Disagreeing", **layout, **SMALL)

    def limits(replicas):
        pids = [rank.pid for replica in replicas for rank in replica.ranks]
        return [json.loads((state_folder() / f"limits-{pid}").read_text()) for pid in pids]

    with closing(start_engines(options)) as engines:
        before = engines.replica_status()
        wanted = [[before[0].ranks[0].pid, 0]] * 4
        assert limits(before) == wanted
        os.kill(before[0].pid, signal.SIGKILL)
        eventually(lambda: (now := engines.replica_status()[0]).pid != before[0].pid and now.state == "serving", 400)
        after = engines.replica_status()
        assert after[0].ranks[0].pid != before[0].ranks[0].pid and limits(after) == wanted
