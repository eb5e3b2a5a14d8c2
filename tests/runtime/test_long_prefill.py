"""Chunks so long that their products add themselves to the stream, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from enfilade import LLM
from enfilade.runtime.layers.linear import FUSED_ADD_ROWS
from tests import oracle
from tests.checkpoints import write_tiny
from tests.runtime.helpers import greedy_params

IDS = oracle.random_ids(0, 2 * FUSED_ADD_ROWS + 70)
SHAPES = {"num_hidden_layers": 2, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
OPTIONS = {"max_num_batched_tokens": FUSED_ADD_ROWS + 3, "max_num_seqs": 1, "num_gpu_blocks_override": 300}


def write(folder, **config):
    return write_tiny(folder, tokenizer=False, max_position_embeddings=len(IDS) + 1, **SHAPES, **config)


def of_the_prompt(logprobs):
    return logprobs[torch.arange(len(IDS) - 1), IDS[1:]]


def errors(folder, **options):
    with LLM(folder, show_progress=False, **OPTIONS, **options) as llm:
        (result,) = llm.generate([IDS], greedy_params(1, prompt_logprobs=0))
    found = torch.tensor([entry.logprob for entry in result.prompt_logprobs[1:]])
    return (found - of_the_prompt(oracle.logprobs(folder, IDS))).abs()


@pytest.mark.parametrize(
    ("config", "layout"),
    [({"attention_bias": True}, {}), *(pytest.param({}, {kind: 2}, marks=pytest.mark.full) for kind in ("pp", "tp"))],
)
def test_float32_is_right(tmp_path, config, layout):
    assert errors(write(tmp_path, **config), device="cpu", **layout).max() < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("kernels", "dtype"), [("triton", "bfloat16"), ("triton", "float16"), ("sm70", "float16")])
def test_sixteen_bits_are_as_near_to_float32_as_transformers_is(tmp_path, kernels, dtype):
    model = AutoModelForCausalLM.from_pretrained(folder := write(tmp_path), dtype=dtype).cuda()
    theirs = model(torch.tensor([IDS]).cuda()).logits[0].float().log_softmax(-1).cpu()
    theirs = of_the_prompt(theirs - oracle.logprobs(folder, IDS)).abs()
    ours = errors(folder, kernels=kernels, dtype=dtype)
    assert ours.mean() < theirs.mean() and ours.max() < 2 * theirs.max()
