"""Typed forms of a `quantization_config`, one for each `quant_method`. They refuse what no reader can load.

Their lists of layers are unreliable. So those decide a matrix's format only where there are no tensors to look at.
"""

import fnmatch
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from enfilade.kernels.formats import FP4_GROUP, NVFP4_GROUP, Layout
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.formats.base import WHOLE, Pair, check_group
from enfilade.runtime.validation import validated

_CONFIG = "quantization_config"
_HEADS = "lm_head", "head"
_UNSUPPORTED = {
    **dict.fromkeys(("transform_config", "rotation", "rotation_config", "hadamard_config"), "rotations"),
    **dict.fromkeys(("sparsity_config", "moe_sparsity_config"), "sparse weights"),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), "the formats of bitsandbytes"),
}


class Scheme(NamedTuple):
    """What a config says of one matrix."""

    layout: Layout
    block: Pair | None = None
    """The weights that share a scale. None is one scale for each channel, or for the tensor."""
    scale_type: str = "BF16"
    has_zeros: bool = False
    fp8_activations: bool = False


MXFP4 = Scheme(Layout.MXFP4, (1, FP4_GROUP), "F8_E8M0")
NVFP4 = Scheme(Layout.NVFP4, (1, NVFP4_GROUP), "F8_E4M3")


def _integers(bits: int, group_size: int | None, symmetric: bool, scale_type: str = "F16") -> Scheme:
    if bits not in (4, 8):
        raise ConfigError(f"{_CONFIG} asks for {bits}-bit weights, and only 4 and 8 bits are supported")
    layout = Layout.INT4 if bits == 4 else Layout.INT8
    group = group_size if group_size and group_size > 0 else WHOLE
    check_group(_CONFIG, layout, group)
    is_row_scale = layout is Layout.INT8 and group == WHOLE and symmetric
    return Scheme(layout, None if is_row_scale else (1, group), scale_type, not symmetric)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ConfigError(f"{_CONFIG} has the bad regular expression {text!r}: {error}") from None


def _wildcards(entries: Iterable[str]) -> re.Pattern[str]:
    return _pattern("|".join(map(fnmatch.translate, entries)) or "$")


def _spellings(name: str) -> set[str]:
    """A list may name a text model's layers under any wrapper's prefix."""
    short = name.replace("language_model.", "")
    wrapped = {name, short, f"language_model.{short}", short.replace("model.", "model.language_model.", 1)}
    if ".block_sparse_moe." in name:  # MiniMax's own name. Tools that run transformers' class write its name.
        return wrapped | {each.replace(".block_sparse_moe.", ".mlp.") for each in wrapped}
    return wrapped


def _with_parents(name: str) -> list[str]:
    """`a.b.c`, `a.b` and `a`."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(lambda given: given or [])]
Side = Annotated[int, Field(strict=True, ge=1, le=2**20)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)


class Declared(_Section):
    """A whole `quantization_config`."""

    names: ClassVar[tuple[str, ...]]
    """What vLLM's `--quantization` may call it."""

    @property
    @abstractmethod
    def schemes(self) -> list[Scheme]:
        """All that it uses."""

    @abstractmethod
    def scheme(self, name: str) -> Scheme | None:
        """Of the linear layer `name`. None is 16 bits."""

    @property
    def qweight_format(self) -> Literal["awq", "gptq", "gptq_v2"] | None:
        """Whose a `qweight` tensor is. Its shape cannot tell the versions of GPTQ apart."""
        return None


class Fp8Config(Declared):
    names = "fp8", "deepseek_v4_fp8"

    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] | None = None
    weight_block_size: tuple[Side, Side] | None = None
    scale_fmt: Literal["ue8m0", "float"] | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None
    """DeepSeek-V4's routed experts may be MXFP4."""
    ignored_layers: Names = []
    modules_to_not_convert: Names = []

    @cached_property
    def schemes(self) -> list[Scheme]:
        if self.weight_block_size:
            check_group(_CONFIG, Layout.FP8, self.weight_block_size[1])
        scale_type = "F8_E8M0" if self.scale_fmt == "ue8m0" else "F32"
        dense = Scheme(Layout.FP8, self.weight_block_size, scale_type, fp8_activations=bool(self.activation_scheme))
        return [dense, MXFP4] if self.expert_dtype == "fp4" else [dense]

    @cached_property
    def _skipped(self) -> set[str]:
        return {spelling for name in self.ignored_layers + self.modules_to_not_convert for spelling in _spellings(name)}

    def scheme(self, name: str) -> Scheme | None:
        if name in _HEADS or (self._skipped and self._skipped & {*_with_parents(name), name.rpartition(".")[2]}):
            return None
        return self.schemes[-1 if ".experts." in name else 0]


