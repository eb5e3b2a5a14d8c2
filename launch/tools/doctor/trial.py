"""Steps that call every op at real shapes: a few layers of some models, with random weights and their drafters."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from enfilade.kernels import backends, ops
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.fixed_pages import fixed_pages
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.hardware import has_fp8_cores
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import configure
from enfilade.runtime.inventory import contents
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.overrides import with_overrides
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.models import model_class
from enfilade.runtime.rank.inputs import prepare_inputs
from enfilade.runtime.rank.round import Round
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Admission, Chunk, RowParams

_SHORT, _LONG, _ROOM = 512, 2304, 212
"""Contexts, and what a prompt leaves of them. The long one reaches the matmuls that only long prefills fuse."""
_DFLASH2 = {"mask_token_id": 0, "target_layer_ids": [0], "conv_group_size": 16, "conv_kernel_size": 2}
_DFLASH2 |= {"selector_rank": 256, "selector_top_k": 16}
_DEEPSEEK = {"num_hidden_layers": 2, "compress_ratios": [4, 128, 0], "num_hash_layers": 1, "n_routed_experts": 32}
_DEEPSEEK |= {"dspark_target_layer_ids": [1], "index_topk": 64}  # Few enough that the indexer has to choose.
_HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 32768}
_MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 2048}
_MOE |= {"num_experts": 16, "moe_intermediate_size": 768}
_SMALL = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 768, "vocab_size": 4096}
"""For the families that are tried only for their own norms and caps."""
_GEMMA = {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "final_logit_softcapping": 30}
_GEMMA |= {"sliding_window": 128, "sliding_window_pattern": 1}
_MINIMAX = {"architectures": ["MiniMaxM2ForCausalLM"], "model_type": "minimax_m2", "num_local_experts": 16}
_FP8 = {"type": "float", "num_bits": 8}
_LAYOUTS = [
    _FP8,
    _FP8 | {"block_structure": [128, 128]},
    {"num_bits": 8},
    {"num_bits": 4, "group_size": 128, "symmetric": False},
    {"type": "float", "num_bits": 4, "group_size": 32},
    {"type": "float", "num_bits": 4, "group_size": 16},
]
"""The weights of each layer of the quantised models, in the words of compressed-tensors."""
_BATCH = 40
"""The rows of a step between a round and a prefill. Quantised weights have kernels for each of the three."""
_LARGEST_VOCABULARY = 32768
"""Of a given model's, no more is tried. The reference would hold all of the head in float32."""


class Trial(NamedTuple):
    config: EngineConfig
    ranks: list[int]


def model_trial(options: EngineOptions) -> Trial:
    """A model with a stage for each layer, and a rank of each stage whose tensors are unlike those before it."""
    model = read_model_info(options.model, None)
    vocab_size = min(model.vocab_size, _LARGEST_VOCABULARY)
    model = replace(model, vocab_size=vocab_size, raw={**model.raw, "vocab_size": vocab_size})
    family = model_class(model.architecture)
    options = replace(
        options,
        pipeline_parallel_size=family.depth_and_width(model)[0],
        max_model_len=min(family.max_positions(model), _SHORT),
        speculative_config={"method": "ngram", "num_speculative_tokens": 7},
    )
    config = configure(options, model, "cuda", 1, "float16")
    ranks: dict[frozenset[Any], int] = {}
    for rank in range(0, config.num_ranks, options.tensor_parallel_size):
        stage = Stage.build(config, Alone(config.parallel_state(rank)), Survey(torch.float16))
        ranks.setdefault(frozenset((tensor.shape, tensor.dtype) for tensor in contents(stage, torch.Tensor)), rank)
    return Trial(config, list(ranks.values()))


def run_trial(device: torch.device, dtype: str, given: Trial | None = None) -> None:
    """Of a given model, or else of the built-in ones. On the meta device it takes no memory."""
    is_triton = device.type == "cuda" and ops.backend_name(device) == backends.TRITON
    fp8_activations = is_triton and has_fp8_cores(torch.cuda.get_device_capability(device))
    invariant = backends.chosen.invariant
    for config, ranks in [given] if given else (Trial(config, [0]) for config in _configs(dtype)):
        options = replace(config.options, batch_invariant=invariant)
        config = replace(config, options=options, dtype=dtype, fp8_activations=fp8_activations and not invariant)
        for rank in ranks:
            _run_steps(config, rank, device)


