"""The scales that a checkpoint may bring for an FP8 KV cache."""

import re

import torch
from torch import Tensor

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.weights import Weights

_SPELLINGS = "{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale"
"""Under an attention layer, with k or v filled in. ModelOpt writes the second, and older tools the last two."""
_CALIBRATION = re.compile(
    r".*\.self_attn\.(([qkv]_proj\.|attn\.)?(q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.output_(scale|zero_point))"
)


def is_attention_scale(name: str) -> bool:
    """Whether a tensor only says how to round attention's inputs. Leaving it unread cannot make an answer wrong."""
    return _CALIBRATION.fullmatch(name) is not None


def read_cache_scales(weights: Weights, prefix: str, kv_heads: int, own_heads: range) -> Tensor:
    """The keys' and the values' scale for each of this rank's KV heads, as float32 [2, heads]. Absent ones are 1."""
    scales = torch.ones(2, kv_heads)
    for letter, row in zip("kv", scales, strict=True):
        names = (f"{prefix}.{spelling.format(letter)}" for spelling in _SPELLINGS)
        if name := next(filter(weights.has, names), None):
            row.copy_(_read_scale(weights, name, kv_heads))
    return scales[:, own_heads.start : own_heads.stop].contiguous().to(weights.device)


def _read_scale(weights: Weights, name: str, kv_heads: int) -> Tensor:
    """A survey reads it too, so that a bad one is refused before ranks load."""
    files = weights.files
    assert files
    files.check(name, files.header(name).shape)  # Only its type.
    scale = files.read(name).flatten().float()
    if len(scale) not in (1, kv_heads):
        raise ConfigError(
            f"{name} holds {len(scale)} scales, but an FP8 KV cache takes one, or one for each of the {kv_heads} "
            "KV heads; use kv_cache_dtype auto"
        )
    if wrong := scale[~(scale.isfinite() & (scale > 0))].tolist():
        raise ConfigError(
            f"{name} holds {wrong[0]}, but a scale of an FP8 KV cache must be positive and finite; "
            "use kv_cache_dtype auto"
        )
    return scale
