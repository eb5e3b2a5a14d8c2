"""Tiny drafters for the tiny target, in the published schemas, and ways to watch them run."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from enfilade import LLM
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.loader.weights import Loader
from enfilade.runtime.rank.stage import Stage
from tests.checkpoints import TINY
from tests.probes import PROBE

WINDOW = 12
# The heads and the RoPE are not the target's, and the taps are out of order and on three of four stages.
BODY = {
    "model_type": "qwen3",
    "vocab_size": TINY["vocab_size"],
    "hidden_size": TINY["hidden_size"],
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "num_target_layers": TINY["num_hidden_layers"],
}
COMMON = {"mask_token_id": 19, "target_layer_ids": [3, 0, 1]}
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 24, "selector_top_k": 16}
MARKOV = {"markov_rank": 20, "enable_confidence_head": True, "confidence_head_with_markov": True}
CONFIGS = {
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "block_size": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "dflash_config": COMMON,
        **SLIDING,
    },
    "dflash2": {
        "architectures": ["DFlash2DraftModel"],
        "is_causal": False,
        "layer_types": ["sliding_attention"] * 2,
        "dflash_config": COMMON | SELECTOR | {"block_size": 8},
        **SLIDING,
    },
    "dspark": {
        "architectures": ["DSparkDraftModel"],
        "block_size": 7,
        "layer_types": ["full_attention"] * 2,
        "dflash_config": COMMON | MARKOV | {"projector_type": "dspark"},
    },
}
DRAFTS = {"dflash": 5, "dflash2": 7, "dspark": 7}


def tiny_config(kind, nested=(), **top):
    config = BODY | CONFIGS[kind] | top
    return config | {"dflash_config": config["dflash_config"] | dict(nested)}


def save(folder: Path, config, tensors=None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def drafter_shapes(target, drafter):
    """The tensors that the engine reads from a drafter, found from its config alone."""
    shapes = {}

    class Recorder(Loader):
        def slice_of(self, name, shape, index, draw=None):
            shapes[name] = shape
            return torch.empty(shape, device="meta")[index]

        def read_integers(self, name, shape, below=None):
            return torch.empty(shape, dtype=torch.int64, device="meta")

    options = EngineOptions(target, load_format="dummy", device="cpu", speculative_config={"model": drafter})
    Stage.build(
        resolve(options), Mesh(ParallelState()), Recorder(None, torch.device("meta"), torch.float32, 0, lambda _: None)
    )
    return {name.removeprefix("drafter."): shape for name, shape in shapes.items() if name.startswith("drafter.")}


def save_random(folder, config, target):
    """A drafter with random weights, made without the oracles' packages."""
    generator = torch.Generator().manual_seed(0)
    noise = {
        name: torch.randn(s, generator=generator) for name, s in drafter_shapes(target, save(folder, config)).items()
    }
    return save(folder, config, {n: t / t.shape[-1] ** 0.5 if t.ndim == 2 else 1 + 0.2 * t for n, t in noise.items()})


class Traced(LLM):
    """An engine with a drafter, and its trace of rounds."""

    def __init__(self, target, drafter, trace: Path, drafts, settings=(), **options):
        speculative = {"method": "dflash", "model": drafter, "num_speculative_tokens": drafts} | dict(settings)
        options = {"dtype": "float32", "max_num_seqs": 16} | PROBE | options
        if (stages := options.get("pp", 1)) > 1:  # Evenly, so that the taps are on several.
            raw = json.loads(Path(target, "config.json").read_text())
            depth = raw.get("text_config", raw)["num_hidden_layers"]
            options["pp_layer_partition"] = [len(ParallelState(stages, 1, i).layers(depth)) for i in range(stages)]
        super().__init__(target, speculative_config=speculative, trace_rounds=trace, **options)
        self.trace = trace

    def rounds(self, result):
        return read_rounds(self.trace, result)


def read_rounds(trace: Path, result):
    """(anchor's position, drafts, accepted) for each of a request's rounds."""
    lines = map(json.loads, trace.read_text().splitlines())
    return [(r["position"], r["drafts"], r["accepted"]) for r in lines if r["request_id"] == result.request_id]
