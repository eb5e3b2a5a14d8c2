"""How the route for Volta is chosen, and Llama's family and its drafters on it."""

import pytest
import torch

from enfilade import LLM, SamplingParams
from enfilade.runtime.config import resolve
from enfilade.runtime.config.hardware import GpuInfo, Hardware
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError
from tests.checkpoints import write_tiny
from tests.kernels.emulator.worker import ON_SM70, sm70_anywhere
from tests.oracle import logprobs, random_ids
from tests.runtime.drafters.narrow import VOCABULARY, write_narrow_drafter, write_narrow_target
from tests.runtime.drafters.tiny import DRAFTS, Traced
from tests.runtime.helpers import greedy_params

V100, H100 = GpuInfo("Tesla V100", False, 2**35), GpuInfo("H100", True, 2**36)
SMALL = {"max_model_len": 128, "max_num_seqs": 12, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 256}


@pytest.fixture
def resolved(tiny_qwen3, monkeypatch):
    def on(cards, **options):
        monkeypatch.setattr(resolve, "find_hardware", lambda _: Hardware(None, int(bool(cards)), cards))
        return resolve.resolve(EngineOptions(tiny_qwen3, **options))

    return on


@pytest.mark.parametrize(
    ("cards", "options", "route", "dtype"),
    [
        (V100, {}, "sm70", "float16"),
        (H100, {}, "triton", "bfloat16"),
        (H100, {"kernels": "sm70"}, "sm70", "float16"),
        (H100, {"dtype": "half"}, "triton", "float16"),
        (None, {}, None, "float32"),
    ],
)
def test_the_route_follows_the_card_and_the_flag(resolved, cards, options, route, dtype):
    config = resolved(cards, **options)
    assert (config.kernels, config.dtype) == (route, dtype)


@pytest.mark.parametrize(
    ("cards", "options", "cause"),
    [
        (V100, {"dtype": "bfloat16"}, "Tesla V100 has no bfloat16"),
        (V100, {"dtype": "float32"}, "are for float16, not float32"),
        (V100, {"kernels": "triton"}, "need Ampere or later"),
        (H100, {"kernels": "sm70", "dtype": "bfloat16"}, "are for float16, not bfloat16"),
        (None, {"kernels": "sm70"}, "needs a CUDA GPU"),
        (H100, {"kernels": "sm75"}, "kernels must be"),
    ],
)
def test_what_a_route_cannot_do_is_refused(resolved, cards, options, cause):
    with pytest.raises(ConfigError, match=cause):
        resolved(cards, **options)


def test_ranks_get_the_kernel_cache_as_an_absolute_path(resolved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENFILADE_KERNEL_CACHE", "other")
    assert resolved(V100, kernel_cache="kernels").kernel_cache == str(tmp_path / "kernels")
    assert resolved(V100).kernel_cache == str(tmp_path / "other")


@sm70_anywhere
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_logprobs_agree_with_transformers(tmp_path, family):
    experts = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 28, "norm_topk_prob": True}
    extra = experts if family == "qwen3_moe" else {"attention_bias": True, "mlp_bias": True, "hidden_size": 60}
    folder, prompt = write_tiny(tmp_path, family, tokenizer=False, num_hidden_layers=2, **extra), random_ids(0, 70)
    with LLM(folder, show_progress=False, **SMALL, **ON_SM70) as llm:
        result = llm.generate([prompt], greedy_params(4, logprobs=0, prompt_logprobs=0))[0]
    entries = result.prompt_logprobs[1:] + result.logprobs
    wanted = logprobs(folder, prompt + result.token_ids)
    errors = torch.tensor([entry.logprob - line[entry.token_id] for entry, line in zip(entries, wanted, strict=False)])
    assert max(errors.abs().quantile(0.9), errors[-4:].abs().median()) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DRAFTS)
def test_drafters_propose_nearly_what_float32_does(tmp_path, kind):
    target, trace = write_narrow_target(tmp_path / "target"), tmp_path / "trace"
    drafter, prompts = write_narrow_drafter(target, kind, tmp_path), [random_ids(i, 30, VOCABULARY) for i in range(48)]
    firsts = []
    for options in ({"device": "cpu"}, ON_SM70):
        with Traced(target, drafter, trace, DRAFTS[kind], prefix_checkpoint_bytes=2**21, **SMALL, **options) as llm:
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=20))
            firsts.append([(result.token_ids[0], llm.rounds(result)[0][1]) for result in results])
    assert sum(ours == theirs for ours, theirs in zip(*firsts, strict=True)) >= 42