def _run_steps(config: EngineConfig, rank: int, device: torch.device) -> None:
    """A prefill, a plain step and a round."""
    kind, mesh = getattr(torch, config.dtype), Alone(config.parallel_state(rank))
    weights = Survey(kind) if device.type == "meta" else Loader(None, device, kind, 0, lambda _: None)
    longest = config.max_model_len
    length = max(longest - _ROOM, longest // 2)
    stage = Stage.build(config, mesh, weights)
    pages = fixed_pages(config, mesh.parallel, stage, longest, length)
    runner = Round(config, mesh.parallel, stage, 1, pages.per_row, 0, device, pages.sliding_groups)
    for tensor in runner.state.values():
        tensor.zero_()
    prompt = [i * i % 97 * 331 % config.model.vocab_size for i in range(length)]
    params = RowParams(length, longest, temperature=0.5)
    if mesh.parallel.tp > 1:  # So that shards need all their exchanges.
        params = params._replace(top_p=0.9, unseeded=True)
    runner.table.admit([Admission(1, 1, prompt, (), 0, (), params)])
    pages.assign(runner.table, 1)

    def run(rows: list[int], width: int, chunks: list[Chunk], sampled: int) -> None:
        inputs = prepare_inputs(rows, width, chunks, sampled, bool(rows), device)
        received = {} if mesh.parallel.is_first else runner.stage.intermediates
        tokens = inputs.plan.num_tokens
        runner.run(inputs, {name: spec.zeros(tokens, device).normal_() for name, spec in received.items()})

    start = 0
    if (config.options.quantization or config.model.raw.get("quantization_config")) and length > _BATCH:
        run([], 1, [Chunk(1, 0, _BATCH)], 0)
        start = _BATCH
    run([], 1, [Chunk(1, start, length - start)], 1)
    runner.sampler = runner.sampler._replace(gathered_per_exchange=0)  # Shards sample as in a large step.
    for width in (1, config.max_drafts + 1):
        run([1], width, [], 1)


def _every_layout() -> dict[str, Any]:
    """The part of a config that gives each layer another format."""
    groups = {
        f"group_{layer}": {"targets": [rf"re:.*layers\.{layer}\."], "weights": weights, "input_activations": _FP8}
        for layer, weights in enumerate(_LAYOUTS)
    }
    quantization = {"quant_method": "compressed-tensors", "config_groups": groups}
    return {"num_hidden_layers": len(_LAYOUTS), "vocab_size": _LARGEST_VOCABULARY, "quantization_config": quantization}


def _configs(dtype: str) -> Iterator[EngineConfig]:
    with tempfile.TemporaryDirectory() as scratch:

        def folder(name: str, **changes: Any) -> str:
            path = Path(tempfile.mkdtemp(dir=scratch))
            raw = json.loads((SHAPES / name / "config.json").read_text())
            (path / "config.json").write_text(json.dumps(with_overrides(raw, changes)))
            return str(path)

        qwen3 = EngineOptions(folder("qwen3-4b", num_hidden_layers=2), max_model_len=_SHORT, batch_invariant=False)
        block = {"num_hidden_layers": 1, "num_target_layers": 2, "block_size": 8, "dflash_config": _DFLASH2}
        dflash2 = folder("qwen3-4b-dflash", architectures=["DFlash2DraftModel"], **block)
        deepseek = replace(qwen3, model=folder("deepseek-v4-flash-0731", **_DEEPSEEK), tensor_parallel_size=4)
        hybrid = replace(qwen3, model=folder("qwen3.8-27b", **_HYBRID), tensor_parallel_size=2)
        quantized = replace(qwen3, model=folder("qwen3-4b", **_every_layout()), max_model_len=_LONG)
        quantized_moe = replace(qwen3, model=folder("qwen3-4b", **_every_layout(), **_MOE))
        for options, drafter, count in (
            (replace(qwen3, max_model_len=_LONG), {"method": "ngram"}, 7),
            (replace(qwen3, kv_cache_dtype="fp8"), {"model": dflash2}, 7),
            (deepseek, {"method": "dspark"}, 5),
            (hybrid, {"method": "mtp"}, 7),
            (quantized, {"method": "ngram"}, 7),
            (quantized_moe, {"method": "ngram"}, 7),
            (replace(qwen3, model=folder("qwen3-4b", **_SMALL, **_GEMMA)), {"method": "ngram"}, 7),
            (replace(qwen3, model=folder("qwen3-4b", **_SMALL, **_MINIMAX)), {"method": "ngram"}, 7),
        ):
            options = replace(options, speculative_config=drafter | {"num_speculative_tokens": count})
            yield configure(options, read_model_info(options.model, None), "cuda", 1, dtype)
