"""Grouped-query attention over the paged KV cache. The layer owns its cache."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import HeadOptions
from enfilade.parallel.leaves import halve_heads
from enfilade.parallel.topology import scaled
from enfilade.runtime.config.model import DecoderConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from enfilade.runtime.layers.norm import read_gain
from enfilade.runtime.layers.partial_sum import PartialSum
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.cache_scales import read_cache_scales

_PLAIN_HEADS = HeadOptions()


class Attention(Layer):
    """Ranks divide the heads.

    - With `qk_norm`, each query and key head gets an RMS norm before RoPE. With `plus_one` its gain is 1 + weight.
    - With a `window`, a token sees only that many of the latest tokens, itself included.
    - With `sinks`, each head has a learned logit that takes part in its softmax, and has no value.
    - `head_size`, `num_kv_heads` and `rope` are for a layer whose own differ from the config's.
    - `input_size` is for a layer that reads more than the hidden state.
    """

    outputs_per_query = 1
    """How many vectors of a head's size `q_proj` gives for each query head."""
    allows_fp8_cache = True
    """Whether its cache follows `kv_cache_dtype`."""

    def __init__(
        self,
        config: DecoderConfig,
        build: Builder,
        prefix: str,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        plus_one: bool = False,
        window: int = 0,
        sinks: bool = False,
        scale: float | None = None,
        head_size: int | None = None,
        num_kv_heads: int | None = None,
        rope: Rope | None = None,
        options: HeadOptions = _PLAIN_HEADS,
        extra_positions: int = 0,
        input_size: int | None = None,
    ) -> None:
        super().__init__(prefix)
        hidden_size, num_heads = config.hidden_size, config.num_attention_heads
        head_size = head_size or config.head_size
        num_kv_heads = num_kv_heads or config.num_kv_heads
        rope = rope or config.rope
        self.eps, self.window = config.rms_norm_eps, window
        self.scale = head_size**-0.5 if scale is None else scale
        self.cos_sin_cache = build.cos_sin_cache(rope, head_size, extra_positions)
        self.options = options._replace(half_head_pairs=rope.rope_type == "proportional")

        own_heads, own_kv_heads = build.parallel.heads(num_heads, num_kv_heads)
        q_size, kv_size = num_heads * head_size, num_kv_heads * head_size
        own_q, own_kv = scaled(own_heads, head_size), scaled(own_kv_heads, head_size)
        self.q_size, self.kv_size = len(own_q), len(own_kv)
        projections = [
            Projection(f"{prefix}.q_proj", q_size * self.outputs_per_query, scaled(own_q, self.outputs_per_query)),
            Projection(f"{prefix}.k_proj", kv_size, own_kv),
        ]
        if not options.keys_are_values:
            projections.append(Projection(f"{prefix}.v_proj", kv_size, own_kv))
        projections = self._in_kernel_order(projections, head_size)
        self.qkv_proj = ColumnParallelLinear(
            build, f"{prefix}.qkv_proj", input_size or hidden_size, projections, bias=qkv_bias
        )
        leaves = halve_heads(num_heads, num_kv_heads, head_size)
        self.o_proj = RowParallelLinear(
            build, f"{prefix}.o_proj", q_size, hidden_size, own_q, bias=output_bias, leaves=leaves
        )
        self.q_norm = self._read_norm(build, "q_norm", head_size, plus_one) if qk_norm else None
        self.k_norm = self._read_norm(build, "k_norm", head_size, plus_one) if qk_norm else None
        self.sinks = build.weights.read_float32(f"{prefix}.sinks", (num_heads,), own_heads) if sinks else None

        self.cache_scales, cache_dtype = None, build.dtype
        if self.allows_fp8_cache and build.engine.options.kv_cache_dtype == "fp8":
            if head_size % 16:
                raise ConfigError(f"kv_cache_dtype fp8 needs a head size that is a multiple of 16, not {head_size}")
            self.cache_scales = read_cache_scales(build.weights, prefix, num_kv_heads, own_kv_heads)
            cache_dtype = torch.uint8
        self.paged_state = {prefix: Spec((2, len(own_kv_heads), build.page_size, head_size), cache_dtype, window)}

    def __call__(self, x: Tensor, step: Pass, residual: Tensor | None = None) -> PartialSum | None:
        """Returns the update, as `RowParallelLinear.update` does."""
        return self.o_proj.update(self._attend(self.qkv_proj(x), step, self.options), residual)

    def store(self, x: Tensor, step: Pass) -> None:
        """Only write the keys and values. A drafter's last layer needs no more of its context."""
        kv = self.qkv_proj.select_outputs(range(self.q_size, self.q_size + 2 * self.kv_size))(x)
        kv_cache, batch = step.state[self.prefix], step.batch_for(self.prefix)
        ops.rope_store(
            kv, kv_cache, batch, self.cos_sin_cache, None, self.k_norm, self.eps, self.cache_scales, self.options
        )

    def _attend(self, qkv: Tensor, step: Pass, options: HeadOptions) -> Tensor:
        kv_cache, batch = step.state[self.prefix], step.batch_for(self.prefix)
        q = ops.rope_store(
            qkv, kv_cache, batch, self.cos_sin_cache, self.q_norm, self.k_norm, self.eps, self.cache_scales, options
        )
        return ops.paged_attention(
            q, kv_cache, batch, self.scale, self.cache_scales, window=self.window, sinks=self.sinks
        )

    def _in_kernel_order(self, projections: list[Projection], head_size: int) -> list[Projection]:
        return projections

    def _read_norm(self, build: Builder, name: str, size: int, plus_one: bool) -> Tensor:
        if plus_one:
            return read_gain(build, f"{self.prefix}.{name}", size, plus_one=True)
        return build.weights.read(f"{self.prefix}.{name}.weight", (size,))