class Mxfp4Config(Declared):
    """gpt-oss's. As in transformers and vLLM, it covers only routed experts, whatever else its list leaves out."""

    names = "mxfp4", "gpt_oss_mxfp4"

    modules_to_not_convert: Names = []

    @property
    def schemes(self) -> list[Scheme]:
        return [MXFP4]

    @cached_property
    def _skipped(self) -> re.Pattern[str]:
        return _wildcards(self.modules_to_not_convert)

    def scheme(self, name: str) -> Scheme | None:
        if ".experts." not in name or any(map(self._skipped.match, _with_parents(name))):
            return None
        return MXFP4


class AwqConfig(Declared):
    names = "awq", "awq_marlin", "auto_awq", "moe_wna16"

    bits: Annotated[int, Field(validation_alias=AliasChoices("bits", "w_bit"))] = 4
    group_size: Annotated[int, Field(validation_alias=AliasChoices("group_size", "q_group_size"))] = 128
    zero_point: bool = True
    version: Annotated[Literal["gemm"], BeforeValidator(_lower)] = "gemm"
    format: Annotated[Literal["gemm"], BeforeValidator(_lower)] = "gemm"
    modules_to_not_convert: Names = []

    @cached_property
    def schemes(self) -> list[Scheme]:
        if self.bits != 4:
            raise ConfigError(f"{_CONFIG} asks for {self.bits}-bit weights, and AWQ is supported only at 4 bits")
        return [_integers(self.bits, self.group_size, not self.zero_point)]

    def scheme(self, name: str) -> Scheme | None:
        skipped = any(part in spelling for spelling in _spellings(name) for part in self.modules_to_not_convert)
        return None if skipped or name in _HEADS else self.schemes[0]

    @property
    def qweight_format(self) -> Literal["awq"]:
        return "awq"


class Override(_Section):
    """What GPTQ's `dynamic` and AutoRound's `extra_config` may change for some layers."""

    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None


class _GroupedIntegers(Declared):
    bits: int
    group_size: int = 128
    sym: bool = True

    def _with(self, override: Override) -> Scheme | None:
        bits, symmetric = override.bits or self.bits, self.sym if override.sym is None else override.sym
        return None if bits >= 16 else _integers(bits, override.group_size or self.group_size, symmetric)

    def _all(self, overrides: Iterable[Override]) -> list[Scheme]:
        return [scheme for override in (Override(), *overrides) if (scheme := self._with(override))]


class GptqConfig(_GroupedIntegers):
    names = "gptq", "gptq_marlin", "auto_gptq", "moe_wna16"

    checkpoint_format: Annotated[
        Literal["gptq", "gptq_v2"], Field(validation_alias=AliasChoices("checkpoint_format", "format"))
    ] = "gptq"
    desc_act: bool | None = False
    static_groups: bool | None = False
    lm_head: bool | None = False
    dynamic: dict[str, Override | Literal[False]] | None = None
    """By regular expression, of which the first that matches counts. One that starts with `-:` leaves layers out."""
    modules_in_block_to_quantize: list[list[str] | str] | None = None

    @cached_property
    def schemes(self) -> list[Scheme]:
        if self.desc_act and self.group_size != -1 and not self.static_groups:
            raise ConfigError(f"{_CONFIG} has desc_act, which reorders the groups; that is not supported")
        return self._all(override for _, override in self._rules if override)

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], Override | None]]:
        return [
            (_pattern(re.sub(r"^[+-]:", "", text)), None if text.startswith("-:") else override or None)
            for text, override in (self.dynamic or {}).items()
        ]

    def scheme(self, name: str) -> Scheme | None:
        if name in _HEADS and not self.lm_head:
            return None
        for pattern, override in self._rules:
            if any(map(pattern.match, _spellings(name))):
                return self._with(override) if override else None
        blocks = self.modules_in_block_to_quantize or []
        listed = [part for block in blocks for part in ([block] if isinstance(block, str) else block)]
        if listed and name not in _HEADS and not any(part in name for part in listed):
            return None
        return self._with(Override())

    @property
    def qweight_format(self) -> Literal["gptq", "gptq_v2"]:
        return self.checkpoint_format


