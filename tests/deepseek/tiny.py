"""Tiny DeepSeek-V4 checkpoints under the published names and types, with every parameter randomised.

transformers cannot write this layout, so the table of tensors is spelt out here, apart from the loader's.
"""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.checkpoints import write_byte_tokenizer

VOCAB_SIZE = 384
# Each half has all three kinds of attention. The indexer starts to choose at 36 tokens.
TINY = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "float32",
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "tie_word_embeddings": False,
    "hidden_size": 128,
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 6,
    "compress_ratios": [0, 4, 128, 4, 128, 0],
    "num_nextn_predict_layers": 1,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 4,
    "o_lora_rank": 128,
    "sliding_window": 16,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 8,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 128,
    "num_hash_layers": 4,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
DSPARK = {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 300,
    "dspark_target_layer_ids": [2, 4, 5],
    "dspark_markov_rank": 32,
}
QUANTISED = {
    "expert_dtype": "fp4",
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}


class _Writer:
    def __init__(self, config, seed):
        self.config, self.tensors, self.generator = config, {}, torch.Generator().manual_seed(seed)
        self.packed = "quantization_config" in config

    def normal(self, name, *shape, deviation=None, mean=0.0, dtype=torch.bfloat16):
        deviation = shape[-1] ** -0.5 if deviation is None else deviation
        values = torch.randn(shape, generator=self.generator) * deviation + mean
        self.tensors[name] = values.to(dtype if self.packed else torch.float32)

    def norm(self, name, size):
        self.normal(f"{name}.weight", size, deviation=0.1, mean=1)

    def linear(self, name, outputs, inputs, gain=1.0, fp4=False):
        if not self.packed:
            return self.normal(f"{name}.weight", outputs, inputs, deviation=gain * inputs**-0.5)
        if fp4:
            codes = torch.randint(-128, 128, (outputs, inputs // 2), generator=self.generator, dtype=torch.int8)
        else:
            codes = (torch.randn(outputs, inputs, generator=self.generator) * 64).to(torch.float8_e4m3fn)
        middle = 127 + round(math.log2(gain * inputs**-0.5 / (3 if fp4 else 64)))
        blocks = (outputs, inputs // 32) if fp4 else (outputs // 128, inputs // 128)
        scales = torch.randint(middle - 1, middle + 1, blocks, generator=self.generator, dtype=torch.uint8)
        self.tensors |= {f"{name}.weight": codes, f"{name}.scale": scales.view(torch.float8_e8m0fnu)}

    def hyper(self, name, mixes):
        self.normal(f"{name}_fn", mixes, 4 * self.config["hidden_size"], dtype=torch.float32)
        self.normal(f"{name}_base", mixes, deviation=1, dtype=torch.float32)
        self.normal(f"{name}_scale", 1 if mixes == 4 else 3, deviation=0.25, mean=1, dtype=torch.float32)

    def compressor(self, name, ratio, size):
        width = 2 * size if ratio == 4 else size
        for kind in ("wkv", "wgate"):
            self.normal(f"{name}.{kind}.weight", width, self.config["hidden_size"])
        self.normal(f"{name}.ape", ratio, width, deviation=1, dtype=torch.float32)
        self.norm(f"{name}.norm", size)

    def attention(self, name, ratio):
        c = self.config
        hidden, rank, heads, size = c["hidden_size"], c["q_lora_rank"], c["num_attention_heads"], c["head_dim"]
        self.linear(f"{name}.wq_a", rank, hidden)
        self.norm(f"{name}.q_norm", rank)
        self.linear(f"{name}.wq_b", heads * size, rank)
        self.linear(f"{name}.wkv", size, hidden)
        self.norm(f"{name}.kv_norm", size)
        self.normal(f"{name}.attn_sink", heads, deviation=1, dtype=torch.float32)
        self.linear(f"{name}.wo_a", c["o_groups"] * c["o_lora_rank"], heads * size // c["o_groups"])
        self.linear(f"{name}.wo_b", hidden, c["o_groups"] * c["o_lora_rank"])
        if ratio:
            self.compressor(f"{name}.compressor", ratio, size)
        if ratio == 4:
            self.linear(f"{name}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
            self.normal(f"{name}.indexer.weights_proj.weight", c["index_n_heads"], hidden)
            self.compressor(f"{name}.indexer.compressor", ratio, c["index_head_dim"])

    def layer(self, name, ratio=0, hashed=False):
        c = self.config
        hidden, width, experts = c["hidden_size"], c["moe_intermediate_size"], c["n_routed_experts"]
        for kind in ("attn", "ffn"):
            self.hyper(f"{name}.hc_{kind}", 24)
            self.norm(f"{name}.{kind}_norm", hidden)
        self.attention(f"{name}.attn", ratio)
        self.normal(f"{name}.ffn.gate.weight", experts, hidden)
        if hashed:
            order = torch.rand(c["vocab_size"], experts, generator=self.generator).argsort(1)
            self.tensors[f"{name}.ffn.gate.tid2eid"] = order[:, : c["num_experts_per_tok"]].contiguous()
        else:
            self.normal(f"{name}.ffn.gate.bias", experts, deviation=0.1, dtype=torch.float32)
        for expert in ("shared_experts", *(f"experts.{e}" for e in range(experts))):
            fp4 = expert != "shared_experts"
            for kind in ("w1", "w3"):
                self.linear(f"{name}.ffn.{expert}.{kind}", width, hidden, 4, fp4)  # So that some values are clamped.
            self.linear(f"{name}.ffn.{expert}.w2", hidden, width, 1 / 8, fp4)

    def collapse(self, prefix):
        self.hyper(f"{prefix}hc_head", 4)
        self.norm(f"{prefix}norm", self.config["hidden_size"])

    def mtp(self):
        hidden = self.config["hidden_size"]
        self.layer("mtp.0")
        self.collapse("mtp.0.")
        for kind in "eh":
            self.linear(f"mtp.0.{kind}_proj", hidden, hidden)
            self.norm(f"mtp.0.{kind}norm", hidden)

    def dspark(self):
        c, hidden, rank = self.config, self.config["hidden_size"], self.config["dspark_markov_rank"]
        for stage in range(3):
            self.layer(f"mtp.{stage}")
        self.collapse("mtp.2.")
        self.linear("mtp.0.main_proj", hidden, len(c["dspark_target_layer_ids"]) * hidden)
        self.norm("mtp.0.main_norm", hidden)
        self.normal("mtp.2.markov_head.markov_w1.weight", c["vocab_size"], rank, deviation=1)
        self.normal("mtp.2.markov_head.markov_w2.weight", c["vocab_size"], rank)
        self.normal("mtp.2.confidence_head.proj.weight", 1, hidden + rank)


def tiny_config(head="mtp", packed=False, **overrides):
    config = TINY | (DSPARK if head == "dspark" else {}) | (QUANTISED if packed else {}) | overrides
    return config | {"compress_ratios": config["compress_ratios"] + [0] * (3 if head == "dspark" else 1)}


def write_config(folder: Path, config) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_deepseek(folder: Path, head="mtp", packed=False, seed=0, tokenizer=False, **overrides) -> Path:
    """`head` is "mtp" or "dspark". As published, each layer has a file of its own."""
    config = tiny_config(head, packed, **overrides)
    writer = _Writer(config, seed)
    writer.normal("embed.weight", config["vocab_size"], config["hidden_size"], deviation=1)
    writer.normal(
        "head.weight", config["vocab_size"], config["hidden_size"], deviation=2 * config["hidden_size"] ** -0.5
    )
    writer.collapse("")
    for i in range(config["num_hidden_layers"]):
        writer.layer(f"layers.{i}", config["compress_ratios"][i], i < config["num_hash_layers"])
    getattr(writer, head)()

    write_config(folder, config)
    files = {name: "-".join(["model", *name.split(".")[:2]]) + ".safetensors" for name in writer.tensors}
    for file in set(files.values()):
        save_file(
            {name: writer.tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if tokenizer:
        write_byte_tokenizer(folder)
    return folder
