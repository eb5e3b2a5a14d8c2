"""Finds each matrix's format: from its tensors' names, types and shapes, or with no files from the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch

from enfilade.kernels.formats import Layout
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.formats.base import WHOLE, Format, Found, Pair, Stored, check_group
from enfilade.runtime.loader.formats.declared import VLLM_NAMES, Declared, Scheme, read_declared
from enfilade.runtime.loader.formats.dummy import dummy_format
from enfilade.runtime.loader.formats.eight_bit import SCALE_SUFFIXES, QuantizeToFp8, read_eight_bit
from enfilade.runtime.loader.formats.fp4 import read_fp4
from enfilade.runtime.loader.formats.integers import read_awq, read_gptq, read_pack_quantized
from enfilade.runtime.loader.tensor_files import REALS, TensorFiles
from enfilade.runtime.loader.weights import Weights

CODE_SUFFIXES = "weight", "weight_packed", "qweight"
_GROUP_INDICES = "g_idx", "weight_g_idx"
_UNUSED = "input_scale", "input_global_scale", "input_zero_point", "activation_scale", "weight_shape"
"""Activations are never rounded with a stored scale, and the config gives the shape."""
_SUFFIXES = (
    *CODE_SUFFIXES,
    *SCALE_SUFFIXES,
    *("weight_scale_2", "weight_global_scale", "weight_zero_point", "scales", "qzeros"),
    *_GROUP_INDICES,
    *_UNUSED,
)
PLAIN = Format(Layout.PLAIN, Stored("weight", "F32"))


def has_matrix(weights: Weights, name: str) -> bool:
    """Whether the checkpoint has the layer `name`, in any format."""
    return any(weights.has(f"{name}.{suffix}") for suffix in CODE_SUFFIXES)


@dataclass(frozen=True)
class Quantization:
    """How one checkpoint is quantised."""

    declared: Declared | None = None
    to_fp8: bool = False
    """Whether its 16-bit matrices are rounded to FP8 as they load."""
    fp8_activations: bool = False
    """Whether the engine may round activations, for the weights that ask for it."""
    prefix: str = ""
    """Of its tensors' names. The config's lists do not have it."""
    only_stored: bool = False
    """Whether a matrix is quantised only if its tensors are."""
    _formats: dict[Any, Format] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Most of a model's thousands of matrices are alike, and share one."""

    @classmethod
    def read(
        cls, raw: Mapping[str, Any], asked: Any, fp8_activations: bool = False, prefix: str = ""
    ) -> "Quantization":
        """From config.json, and the name that the user gave as `quantization`, if any."""
        declared = read_declared(raw)
        if asked is not None and asked not in VLLM_NAMES:
            raise ConfigError(f"quantization {asked} is not supported; these are: {', '.join(VLLM_NAMES)}")
        if asked == "fp8" and not (declared and declared.schemes):  # A config may describe only the KV cache.
            return cls(None, True, fp8_activations, prefix)
        if declared and asked not in (None, *declared.names):
            raise ConfigError(
                f"quantization is {asked}, but the checkpoint's format is {declared.names[0]}; leave it out"
            )
        if not declared and asked is not None:
            raise ConfigError(f"quantization is {asked}, but the checkpoint is not quantised; only fp8 quantises one")
        return cls(declared, False, fp8_activations, prefix)

    @classmethod
    def of_target(cls, engine: EngineConfig) -> "Quantization":
        return cls.read(engine.model.raw, engine.options.quantization, engine.fp8_activations)

    @property
    def asks_for_fp8_activations(self) -> bool:
        schemes = self.declared.schemes if self.declared else []
        return self.to_fp8 or any(scheme.fp8_activations for scheme in schemes)

    def format_of(self, weights: Weights, name: str, shape: Pair) -> Format:
        """It also checks the matrix's tensors, and notes them as used."""
        scheme = None
        if self.declared and not self.only_stored:
            scheme = self.declared.scheme(name.removeprefix(self.prefix))
        files = weights.files
        headers = files.headers(name, _SUFFIXES) if files else {}
        key = shape, scheme, *headers.items()
        if key not in self._formats:
            if files:
                described = self._stored(files, Found(name, shape, headers, *self._hints(scheme)))
            else:
                described = dummy_format(scheme, shape[1]) if scheme else PLAIN
            self._formats[key] = self._finish(described, scheme)
        chosen = self._formats[key]
        used = [stored.suffix for stored in chosen.tensors.values()]
        used += [suffix for suffix in headers if suffix in _UNUSED or suffix in _GROUP_INDICES]
        weights.note_used(f"{name}.{suffix}" for suffix in used)
        if files and chosen.layout is not Layout.PLAIN:
            for suffix in headers.keys() & _GROUP_INDICES:
                _check_group_order(files, f"{name}.{suffix}", shape[1], chosen.group)
            if chosen.zeros and _repeats_one_of(files, f"{name}.{chosen.zeros.suffix}", chosen.default_zeros):
                return _without_zeros(chosen)
        return chosen

    def _hints(self, scheme: Scheme | None) -> tuple[list[Pair], bool]:
        """The `blocks` and `is_symmetric` of a `Found`. The matrix's own scheme counts first."""
        schemes = [each for each in (scheme, *(self.declared.schemes if self.declared else ())) if each]
        return [each.block for each in schemes if each.block], bool(schemes) and not schemes[0].has_zeros

    def _stored(self, files: TensorFiles, found: Found) -> Format:
        chosen = self._read(found)
        for stored in chosen.tensors.values():
            dtypes = REALS if chosen is PLAIN else (stored.dtype,)
            files.check(f"{found.name}.{stored.suffix}", stored.shape(found.shape), dtypes)
        if chosen.layout is Layout.INT8 and not chosen.zeros:
            chosen = _without_zeros(chosen)
        if chosen.layout in (Layout.FP8, Layout.INT8, Layout.INT4):
            check_group(found.name, chosen.layout, chosen.group)
        return chosen

    def _read(self, found: Found) -> Format:
        headers = found.headers
        if "qweight" in headers:
            kind = self.declared.qweight_format if self.declared else None
            if kind is None:
                raise ConfigError(f"{found.name}.qweight needs a quantization_config of AWQ, GPTQ or AutoRound")
            return read_awq(found) if kind == "awq" else read_gptq(found, version=2 if kind == "gptq_v2" else 1)
        if "weight_packed" in headers:
            is_integers = headers["weight_packed"].dtype == "I32"
            return read_pack_quantized(found) if is_integers else read_fp4(found, "weight_packed", "weight_scale")
        scales = next((suffix for suffix in SCALE_SUFFIXES if suffix in headers), None)
        if scales is None or "weight" not in headers or headers["weight"].dtype in REALS:
            return PLAIN
        codes = headers["weight"]
        is_fp4 = codes.dtype == "U8" or (codes.dtype == "I8" and codes.shape[1:] == (found.shape[1] // 2,))
        return read_fp4(found, "weight", scales) if is_fp4 else read_eight_bit(found, scales)

    def _finish(self, chosen: Format, scheme: Scheme | None) -> Format:
        """Apply the engine's options."""
        if chosen is PLAIN and self.to_fp8 and not self.only_stored:
            return QuantizeToFp8(Layout.FP8, PLAIN.codes, fp8_activations=self.fp8_activations)
        if chosen.layout is not Layout.FP8 or not self.fp8_activations:
            return chosen
        # Where the lists miss this matrix, the config as a whole decides.
        declared = scheme.fp8_activations if scheme and scheme.layout is Layout.FP8 else self.asks_for_fp8_activations
        return replace(chosen, fp8_activations=declared and not self.only_stored)


def _check_group_order(files: TensorFiles, name: str, inputs: int, group: int) -> None:
    files.check(name, (inputs,), ("I32", "I64"))
    if files.is_here(name) and not files.peek(name).long().equal(torch.arange(inputs) // group):
        raise ConfigError(f"{name} reorders the groups (desc_act, or actorder group); that is not supported")


def _repeats_one_of(files: TensorFiles, name: str, candidates: tuple[int, ...]) -> bool:
    """Whether all of a tensor's bytes are the same, and among the candidates."""
    if not files.is_here(name):  # The driver takes the smaller size, and the rank that downloads it looks.
        return bool(candidates)
    stored = files.peek(name).flatten().view(torch.uint8)
    first = int(stored[0])
    return first in candidates and bool((stored == first).all())


@lru_cache
def _without_zeros(integers: Format) -> Format:
    if integers.layout is Layout.INT8 and integers.scales and integers.group == WHOLE:
        return replace(integers, scales=None, zeros=None, row_scales=integers.scales)
    return replace(integers, zeros=None)
