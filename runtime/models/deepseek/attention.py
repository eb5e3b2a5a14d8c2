"""Attention over a sliding window and compressed KV entries. All heads share one vector that is both key and value.

Ranks divide the heads by output group. The keys, the compressors and the indexer are the same on every rank.
"""

from typing import Literal

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import ROTARY, index_key_bytes, key_bytes
from enfilade.kernels.layouts import Compression, Compressor, Entries, Tokens
from enfilade.kernels.reference.weights import dequantize
from enfilade.parallel.leaves import halve
from enfilade.parallel.topology import scaled
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import ColumnParallelLinear, Linear, Projection, RowParallelLinear
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import FLOORS
from enfilade.runtime.models.deepseek.config import INDEXED_RATIO, DeepSeekV4Config

Role = Literal["target", "draft", "draft block"]
"""A draft head's window starts at the row's first valid position. A block sees all of itself, and is not stored."""
_EXTRA_POSITIONS = 64
"""A drafter's last block reaches past the end of the context."""
_FLOAT16_MAX = 65504


class KVCompressor(Layer):
    """Pools every `ratio` tokens into one cache entry. The tokens of an unfinished entry wait in a ring, its tail."""

    def __init__(self, config: DeepSeekV4Config, build: Builder, prefix: str, ratio: int, *, indexes: bool) -> None:
        """With `indexes`, the entries are the indexer's keys."""
        super().__init__(prefix)
        size = config.index_head_dim if indexes else config.head_dim
        overlap = 2 if ratio == INDEXED_RATIO else 1
        self.ratio, self.tail, self.width = ratio, f"{prefix}.tail", 2 * overlap * size
        self.most_read = config.index_topk if ratio == INDEXED_RATIO and not indexes else None
        self.projections = [Projection(f"{prefix}.{name}", overlap * size) for name in ("wkv", "wgate")]
        """Its attention layer computes them, in one matmul with others."""
        position_bias = build.weights.read_float32(f"{prefix}.ape", (ratio, overlap * size))
        norm = build.weights.read(f"{prefix}.norm.weight", (size,))
        self.weights = Compressor(position_bias, norm, config.rms_norm_eps, indexes)
        self.paged_state = {prefix: _key_spec(build, build.page_size // ratio, size, indexes)}
        self.row_state = {self.tail: Spec((_ring_size(build, overlap * ratio), self.width), torch.float32)}

    def compression(self, projected: Tensor, step: Pass) -> Compression:
        entries = Entries(step.state[self.prefix], step.batch.page_table, self.ratio)
        return Compression(projected, self.weights, step.state[self.tail], entries)

    def state_bytes_read(self, context: float, page_size: int) -> float:
        """All entries, or as many as the indexer picks. The tail is read once for each new entry."""
        page, entries = self.paged_state[self.prefix], context / self.ratio
        return page.bytes / page.shape[0] * min(entries, self.most_read or entries) + 4 * self.width


class SparseAttention(Layer):
    """`ratio` is the number of tokens in a compressed entry. With zero, the layer has only its window."""

    def __init__(self, config: DeepSeekV4Config, build: Builder, prefix: str, ratio: int, role: Role) -> None:
        super().__init__(prefix)
        self.config, self.role = config, role
        hidden_size, head_size, num_heads = config.hidden_size, config.head_dim, config.num_attention_heads
        rope = config.rope if ratio else config.window_rope
        self.cos_sin_cache = build.cos_sin_cache(rope, ROTARY, _EXTRA_POSITIONS)
        self.row_state = {prefix: _key_spec(build, _ring_size(build, config.sliding_window), head_size)}

        if config.o_groups % (tp := build.parallel.tp):
            raise ConfigError(f"{tp} tensor-parallel shards cannot divide the model's {config.o_groups} output groups")
        own_groups = build.parallel.blocks(config.o_groups, 1, "the output groups")
        heads_per_group = num_heads // config.o_groups
        own_heads = scaled(own_groups, heads_per_group)
        self.num_groups, self.q_size = len(own_groups), len(own_heads) * head_size
        self.sinks = build.weights.read_float32(f"{prefix}.attn_sink", (num_heads,), own_heads)

        latents = [Projection(f"{prefix}.wq_a", config.q_lora_rank), Projection(f"{prefix}.wkv", head_size)]
        self.wqkv_a = ColumnParallelLinear(build, f"{prefix}.wqkv_a", hidden_size, latents)
        if role != "target":
            self.wkv = self.wqkv_a.select_outputs(range(config.q_lora_rank, config.q_lora_rank + head_size))
        self.q_norm = build.weights.read(f"{prefix}.q_norm.weight", (config.q_lora_rank,))
        self.kv_norm = build.weights.read(f"{prefix}.kv_norm.weight", (head_size,))

        # The compressors and the indexer add their projections to two of this layer's matmuls.
        queries = [Projection(f"{prefix}.wq_b", num_heads * head_size, scaled(own_heads, head_size))]
        compressed: list[Projection] = []
        self.compressor = self.indexer = None
        if ratio:
            self.compressor = KVCompressor(config, build, f"{prefix}.compressor", ratio, indexes=False)
            compressed += self.compressor.projections
        if ratio == INDEXED_RATIO:
            self.indexer = KVCompressor(config, build, f"{prefix}.indexer.compressor", ratio, indexes=True)
            compressed += [
                *self.indexer.projections,
                Projection(f"{prefix}.indexer.weights_proj", config.index_n_heads),
            ]
            queries.append(Projection(f"{prefix}.indexer.wq_b", config.index_n_heads * config.index_head_dim))
        if compressed:
            name = f"{prefix}.compressor_proj"
            self.compressor_proj = ColumnParallelLinear(build.unquantized(), name, hidden_size, compressed)
        self.wq_b = ColumnParallelLinear(build, f"{prefix}.wq_b", config.q_lora_rank, queries)

        all_ranks, own_ranks = config.o_groups * config.o_lora_rank, scaled(own_groups, config.o_lora_rank)
        self.wo_a = Linear(build, f"{prefix}.wo_a", heads_per_group * head_size, all_ranks, part=own_ranks)
        leaves = halve(config.o_groups, config.o_lora_rank)
        self.wo_b = RowParallelLinear(build, f"{prefix}.wo_b", all_ranks, hidden_size, own_ranks, leaves=leaves)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        config, ring, tokens, cos_sin = self.config, step.state[self.prefix], step.tokens, self.cos_sin_cache
        assert tokens is not None
        latents, compressions, head_weights = self._project_input(x, step)
        q_latent, kv = latents.split([config.q_lora_rank, config.head_dim], dim=1)
        all_queries = self.wq_b.after_norm(q_latent, self.q_norm, config.rms_norm_eps)
        queries, index_queries = all_queries[:, : self.q_size], all_queries[:, self.q_size :]
        q, keys = ops.store_window(queries, kv, self.kv_norm, config.rms_norm_eps, ring, tokens, cos_sin, compressions)
        assert q is not None
        entries, chosen = compressions[0].entries if compressions else None, None
        if head_weights is not None:
            index_keys, top_k = compressions[1].entries, config.index_topk
            chosen = ops.indexer_topk(index_queries, head_weights, index_keys, top_k, step.batch, tokens, cos_sin)

        is_block = self.role == "draft block"
        first_valid = None if self.role == "target" else step.state.get(FLOORS)
        window = config.sliding_window
        attended = ops.attend_sparse(
            q, keys, ring, window, self.sinks, tokens, cos_sin, entries, chosen, is_block, floors=first_valid
        )
        if not is_block:
            ops.extend_ring(ring, keys, tokens)
        return self.wo_b(self.wo_a(attended, groups=self.num_groups))

    def store(self, x: Tensor, step: Pass, tokens: Tokens) -> None:
        """Put the keys of a drafter's context into the window. No query is needed."""
        config, ring = self.config, step.state[self.prefix]
        all_direct = tokens._replace(direct=len(x))
        ops.store_window(None, self.wkv(x), self.kv_norm, config.rms_norm_eps, ring, all_direct, self.cos_sin_cache)

    def state_bytes_read(self, context: float, page_size: int) -> float:
        ring = self.row_state[self.prefix]
        return ring.bytes / ring.shape[0] * min(context, self.config.sliding_window)

    def check_float16(self, norm_weight: Tensor) -> None:
        """Refuse weights with which the indexer could overflow float16.

        Any other overflow reaches the logits and fails the request. The indexer's would only pick the wrong entries.
        `norm_weight` is that of the norm before this layer. A normed input's fixed length bounds each output.
        """
        if not self.indexer:
            return
        config, width = self.config, self.indexer.width
        index_outputs = range(self.q_size, self.q_size + config.index_n_heads * config.index_head_dim)
        queries = _decoded(self.wq_b.select_outputs(index_outputs)) * self.q_norm
        index_rows = _decoded(self.compressor_proj)[-config.index_n_heads - width :]
        values = index_rows[: width // 2] * norm_weight
        keys = self.indexer.weights.norm.float().diag()
        for kind, weight in ("queries", queries), ("values", values), ("keys", keys):
            most = float(weight.norm(dim=1).max()) * (2 * weight.shape[1]) ** 0.5  # RoPE adds the 2.
            if most > _FLOAT16_MAX:
                raise ConfigError(f"the {kind} of {self.prefix}.indexer could reach {most:.0f}; that needs bfloat16")

    def _project_input(self, x: Tensor, step: Pass) -> tuple[Tensor, list[Compression], Tensor | None]:
        """The latents, the work of the compressor and of the indexer's, and the weights of the indexer's heads."""
        if not self.compressor:
            return self.wqkv_a(x), [], None
        latents, projected = self.wqkv_a.beside(self.compressor_proj, x)
        width, index_heads = self.compressor.width, self.config.index_n_heads
        keys = self.compressor.compression(projected[:, :width], step)
        if not self.indexer:
            return latents, [keys], None
        index_keys = self.indexer.compression(projected[:, width:-index_heads], step)
        return latents, [keys, index_keys], projected[:, -index_heads:]


def _decoded(layer: Linear) -> Tensor:
    """Its weight in float32, without the inputs that only pad it."""
    weight = torch.cat([dequantize(matrix) for matrix in layer.matrices])
    return weight[:, : weight.shape[1] - layer.padding[1]]


def _key_spec(build: Builder, count: int, size: int, indexes: bool = False) -> Spec:
    if build.engine.options.kv_cache_dtype == "unquantized":
        return Spec((count, size), build.dtype)
    return Spec((count, index_key_bytes(size) if indexes else key_bytes(size)), torch.uint8)


def _ring_size(build: Builder, span: int) -> int:
    """A ring also has room for a round's drafts. Rejected ones would otherwise overwrite what the next round needs."""
    return span + build.engine.max_drafts
