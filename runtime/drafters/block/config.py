"""The published config.json schemas (Z Lab's, DeepSpec's, SpecForge's and speculators'), read into one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, Field, StrictBool

from enfilade.runtime.checks import Checks
from enfilade.runtime.config.model import Integer, Real, Size
from enfilade.runtime.drafters.schema import (
    BackboneConfig,
    as_object,
    read_backbone,
    read_taps,
    read_windows,
    require_same,
)
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.validation import validated

MAX_BLOCK = 32
_Positive = Annotated[Real, Field(gt=0)]
_T = TypeVar("_T")
_check = Checks(ConfigError)
_ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel", "Qwen3DSparkModel", "DSparkDraftModel")
# Keys that other engines implement and this one does not, with the values at which they do nothing.
_INERT: dict[str, tuple[Any, ...]] = {
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attn_logit_softcapping": (),
    "draft_ffn_type": ("dense", "mlp"),
    "is_neox_style": (True,),
    "no_rope_layers": ([],),
    "num_experts": (0,),
    "pure_draft_prefix_len": (0,),
    "rope_interleaved": (False,),
    "shift_label": (False,),
    "swa_window_size": (),
    "use_swa": (False,),
}
# The places for the taps, and how much higher than the layer's own number each counts.
_TAP_KEYS = {"target_layer_ids": 0, "aux_hidden_state_layer_ids": 1, "eagle_aux_hidden_state_layer_ids": 1}
_WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")
_NESTED_KEYS = (
    *("block_size", "mask_token_id", "target_layer_ids", "causal", "projector_type", "num_target_layers"),
    *("sample_from_anchor", "dspark_bonus_anchor"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("confidence_head_alpha", "num_anchors", *_INERT),
)


class BlockKeys(BaseModel):
    """The keys that every kind of block drafter may have. None is a default that depends on the kind."""

    block_size: Annotated[Integer, Field(ge=2, le=MAX_BLOCK)] = 16
    mask_token_id: Annotated[Integer, Field(ge=0)]
    draft_vocab_size: Annotated[Integer, Field(ge=1)] | None = None
    input_embedding_scale: _Positive = 1
    output_multiplier: _Positive = 1
    final_logit_softcapping: Annotated[Real, Field(ge=0)] = 0
    is_causal: StrictBool | None = Field(None, validation_alias=AliasChoices("is_causal", "causal"))
    sliding_window_non_causal: StrictBool | None = None
    sample_from_anchor: StrictBool | None = None
    dspark_bonus_anchor: StrictBool = False
    enable_confidence_head: StrictBool | None = None
    confidence_head_with_markov: StrictBool = False


class SelectorConfig(BaseModel):
    """What makes a drafter DFlash2."""

    conv_taps: Annotated[Size, Field(le=8, alias="conv_kernel_size")]
    conv_group: Annotated[Size, Field(alias="conv_group_size")]
    rank: Annotated[Size, Field(le=4096, alias="selector_rank")]
    candidates: Annotated[Size, Field(le=64, alias="selector_top_k")]


class MarkovConfig(BaseModel):
    """What makes a drafter DSpark."""

    rank: Annotated[Integer, Field(ge=0, le=4096, alias="markov_rank")] = 0
    kind: Annotated[Literal["vanilla", "gated", "rnn"], Field(alias="markov_head_type")] = "vanilla"


@dataclass(frozen=True)
class BlockConfig:
    backbone: BackboneConfig
    max_positions: int
    windows: tuple[int, ...]
    """For each layer. Zero is full attention."""
    causal: tuple[bool, ...]
    block_size: int
    anchor_first: bool
    """Whether the anchor's own row predicts the first draft. If not, it is dropped, and row j predicts draft j."""
    mask_id: int
    taps: tuple[int, ...]
    """The target's layers, from 0, after which features are taken. -1 is the embedding."""
    draft_vocab_size: int
    own_tables: bool
    """Whether an embedding or head in the checkpoint is the drafter's own, and not a copy of the target's."""
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    selector: SelectorConfig | None
    markov: MarkovConfig | None
    confidence_inputs: int
    """The width of the confidence head's input, or zero if there is none."""

    @property
    def max_drafts(self) -> int:
        return self.block_size - (not self.anchor_first)