class AutoRoundConfig(_GroupedIntegers):
    names = "auto-round", "auto_round", "inc"

    data_type: Literal["int"] = "int"
    packing_format: Literal["auto_round:auto_gptq", "auto_round:auto_awq"] = "auto_round:auto_gptq"
    extra_config: dict[str, Override] | None = None
    """By a layer's name, or by regular expression."""

    @cached_property
    def schemes(self) -> list[Scheme]:
        return self._all((self.extra_config or {}).values())

    @cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], Override]]:
        return [(_pattern(text), override) for text, override in (self.extra_config or {}).items() if "*" in text]

    def scheme(self, name: str) -> Scheme | None:
        spellings, extra = sorted(_spellings(name)), self.extra_config or {}
        overrides = [extra[spelling] for spelling in spellings if spelling in extra]
        overrides += [override for pattern, override in self._rules if any(map(pattern.search, spellings))]
        if overrides:
            return self._with(overrides[0])
        return self._with(Override()) if "layers." in name else None

    @property
    def qweight_format(self) -> Literal["awq", "gptq"]:
        return "awq" if self.packing_format.endswith("awq") else "gptq"


def _parse_block(value: Any) -> Any:
    """Older files write 128x128."""
    return [int(side) for side in value.split("x")] if isinstance(value, str) else value


class TensorArguments(_Section):
    """How compressed-tensors rounds one kind of tensor."""

    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: Annotated[tuple[Side, Side] | None, BeforeValidator(_parse_block)] = None
    actorder: str | bool | None = None


class ConfigGroup(_Section):
    targets: Names = []
    weights: TensorArguments | None = None
    input_activations: TensorArguments | None = None

    @cached_property
    def scheme(self) -> Scheme | None:
        weights, inputs = self.weights, self.input_activations
        if weights is None:
            return None
        if weights.actorder not in (None, False, "static", "weight"):
            raise ConfigError(
                f"{_CONFIG} has actorder {weights.actorder}, which reorders the groups; only static and weight load"
            )
        if weights.type == "int":
            return _integers(weights.num_bits, weights.group_size, weights.symmetric, "BF16")
        if weights.num_bits == 8:
            has_groups = weights.group_size and weights.group_size > 0
            block = weights.block_structure or ((1, weights.group_size or 0) if has_groups else None)
            check_group(_CONFIG, Layout.FP8, block[1] if block else WHOLE)
            return Scheme(
                Layout.FP8, block, fp8_activations=bool(inputs and (inputs.type, inputs.num_bits) == ("float", 8))
            )
        if weights.num_bits != 4 or weights.group_size not in (NVFP4_GROUP, FP4_GROUP):
            raise ConfigError(
                f"{_CONFIG} asks for {weights.num_bits}-bit floats in groups of {weights.group_size}; "
                "only FP8, NVFP4 and MXFP4 are supported"
            )
        return NVFP4 if weights.group_size == NVFP4_GROUP else MXFP4


