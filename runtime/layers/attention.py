"""Grouped-query attention over the paged KV cache. The layer owns its cache."""

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.parallel.topology import scaled
from enfilade.runtime.config.model import DecoderConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.cache_scales import read_cache_scales


class Attention(Layer):
    """Ranks divide the heads. With `qk_norm`, each query and key head gets an RMS norm before RoPE, as in Qwen3."""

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
        scale: float | None = None,
        extra_positions: int = 0,
    ) -> None:
        super().__init__(prefix)
        hidden_size, head_size = config.hidden_size, config.head_size
        self.eps, self.scale = config.rms_norm_eps, head_size**-0.5 if scale is None else scale
        self.cos_sin_cache = build.cos_sin_cache(config.rope, head_size, extra_positions)

        own_heads, own_kv_heads = build.parallel.heads(config.num_attention_heads, config.num_kv_heads)
        q_size, kv_size = config.num_attention_heads * head_size, config.num_kv_heads * head_size
        own_q, own_kv = scaled(own_heads, head_size), scaled(own_kv_heads, head_size)
        self.q_size, self.kv_size = len(own_q), len(own_kv)
        projections = [
            Projection(f"{prefix}.q_proj", q_size * self.outputs_per_query, scaled(own_q, self.outputs_per_query)),
            Projection(f"{prefix}.k_proj", kv_size, own_kv),
            Projection(f"{prefix}.v_proj", kv_size, own_kv),
        ]
        projections = self._in_kernel_order(projections, head_size)
        self.qkv_proj = ColumnParallelLinear(build, f"{prefix}.qkv_proj", hidden_size, projections, bias=qkv_bias)
        self.o_proj = RowParallelLinear(build, f"{prefix}.o_proj", q_size, hidden_size, own_q, bias=output_bias)
        self.q_norm = self._read_norm(build, "q_norm", head_size) if qk_norm else None
        self.k_norm = self._read_norm(build, "k_norm", head_size) if qk_norm else None

        self.cache_scales, cache_dtype = None, build.dtype
        if self.allows_fp8_cache and build.engine.options.kv_cache_dtype == "fp8":
            if head_size % 16:
                raise ConfigError(f"kv_cache_dtype fp8 needs a head size that is a multiple of 16, not {head_size}")
            self.cache_scales = read_cache_scales(build.weights, prefix, config.num_kv_heads, own_kv_heads)
            cache_dtype = torch.uint8
        self.paged_state = {prefix: Spec((2, len(own_kv_heads), build.page_size, head_size), cache_dtype)}

    def __call__(self, x: Tensor, step: Pass, residual: Tensor | None = None) -> Tensor | None:
        """Returns the update, as `RowParallelLinear.update` does."""
        return self.o_proj.update(self._attend(self.qkv_proj(x), step), residual)

    def _attend(self, qkv: Tensor, step: Pass) -> Tensor:
        kv_cache, scales = step.state[self.prefix], self.cache_scales
        q = ops.rope_store(qkv, kv_cache, step.batch, self.cos_sin_cache, self.q_norm, self.k_norm, self.eps, scales)
        return ops.paged_attention(q, kv_cache, step.batch, self.scale, scales)

    def _in_kernel_order(self, projections: list[Projection], head_size: int) -> list[Projection]:
        return projections

    def _read_norm(self, build: Builder, name: str, size: int) -> Tensor:
        return build.weights.read(f"{self.prefix}.{name}.weight", (size,))


class GatedAttention(Attention):
    """Qwen3.5's: each head's output is multiplied by the sigmoid of a gate, and its norms multiply by 1 + weight."""

    outputs_per_query = 2

    def __init__(self, config: DecoderConfig, build: Builder, prefix: str, *, bias: bool = False) -> None:
        super().__init__(config, build, prefix, qkv_bias=bias, output_bias=bias, qk_norm=True)

    def _in_kernel_order(self, projections: list[Projection], head_size: int) -> list[Projection]:
        """In the checkpoint each head's gate follows its query. The kernels want queries, keys, values, then gates."""
        interleaved, *keys_and_values = projections
        assert interleaved.part is not None
        heads = [interleaved._replace(part=range(row, row + head_size)) for row in interleaved.part[::head_size]]
        return [*heads[0::2], *keys_and_values, *heads[1::2]]

    def __call__(self, x: Tensor, step: Pass, residual: Tensor | None = None) -> Tensor:
        qkv, gates = self.qkv_proj(x).split([self.q_size + 2 * self.kv_size, self.q_size], dim=1)
        return self.o_proj(ops.sigmoid_gate(self._attend(qkv, step), gates))

    def _read_norm(self, build: Builder, name: str, size: int) -> Tensor:
        return 1 + build.weights.read_float32(f"{self.prefix}.{name}.weight", (size,))
