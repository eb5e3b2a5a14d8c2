"""A small random model at the user's layout, against the same weights on one rank."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from enfilade.launch.output import layout_name
from enfilade.launch.tools.doctor.report import Finding
from enfilade.launch.tools.gate.judge import ASKED, EXACT_LIMITS, FIXED_LIMITS, Figures, Top, distance
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.llm import LLM
from enfilade.runtime.sampling.params import SamplingParams

_VOCABULARY, _CONTEXT, _NEW_TOKENS = 2048, 640, 8
_PROMPT_LENGTHS = 3, 40, 600
"""The longest makes messages that are sliced between stages, and too large for the one-shot all-reduce."""
_SHARED_OPTIONS = "device", "ray_address", "share_gpus", "kernels", "kernel_cache", "batch_invariant", "worker_cls"


class Answers(NamedTuple):
    sequences: list[list[int]]
    """Each prompt with its new tokens."""
    tops: list[Top]
    """The logprobs at the new tokens' positions."""
    dtype: str


def answer_at_layout(options: EngineOptions) -> Answers:
    draw = random.Random(0)
    prompts = [draw.choices(range(_VOCABULARY), k=length) for length in _PROMPT_LENGTHS]
    params = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, logprobs=ASKED)
    with _engine(options, options.pipeline_parallel_size, options.tensor_parallel_size) as llm:
        results, dtype = llm.generate(prompts, params, use_tqdm=False), llm.engine.config.dtype
    sequences = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    return Answers(sequences, [entry.top for result in results for entry in result.logprobs or ()], dtype)


def compare_with_one_rank(options: EngineOptions, answers: Answers) -> Finding:
    """The one rank scores the layout's tokens, so that a near tie cannot derail a sequence."""
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=ASKED)
    with _engine(options, 1, 1) as llm:
        results = llm.generate(answers.sequences, params, use_tqdm=False)
    expected = [entry.top for result in results for entry in (result.prompt_logprobs or [])[-_NEW_TOKENS:]]
    if options.batch_invariant:
        limits = Figures(0, 0, 0)
    else:
        limits = EXACT_LIMITS if answers.dtype == "float32" else FIXED_LIMITS
    found = distance(expected, answers.tops)
    layout = layout_name(options.pipeline_parallel_size, options.tensor_parallel_size, 1)
    text = f"at {layout} in {answers.dtype}, logprobs are {found.figures.mean:.1e} from one rank's on average"
    if faults := found.faults(limits):
        text += f"\nover the limits of `launch gate`: {', '.join(faults)}"
    return Finding("small model", text, not faults)


@contextmanager
def _engine(options: EngineOptions, pp: int, tp: int) -> Iterator[LLM]:
    """The shape follows the user's layout, whatever this engine's is. Random weights are the same in any layout."""
    shards = options.tensor_parallel_size
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": _CONTEXT,
        "num_hidden_layers": max(options.pipeline_parallel_size, 2),
        "hidden_size": 512,
        "intermediate_size": 256 * shards,
        "num_attention_heads": 2 * shards,
        "num_key_value_heads": shards,
        "head_dim": 128,
    }
    settings = {name: getattr(options, name) for name in _SHARED_OPTIONS}
    settings |= {"max_num_seqs": len(_PROMPT_LENGTHS), "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 64}
    settings |= {"load_format": "dummy", "max_logprobs": ASKED, "max_restarts": 0, "show_progress": False}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(folder, pp=pp, tp=tp, **settings) as llm:
            yield llm