class _Keys:
    """Looks a key up in `dflash_config`, and then at the top level."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.nested = as_object("dflash_config", raw.get("dflash_config") or {})
        _check.known("key in the drafter's dflash_config,", self.nested, _NESTED_KEYS)
        self._values = {
            name: value for source in (raw, self.nested) for name, value in source.items() if value is not None
        }

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def read(self, kind: type[_T]) -> _T:
        return validated(kind, self._values, ConfigError, "the drafter's ")


def read_block_config(raw: Mapping[str, Any], layers: int, hidden: int, vocab_size: int) -> BlockConfig:
    """Read a drafter's config.json, and check it against a target with these dimensions."""
    keys = _Keys(raw)
    family, body = _family(raw), raw
    speculators = "speculators_model_type" in raw
    if speculators:
        body = as_object("transformer_layer_config", raw.get("transformer_layer_config"))
        for name in _WINDOW_KEYS:
            if raw.get(name) is not None and raw[name] != body.get(name):
                raise ConfigError(
                    f"the drafter's {name} is not the same at the top level and in transformer_layer_config"
                )
    _refuse_other_networks(keys, body, family)
    backbone = read_backbone(body)
    for name, own, targets in (
        ("hidden_size", backbone.hidden_size, hidden),
        ("target_hidden_size", keys.get("target_hidden_size", hidden), hidden),
        ("vocab_size", backbone.vocab_size, vocab_size),
        ("num_target_layers", keys.get("num_target_layers", layers), layers),
    ):
        require_same(name, own, targets)

    block, windows = keys.read(BlockKeys), read_windows(body, backbone.num_hidden_layers)
    selector = _selector(keys, hidden) if family == "dflash2" else None
    markov = _markov(keys) if family == "dspark" else None
    draft_vocab_size = _check.integer(
        "the drafter's draft_vocab_size", block.draft_vocab_size or vocab_size, 1, vocab_size
    )
    if selector and draft_vocab_size < vocab_size:
        raise ConfigError("a DFlash2 drafter with a reduced draft_vocab_size is not supported")
    return BlockConfig(
        backbone=backbone,
        max_positions=backbone.max_positions,
        windows=windows,
        causal=tuple(_is_causal(block, family, speculators, window) for window in windows),
        block_size=block.block_size,
        anchor_first=_samples_from_anchor(keys, block, family, speculators),
        mask_id=_check.integer("the drafter's mask_token_id", block.mask_token_id, 0, vocab_size - 1),
        taps=_taps(keys, speculators, layers, backbone.num_hidden_layers),
        draft_vocab_size=draft_vocab_size,
        own_tables=speculators,
        embedding_scale=block.input_embedding_scale,
        logit_scale=block.output_multiplier,
        logit_cap=block.final_logit_softcapping or None,
        selector=selector,
        markov=markov,
        confidence_inputs=_confidence_inputs(keys, block, hidden, markov) if family == "dspark" else 0,
    )


def _family(raw: Mapping[str, Any]) -> str:
    if "speculators_model_type" in raw:  # First, because that schema reuses the others' architecture names.
        families = ("dflash", "dflash2", "dspark")
        return _check.choice("the drafter's speculators_model_type", raw["speculators_model_type"], families)
    names = raw.get("architectures")
    name = _check.choice(
        "the drafter's architecture", names[0] if isinstance(names, list) and names else names, _ARCHITECTURES
    )
    return "dflash2" if "DFlash2" in name else "dspark" if "DSpark" in name else "dflash"


def _refuse_other_networks(keys: _Keys, body: Mapping[str, Any], family: str) -> None:
    _check.choice("the drafter's model_type", body.get("model_type", "qwen3"), ("qwen3", "llama"))
    inert = _INERT | {"projector_type": (family,)}
    if family != "dflash2":
        inert |= {"selector_rank": (0,), "conv_kernel_size": (0,)}
    if family != "dspark":
        inert |= {"markov_rank": (0,), "enable_confidence_head": (False,)}
    for name, harmless in inert.items():
        value = keys.get(name, body.get(name))
        if value is not None and value not in harmless:
            raise ConfigError(f"the drafter's {name} is {value!r}, which is not supported in a {family} drafter")


def _is_causal(block: BlockKeys, family: str, speculators: bool, window: int) -> bool:
    if block.is_causal is not None:
        return block.is_causal
    non_causal = block.sliding_window_non_causal
    if non_causal is None:
        non_causal = speculators and family == "dflash2"
    return window > 0 and not non_causal


def _samples_from_anchor(keys: _Keys, block: BlockKeys, family: str, speculators: bool) -> bool:
    """Engines disagree on speculators' DSpark, and a wrong layout fails in silence. So its draft count must agree."""
    stated, block_size = block.sample_from_anchor, block.block_size
    default = family == "dspark" and not block.dspark_bonus_anchor
    if default and speculators:
        try:
            count = keys.get("speculators_config")["proposal_methods"][0]["speculative_tokens"]
        except (KeyError, IndexError, TypeError):
            count = None
        default = count == block_size
        if stated is None and count not in (block_size, block_size - 1):
            raise ConfigError("the drafter's config.json does not give its block's layout: set sample_from_anchor")
        if stated is False and count == block_size:
            raise ConfigError(f"the drafter's block gives its {count} speculative_tokens only with sample_from_anchor")
    return default if stated is None else stated


def _taps(keys: _Keys, speculators: bool, target_layers: int, layers: int) -> tuple[int, ...]:
    if taps := read_taps({name: (keys.get(name), shift) for name, shift in _TAP_KEYS.items()}, target_layers):
        return taps
    if speculators:
        _check.refuse("the drafter's aux_hidden_state_layer_ids", "a list of 1 to 64 layers", None)
    spread = [round(1 + i * (target_layers - 4) / max(layers - 1, 1)) for i in range(layers)]
    return read_taps({"default taps": ([target_layers // 2] if layers == 1 else spread, 0)}, target_layers)


def _selector(keys: _Keys, hidden: int) -> SelectorConfig:
    selector = keys.read(SelectorConfig)
    if hidden % selector.conv_group:
        _check.refuse("the drafter's conv_group_size", f"a divisor of {hidden}", selector.conv_group)
    return selector


def _markov(keys: _Keys) -> MarkovConfig | None:
    markov = keys.read(MarkovConfig)
    return markov if markov.rank else None


def _confidence_inputs(keys: _Keys, block: BlockKeys, hidden: int, markov: MarkovConfig | None) -> int:
    enabled = block.enable_confidence_head
    if enabled is None:
        enabled = bool(keys.get("confidence_head_alpha"))  # It was trained with a loss for one.
    if not enabled:
        return 0
    return hidden + (markov.rank if markov and block.confidence_head_with_markov else 0)
