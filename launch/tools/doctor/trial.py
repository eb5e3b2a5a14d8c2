"""Steps that call every op at real shapes: a few layers of three models, with random weights and their drafters."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import configure
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.weights import Loader, Survey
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


def run_trial(device: torch.device, dtype: str) -> None:
    """A prefill, a plain step and a round of each. On the meta device it takes no memory."""
    for config in _configs(dtype):
        kind, mesh = getattr(torch, dtype), Alone(config.parallel_state(0))
        weights = Survey(kind) if device.type == "meta" else Loader(None, device, kind, 0, lambda _: None)
        longest = config.max_model_len
        pages, length = longest // config.options.block_size, longest - _ROOM
        runner = Round(config, mesh.parallel, Stage.build(config, mesh, weights), 1, pages, 0, device)
        for tensor in runner.state.values():
            tensor.zero_()
        prompt = [i * i % 97 * 331 for i in range(length)]
        runner.table.admit([Admission(1, 1, prompt, (), 0, None, RowParams(length, longest, temperature=0.5))])
        runner.table.add_pages([(1, i, pages - i) for i in range(pages)])
        runner.run(prepare_inputs([], 1, [Chunk(1, 0, length)], 1, False, device), {})
        for width in (1, config.max_drafts + 1):
            runner.run(prepare_inputs([1], width, [], 1, True, device), {})


def _configs(dtype: str) -> Iterator[EngineConfig]:
    with tempfile.TemporaryDirectory() as scratch:

        def folder(name: str, **changes: Any) -> str:
            (path := Path(scratch, name)).mkdir()
            raw = json.loads((SHAPES / name / "config.json").read_text())
            (path / "config.json").write_text(json.dumps(raw | changes))
            return str(path)

        qwen3 = EngineOptions(folder("qwen3-4b", num_hidden_layers=2), max_model_len=_SHORT)
        block = {"num_hidden_layers": 1, "num_target_layers": 2, "block_size": 8, "dflash_config": _DFLASH2}
        dflash2 = folder("qwen3-4b-dflash", architectures=["DFlash2DraftModel"], **block)
        deepseek = replace(qwen3, model=folder("deepseek-v4-flash-0731", **_DEEPSEEK), tensor_parallel_size=4)
        hybrid = replace(qwen3, model=folder("qwen3.8-27b", **_HYBRID), tensor_parallel_size=2)
        for options, drafter, count in (
            (replace(qwen3, max_model_len=_LONG), {"method": "ngram"}, 7),
            (replace(qwen3, kv_cache_dtype="fp8"), {"model": dflash2}, 7),
            (deepseek, {"method": "dspark"}, 5),
            (hybrid, {"method": "ngram"}, 7),
        ):
            options = replace(options, speculative_config=drafter | {"num_speculative_tokens": count})
            yield configure(options, read_model_info(options.model, None), "cuda", 1, dtype)
