"""Attention over a window and compressed entries. All heads share one vector that is both key and value.

Shards divide the heads by output group. The keys, the compressors and the indexer are the same on every shard.
"""

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Compressor, Entries, Tokens
from enfilade.kernels.reference.packing import unpack_matrix
from enfilade.parallel.topology import scaled
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.linear import Projection, join
from enfilade.runtime.loader.formats import last_rows
from enfilade.runtime.models.base import Spec
from enfilade.runtime.models.deepseek.config import INDEXED_RATIO
from enfilade.runtime.models.deepseek.parts import Parts, Walk


class Compression:
    """Pools every `ratio` tokens into an entry. The tokens of an unfinished entry wait in a ring, its tail."""

    def __init__(self, name: str, ratio: int, indexes: bool, parts: Parts) -> None:
        g, overlap = parts.geometry, 2 if ratio == INDEXED_RATIO else 1
        size = g.index_size if indexes else g.head_size
        self.name, self.tail, self.ratio, self.cos_sin_cache = (
            name,
            f"{name}.tail",
            ratio,
            parts.cos_sin_cache(compressed=True),
        )
        self.projections = [(f"{name}.{kind}.weight", overlap * size) for kind in ("wkv", "wgate")]
        self.width = 2 * overlap * size
        ape = parts.float32(f"{name}.ape", (ratio, overlap * size))
        self.compressor = Compressor(ape, parts.norm(f"{name}.norm", size), g.eps, indexes)
        parts.paged_state[name] = parts.keys(parts.config.options.block_size // ratio, indexes)
        parts.row_state[self.tail] = Spec((parts.ring(overlap * ratio), self.width), torch.float32)

    def __call__(self, projected: Tensor, walk: Walk) -> Entries:
        entries = Entries(walk.state[self.name], walk.batch.page_table, self.ratio)
        ops.compress(projected, self.compressor, walk.state[self.tail], entries, walk.tokens, self.cos_sin_cache)
        return entries


class Attention:
    def __init__(self, name: str, ratio: int, parts: Parts) -> None:
        self.name, self.mesh, self.cos_sin_cache = name, parts.mesh, parts.cos_sin_cache(compressed=ratio > 0)
        self.geometry = g = parts.geometry
        place, packed = parts.mesh.parallel, parts.packed
        if g.groups % place.tp:
            raise ConfigError(f"{place.tp} tensor-parallel shards cannot divide the model's {g.groups} output groups")
        groups = place.blocks(g.groups, 1, "the output groups")
        heads, ranks = scaled(groups, g.heads // g.groups), scaled(groups, g.group_rank)
        self.groups, self.query_width = len(groups), len(heads) * g.head_size
        parts.row_state[name] = parts.keys(parts.ring(g.window))

        def whole(kind: str, outputs: int) -> Projection:
            return Projection(f"{name}.{kind}", outputs, range(outputs))

        # Projections of one input are joined. Those that the checkpoint keeps in 16 bits have float32 results.
        queries = [Projection(f"{name}.wq_b", g.heads * g.head_size, scaled(heads, g.head_size))]
        self.compression = Compression(f"{name}.compressor", ratio, False, parts) if ratio else None
        self.indexer = Compression(f"{name}.indexer.compressor", ratio, True, parts) if ratio == INDEXED_RATIO else None
        precise = [*self.compression.projections] if self.compression else []
        if self.indexer:
            queries.append(whole("indexer.wq_b", g.index_heads * g.index_size))
            precise += [*self.indexer.projections, (f"{name}.indexer.weights_proj.weight", g.index_heads)]
        if precise:
            self.precise = join([parts.weights.read(each, (outputs, g.hidden)) for each, outputs in precise])
        self.down = packed.joined(g.hidden, [whole("wq_a", g.query_rank), whole("wkv", g.head_size)])
        self.queries = packed.joined(g.query_rank, queries)
        self.q_norm, self.kv_norm = (
            parts.norm(f"{name}.q_norm", g.query_rank),
            parts.norm(f"{name}.kv_norm", g.head_size),
        )
        self.sinks = parts.float32(f"{name}.attn_sink", (g.heads,), heads)
        all_ranks = g.groups * g.group_rank
        self.out_a = packed.matrix(f"{name}.wo_a", (all_ranks, g.heads // g.groups * g.head_size), ranks)
        self.out_b = packed.matrix(f"{name}.wo_b", (g.hidden, all_ranks), ranks, dim=1)

    def __call__(self, x: Tensor, walk: Walk) -> Tensor:
        g, ring, tokens, cos_sin_cache = self.geometry, walk.state[self.name], walk.tokens, self.cos_sin_cache
        latent, kv = ops.project(x, self.down).split([g.query_rank, g.head_size], dim=1)
        queries = ops.norm_project(latent, self.q_norm, g.eps, self.queries)
        q, keys = ops.store_window(queries[:, : self.query_width], kv, self.kv_norm, g.eps, ring, tokens, cos_sin_cache)
        assert q is not None
        seen = *self._entries(x, queries[:, self.query_width :], walk), walk.block
        mixed = ops.attend_sparse(q, keys, ring, g.window, self.sinks, tokens, cos_sin_cache, *seen, floors=walk.floors)
        if not walk.block:
            ops.extend_ring(ring, keys, tokens)
        return self.mesh.all_reduce(ops.project(ops.project(mixed, self.out_a, self.groups), self.out_b))

    def check_float16(self, gain: Tensor) -> None:
        """Any other overflow reaches the logits. The indexer's would only choose wrongly, so it must be impossible.

        `gain` is that of the norm before this layer. A normed input's length bounds every product with it.
        """
        if not self.indexer:
            return
        g, own = self.geometry, self.indexer.width
        queries = unpack_matrix(last_rows(self.queries, g.index_heads * g.index_size))
        values = self.precise[-g.index_heads - own :][: own // 2].float()
        keys = self.indexer.compressor.norm.float().diag()
        for kind, weight in ("queries", queries * self.q_norm), ("values", values * gain), ("keys", keys):
            if (most := float(weight.norm(dim=1).max()) * (2 * weight.shape[1]) ** 0.5) > 65504:  # RoPE adds the 2.
                raise ConfigError(f"the {kind} of {self.name}.indexer could reach {most:.0f}; that needs bfloat16")

    def _entries(self, x: Tensor, index_queries: Tensor, walk: Walk) -> tuple[Entries | None, Tensor | None]:
        if not self.compression:
            return None, None
        g, projected, own = self.geometry, ops.project(x, self.precise, float32=True), self.compression.width
        entries = self.compression(projected[:, :own], walk)
        if not self.indexer:
            return entries, None
        index, weights = self.indexer(projected[:, own : -g.index_heads], walk), projected[:, -g.index_heads :]
        where = walk.batch, walk.tokens, self.cos_sin_cache
        return entries, ops.indexer_topk(index_queries, weights, index, g.index_count, *where)

    def store(self, x: Tensor, ring: Tensor, tokens: Tokens) -> None:
        """Keep the keys of a drafter's context, where no query is needed."""
        kv = ops.project(x, last_rows(self.down, self.geometry.head_size))
        ops.store_window(
            None, kv, self.kv_norm, self.geometry.eps, ring, tokens._replace(direct=len(x)), self.cos_sin_cache
        )