class GatedAttention(Attention):
    """Qwen3.5's: each head's output is multiplied by the sigmoid of a gate, and its norms multiply by 1 + weight."""

    outputs_per_query = 2

    def __init__(self, config: DecoderConfig, build: Builder, prefix: str, *, bias: bool = False) -> None:
        super().__init__(config, build, prefix, qkv_bias=bias, output_bias=bias, qk_norm=True, plus_one=True)

    def _in_kernel_order(self, projections: list[Projection], head_size: int) -> list[Projection]:
        """In the checkpoint each head's gate follows its query. The kernels want queries, keys, values, then gates."""
        interleaved, *keys_and_values = projections
        assert interleaved.part is not None
        heads = [interleaved._replace(part=range(row, row + head_size)) for row in interleaved.part[::head_size]]
        return [*heads[0::2], *keys_and_values, *heads[1::2]]

    def __call__(self, x: Tensor, step: Pass, residual: Tensor | None = None) -> PartialSum:
        qkv, gates = self.qkv_proj(x).split([self.q_size + 2 * self.kv_size, self.q_size], dim=1)
        return self.o_proj.partial(ops.sigmoid_gate(self._attend(qkv, step, self.options), gates))


class CrossHeadNormAttention(Attention):
    """MiniMax-M2's: one RMS norm spans all the query heads, and one all the key heads. Ranks add up their squares."""

    def __init__(self, config: DecoderConfig, build: Builder, prefix: str) -> None:
        super().__init__(config, build, prefix)
        self.mesh, head_size = build.mesh, config.head_size
        own_heads, own_kv_heads = build.parallel.heads(config.num_attention_heads, config.num_kv_heads)
        all_q, all_k = config.num_attention_heads * head_size, config.num_kv_heads * head_size
        self.q_norm = build.weights.read(f"{prefix}.q_norm.weight", (all_q,), scaled(own_heads, head_size))
        self.k_norm = build.weights.read(f"{prefix}.k_norm.weight", (all_k,), scaled(own_kv_heads, head_size))
        # Ranks that copy one KV head must count it once in all. Each counts it by its share of that head's queries.
        key_share = (self.q_size / all_q) / (self.kv_size / all_k)
        self.bounds = None
        if leaves := build.parallel.own_leaves(halve_heads(config.num_attention_heads, config.num_kv_heads)):
            # Shares would round. So a KV head counts wholly, in the leaf that has its first query head.
            key_share, group = 1, config.num_attention_heads // config.num_kv_heads
            queries = [(bound - own_heads.start) * head_size for bound in leaves]
            keys = [self.q_size + (-(-bound // group) - own_kv_heads.start) * head_size for bound in leaves]
            self.bounds = torch.tensor([queries, keys], dtype=torch.int32, device=build.weights.device)
            self.widest_leaf = max(head_size, *(stop - start for start, stop in pairwise(queries)))
        self.mean_factors = 1 / all_q, key_share / all_k

    def _attend(self, qkv: Tensor, step: Pass, options: HeadOptions) -> Tensor:
        if self.bounds is None:
            mean_squares = ops.sum_squares(qkv, self.q_size, self.kv_size, self.mean_factors)
        else:
            mean_squares = ops.tree_squares(qkv, self.bounds, self.widest_leaf, self.mean_factors)
        if self.mesh.parallel.tp > 1 and len(qkv) % 2:  # The custom all-reduce takes only whole runs of 16 bytes.
            mean_squares = F.pad(mean_squares, (0, 0, 0, 1))
        mean_squares = self.mesh.all_reduce(mean_squares)[: len(qkv)]
        return super()._attend(qkv, step, options._replace(mean_squares=mean_squares))
