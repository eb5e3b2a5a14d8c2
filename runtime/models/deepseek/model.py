"""The trunk. A token's residual is four float32 streams, and a sublayer's update enters them as the next one reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Router, Update
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.layers.linear import VocabTable, Weights
from enfilade.runtime.layers.moe import ExpertLayer, ExpertNames
from enfilade.runtime.models.base import Model, Pass, Spec, Taps
from enfilade.runtime.models.deepseek.attention import Attention
from enfilade.runtime.models.deepseek.config import DENSE_RATIO, Geometry
from enfilade.runtime.models.deepseek.parts import Parts, Walk
from enfilade.runtime.models.deepseek.resaved import published_config, published_name


class Layer:
    def __init__(self, name: str, parts: Parts, ratio: int = 0, hashed: bool = False) -> None:
        g, weights, gate = parts.geometry, parts.weights, f"{name}.ffn.gate"
        self.before_attention = parts.hyper(f"{name}.hc_attn", f"{name}.attn_norm")
        self.attention = Attention(f"{name}.attn", ratio, parts)
        if weights.dtype == torch.float16 and weights.device.type != "meta":
            self.attention.check_float16(self.before_attention.norm)
        self.before_experts = parts.hyper(f"{name}.hc_ffn", f"{name}.ffn_norm")
        router = Router(
            weights.read(f"{gate}.weight", (g.experts, g.hidden)),
            g.top_k,
            softmax=False,
            normalise=True,
            scale=g.route_scale,
            bias=None if hashed else parts.float32(f"{gate}.bias", (g.experts,)),
            table=weights.read_integers(f"{gate}.tid2eid", (g.vocab_size, g.top_k), g.experts) if hashed else None,
        )
        names = ExpertNames(f"{name}.ffn.experts", "w1", "w3", "w2", f"{name}.ffn.shared_experts")
        self.experts = ExpertLayer(parts.packed, parts.mesh, names, router, g.expert_width, g.limit)

    def __call__(self, streams: Tensor, update: Update | None, walk: Walk) -> Update:
        x, gates = ops.hyper_connection(streams, update, self.before_attention)
        x, gates = ops.hyper_connection(streams, Update(self.attention(x, walk), gates), self.before_experts)
        return Update(self.experts(x, walk.ids), gates)


class DeepSeekV4(Model):
    """A tap gets the mean of the streams. After the last stage, `intermediates["streams"]` holds them whole."""

    has_experts = True
    packs_cache = True
    smallest_page = DENSE_RATIO
    config_defaults: Mapping[str, Any] = {
        "max_position_embeddings": 2**20,
        "rms_norm_eps": 1e-6,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "sliding_window": 128,
        "compress_rope_theta": 160000,
        "index_head_dim": 128,
        "index_topk": 512,
        "num_experts_per_tok": 6,
        "num_hash_layers": 3,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
    }

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights) -> None:
        parts = Parts(config, mesh, weights)
        self.mesh, self.rotations = mesh, parts.rotations
        self.geometry = g = parts.geometry
        if mesh.parallel.is_first:
            self.embedding = VocabTable(weights, mesh, "embed", g.vocab_size, g.hidden)
        self.layers = {
            i: Layer(f"layers.{i}", parts, g.ratios[i], i < g.hash_layers) for i in mesh.parallel.layers(len(g.ratios))
        }
        if mesh.parallel.is_last:
            self.before_head = parts.hyper("hc_head", "norm", head=True)
            self.head = VocabTable(weights, mesh, "head", g.vocab_size, g.hidden)
        self.paged_state, self.row_state = parts.paged_state, parts.row_state
        self.intermediates = {"streams": Spec((g.streams, g.hidden), torch.float32)}
        # The peak is in attention, which holds three copies of the queries, or in the experts.
        streams, queries = (
            self.intermediates["streams"].bytes,
            g.heads // mesh.parallel.tp * g.head_size * weights.dtype.itemsize,
        )
        in_experts = (2.8 if weights.dtype == torch.bfloat16 else 3.5) * streams
        self.token_bytes = round(max(2.25 * streams + 3 * queries, in_experts))

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().complete_config(published_config(raw))

    @classmethod
    def rename(cls, stored_name: str) -> str:
        return published_name(stored_name)

    @classmethod
    def max_positions(cls, model: ModelInfo) -> int:
        return Geometry.from_config(model.raw).compressed_rope.max_positions

    @classmethod
    def depth_and_width(cls, model: ModelInfo) -> tuple[int, int]:
        g = Geometry.from_config(model.raw)
        return len(g.ratios), g.hidden

    def holds(self, layer: int) -> bool:
        return self.mesh.parallel.is_first if layer == -1 else layer in self.layers

    def input_table(self, weights: Weights) -> VocabTable:
        g = self.geometry
        return self.embedding if self.holds(-1) else VocabTable(weights, self.mesh, "embed", g.vocab_size, g.hidden)

    def ignores(self, name: str) -> bool:
        return name.startswith("mtp.")

    def cache_bytes(self, context: float, page_size: int) -> float:
        """A layer reads its window, all of its index keys and its chosen entries, and a tail once for each entry."""
        total, g = 0.0, self.geometry
        for attention in (layer.attention for layer in self.layers.values()):
            ring = self.row_state[attention.name]
            total += ring.bytes / ring.shape[0] * min(context, g.window)
            for compression in filter(None, (attention.compression, attention.indexer)):
                page, count = self.paged_state[compression.name], context / compression.ratio
                if attention.indexer and compression is attention.compression:
                    count = min(count, g.index_count)
                total += page.bytes / page.shape[0] * count + 4 * compression.width
        return total

    def forward(self, step: Pass, taps: Taps) -> Tensor | None:
        batch = step.batch
        if self.mesh.parallel.is_first:
            embedded = self.embedding.embed(batch.ids)
            step.intermediates["streams"] = embedded[:, None].repeat(1, self.geometry.streams, 1)
            if -1 in taps:
                taps[-1](step, -1, embedded)
        streams, update, walk = (
            step.intermediates["streams"],
            None,
            Walk(batch.ids, ops.locate(batch), batch, step.state),
        )
        for number, layer in self.layers.items():
            update = layer(streams, update, walk)
            if number in taps:
                ops.spread(streams, update)
                taps[number](step, number, streams.mean(1))
                update = None
        if self.mesh.parallel.is_last:
            return ops.hyper_connection(streams, update, self.before_head)[0]
        if update:
            ops.spread(streams, update)
        return None

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        return self.head.logits(hidden, out)
