"""EAGLE-3's config.json, as its authors, SpecForge and speculators write it, read into one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, StrictBool

from enfilade.runtime.checks import Checks
from enfilade.runtime.config.model import Size, VocabSize
from enfilade.runtime.drafters.feature_sum import TapNorm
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

_check = Checks(ConfigError)
_ARCHITECTURES = ("LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM")
_TAP_IDS = "eagle_aux_hidden_state_layer_ids"
# Keys that other engines and trainers implement and this one does not, with the values at which they do nothing.
_INERT: dict[str, tuple[Any, ...]] = {
    "attention_sink_bias": (False,),
    "attn_logit_softcapping": (),
    "bias": (False,),
    "efficient_lm_head_config": (),
    "final_logit_softcapping": (),
    "input_fuse_type": ("concat",),
    "is_causal": (True,),
    "is_neox_style": (True,),
    "kv_lora_rank": (),
    "logit_scale": (1,),
    "next_layer_regular": (True,),
    "no_rope_layers": ([],),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "parallel_draft_heads_num_layers": (0, 1),
    "parallel_draft_step": (1,),
    "parallel_drafting": (False,),
    "qkv_bias": (False,),
    "rope_interleaved": (False,),
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mtp_layernorm": (False,),
}


class _Keys(BaseModel):
    """None is a default that depends on the layout."""

    draft_vocab_size: VocabSize | None = None
    target_hidden_size: Size | None = None
    num_aux_hidden_states: Size | None = None
    norm_before_residual: StrictBool | None = None
    norm_before_fc: StrictBool = False
    fc_norm: StrictBool = False
    norm_output: StrictBool | None = None


@dataclass(frozen=True)
class EagleConfig:
    backbone: BackboneConfig
    speculators: bool
    windows: tuple[int, ...]
    """For each layer. Zero is full attention."""
    taps: tuple[int, ...]
    """The target's layers, from 0, after which features are taken. -1 is the embedding."""
    tap_norm: TapNorm
    draft_vocab_size: int
    norm_before_residual: bool
    norm_output: bool | None
    """As the config states it. What it means depends on who saved the checkpoint."""


def read_eagle_config(raw: Mapping[str, Any], layers: int, hidden: int, vocab_size: int) -> EagleConfig:
    """Read a drafter's config.json, and check it against a target with these dimensions."""
    speculators = "speculators_model_type" in raw
    body = _body(raw, speculators)
    nested = as_object("eagle_config", raw.get("eagle_config") or {})
    _check.known("key in the drafter's eagle_config,", nested, (_TAP_IDS, *_Keys.model_fields, *_INERT))
    values = {name: value for source in (body, raw, nested) for name, value in source.items() if value is not None}
    for name, harmless in _INERT.items():
        if name in values and values[name] not in harmless:
            raise ConfigError(f"the drafter's {name} is {values[name]!r}, which is not supported in an EAGLE-3 drafter")

    backbone, keys = read_backbone(body), validated(_Keys, values, ConfigError, "the drafter's ")
    if keys.target_hidden_size:
        require_same("target_hidden_size", keys.target_hidden_size, hidden)
    else:
        require_same("hidden_size", backbone.hidden_size, hidden)
    require_same("vocab_size", backbone.vocab_size, vocab_size)
    require_same("num_target_layers", values.get("num_target_layers", layers), layers)
    if keys.norm_before_fc and keys.fc_norm:
        raise ConfigError("the drafter has both norm_before_fc and fc_norm, which is not supported")
    taps = _taps(raw, nested, layers)
    if keys.num_aux_hidden_states not in (None, len(taps)):
        raise ConfigError(
            f"the drafter's num_aux_hidden_states is {keys.num_aux_hidden_states}, but it taps {len(taps)}"
        )
    draft_vocab_size = keys.draft_vocab_size or vocab_size
    return EagleConfig(
        backbone=backbone,
        speculators=speculators,
        windows=read_windows(body, backbone.num_hidden_layers),
        taps=taps,
        tap_norm="each" if keys.fc_norm else "joined" if keys.norm_before_fc else "none",
        draft_vocab_size=_check.integer("the drafter's draft_vocab_size", draft_vocab_size, 1, vocab_size),
        # speculators always writes the key. A file of its layout that lacks it is read as vLLM reads it.
        norm_before_residual=speculators if keys.norm_before_residual is None else keys.norm_before_residual,
        norm_output=keys.norm_output,
    )


def _body(raw: Mapping[str, Any], speculators: bool) -> Mapping[str, Any]:
    """The part that describes the drafter's own layers."""
    if speculators:
        _check.choice("the drafter's speculators_model_type", raw["speculators_model_type"], ("eagle3",))
        body = as_object("transformer_layer_config", raw.get("transformer_layer_config"))
        _check.choice("the drafter's model_type", body.get("model_type"), ("llama", "qwen3"))
        return body
    names = raw.get("architectures")
    name = names[0] if isinstance(names, list) and names else names
    _check.choice("the drafter's architecture", name, _ARCHITECTURES)
    if name == "LlamaForCausalLM" and "draft_vocab_size" not in raw and "eagle_config" not in raw:
        raise ConfigError("the drafter has no draft_vocab_size, so it is not EAGLE-3; EAGLE 1 and 2 are not supported")
    return raw


def _taps(raw: Mapping[str, Any], nested: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    """Inside `eagle_config` the ids name the layers whose outputs are read. At the top level, they name inputs."""
    places = {
        f"eagle_config.{_TAP_IDS}": (nested.get(_TAP_IDS), 0),
        _TAP_IDS: (raw.get(_TAP_IDS), 1),
        "aux_hidden_state_layer_ids": (raw.get("aux_hidden_state_layer_ids"), 1),
        "target_layer_ids": (raw.get("target_layer_ids"), 0),
    }
    return read_taps(places, layers) or read_taps({"default taps": ([2, layers // 2, layers - 3], 1)}, layers)