class _Targets:
    """A list of compressed-tensors: whole names, and regular expressions after `re:`."""

    def __init__(self, entries: list[str]) -> None:
        self._names = set(entries)
        self._patterns = [_pattern(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]

    def match(self, spellings: set[str]) -> bool:
        return bool(self._names & spellings) or any(any(map(pattern.match, spellings)) for pattern in self._patterns)


class CompressedTensorsConfig(Declared):
    names = "compressed-tensors", "compressed_tensors"

    config_groups: dict[str, ConfigGroup] | None = None
    ignore: Names = []

    @cached_property
    def schemes(self) -> list[Scheme]:
        return [group.scheme for _, group in self._groups if group.scheme]

    @cached_property
    def _groups(self) -> list[tuple[_Targets, ConfigGroup]]:
        return [(_Targets(group.targets), group) for group in (self.config_groups or {}).values()]

    @cached_property
    def _ignored(self) -> _Targets:
        return _Targets(self.ignore)

    def scheme(self, name: str) -> Scheme | None:
        spellings = _spellings("lm_head" if name in _HEADS else name)
        if self._ignored.match(spellings):
            return None
        by_name = [group for targets, group in self._groups if targets.match(spellings)]
        by_class = [group for _, group in self._groups if "Linear" in group.targets]
        return next((group.scheme for group in by_name + by_class), None)


_MODELOPT_SCHEMES = {
    "FP8": Scheme(Layout.FP8, fp8_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Layout.FP8, fp8_activations=True),
    "FP8_PB_WO": Scheme(Layout.FP8, (128, 128), "F32"),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


def _known_algorithm(name: str) -> str:
    if name.upper() not in (*_MODELOPT_SCHEMES, "MIXED_PRECISION"):
        raise ValueError(f"{_CONFIG}'s quant_algo {name} is not supported; these are: {', '.join(_MODELOPT_SCHEMES)}")
    return name.upper()


class ModelOptLayer(_Section):
    quant_algo: Annotated[str, AfterValidator(_known_algorithm)] | None = None


class ModelOptConfig(Declared, ModelOptLayer):
    names = "modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"

    ignore: Annotated[Names, Field(validation_alias=AliasChoices("ignore", "exclude_modules"))] = []
    quantized_layers: dict[str, ModelOptLayer] | None = None
    """With MIXED_PRECISION. `mlp.experts` stands for all of a layer's experts."""

    @cached_property
    def schemes(self) -> list[Scheme]:
        algorithms = {layer.quant_algo for layer in (self, *(self.quantized_layers or {}).values())}
        return [scheme for algorithm, scheme in _MODELOPT_SCHEMES.items() if algorithm in algorithms]

    @cached_property
    def _ignored(self) -> re.Pattern[str]:
        return _wildcards(self.ignore)

    def scheme(self, name: str) -> Scheme | None:
        spellings, layers = sorted(_spellings("lm_head" if name in _HEADS else name)), self.quantized_layers or {}
        if any(map(self._ignored.match, spellings)):
            return None
        listed = (layers[module] for spelling in spellings for module in _with_parents(spelling) if module in layers)
        return _MODELOPT_SCHEMES.get(next(listed, self).quant_algo or "")


_METHODS: dict[str, type[Declared]] = {
    "fp8": Fp8Config,
    "compressed-tensors": CompressedTensorsConfig,
    "modelopt": ModelOptConfig,
    "awq": AwqConfig,
    "gptq": GptqConfig,
    "auto-round": AutoRoundConfig,
    "mxfp4": Mxfp4Config,
}
VLLM_NAMES = tuple(dict.fromkeys(name for method in _METHODS.values() for name in method.names))


def _changes_nothing(setting: Any) -> bool:
    """compressed-tensors writes an empty transform_config, or a sparsity_config for weights that it stores whole."""
    if isinstance(setting, Mapping):
        return setting.get("format") == "dense" or not any(setting.values())
    return not setting


def read_declared(raw: Mapping[str, Any]) -> Declared | None:
    """From a whole config.json. None is a 16-bit checkpoint."""
    if not (section := raw.get(_CONFIG)):
        return None
    if not isinstance(section, Mapping):
        raise ConfigError(f"config.json's {_CONFIG} must be an object")
    if isinstance(section.get("quantization"), Mapping):  # A copy of ModelOpt's hf_quant_config.json.
        section = {"quant_method": "modelopt", **section["quantization"]}
    for key, feature in _UNSUPPORTED.items():
        if not _changes_nothing(section.get(key)):
            raise ConfigError(f"{_CONFIG} has {key}, and {feature} are not supported")
    method = _lower(section.get("quant_method", "modelopt" if "quant_algo" in section else None))
    kind = next((kind for kind in _METHODS.values() if method in kind.names), None)
    if kind is None:
        raise ConfigError(f"{_CONFIG}'s quant_method {method} is not supported; these are: {', '.join(_METHODS)}")
    values = {"expert_dtype": raw.get("expert_dtype"), **section}
    declared = validated(kind, values, ConfigError, f"{_CONFIG}'s ")
    _ = declared.schemes  # Making them refuses the widths and the groups that no layout has.
    return declared
