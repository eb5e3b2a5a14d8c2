"""The model families, by the architecture that config.json names."""

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.model import DeepSeekV4
from enfilade.runtime.models.gemma3 import Gemma3
from enfilade.runtime.models.gemma4 import Gemma4, Gemma4Unified
from enfilade.runtime.models.glm4_moe import Glm4Moe
from enfilade.runtime.models.gpt_oss import GptOss
from enfilade.runtime.models.llama import Llama
from enfilade.runtime.models.minimax_m2 import MiniMaxM2
from enfilade.runtime.models.mistral import Mistral, Mistral3
from enfilade.runtime.models.qwen2 import Qwen2
from enfilade.runtime.models.qwen3 import Qwen3
from enfilade.runtime.models.qwen3_5 import Qwen3_5
from enfilade.runtime.models.qwen3_5_moe import Qwen3_5Moe
from enfilade.runtime.models.qwen3_moe import Qwen3Moe
from enfilade.runtime.models.qwen3_vl import Qwen3VL, Qwen3VLMoe

_REGISTRY: list[tuple[str, str, type[Model]]] = [
    # config.json's model_type, its architecture, and the class that serves it
    ("deepseek_v4", "DeepseekV4ForCausalLM", DeepSeekV4),
    ("gemma3", "Gemma3ForConditionalGeneration", Gemma3),
    ("gemma3_text", "Gemma3ForCausalLM", Gemma3),
    ("gemma4", "Gemma4ForConditionalGeneration", Gemma4),
    ("gemma4_text", "Gemma4ForCausalLM", Gemma4),
    ("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", Gemma4Unified),
    ("gemma4_unified_text", "Gemma4UnifiedForCausalLM", Gemma4Unified),
    ("glm4_moe", "Glm4MoeForCausalLM", Glm4Moe),
    ("gpt_oss", "GptOssForCausalLM", GptOss),
    ("llama", "LlamaForCausalLM", Llama),
    ("minimax_m2", "MiniMaxM2ForCausalLM", MiniMaxM2),
    ("ministral", "MinistralForCausalLM", Mistral),
    ("ministral3", "Ministral3ForCausalLM", Mistral),
    ("mistral", "MistralForCausalLM", Mistral),
    ("mistral3", "Mistral3ForConditionalGeneration", Mistral3),
    ("qwen2", "Qwen2ForCausalLM", Qwen2),
    ("qwen3", "Qwen3ForCausalLM", Qwen3),
    ("qwen3_5", "Qwen3_5ForConditionalGeneration", Qwen3_5),
    ("qwen3_5_text", "Qwen3_5ForCausalLM", Qwen3_5),
    ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", Qwen3_5Moe),
    ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", Qwen3_5Moe),
    ("qwen3_moe", "Qwen3MoeForCausalLM", Qwen3Moe),
    ("qwen3_vl", "Qwen3VLForConditionalGeneration", Qwen3VL),
    ("qwen3_vl_text", "Qwen3VLForConditionalGeneration", Qwen3VL),
    ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", Qwen3VLMoe),
    ("qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration", Qwen3VLMoe),
]
MODELS = {architecture: family for _, architecture, family in _REGISTRY}
MODEL_TYPES = {model_type: architecture for model_type, architecture, _ in _REGISTRY}
"""For a config.json whose `architectures` names a trainer's wrapper, or nothing."""
_LATENT_ATTENTION = ("Glm4MoeLite", "GlmMoeDsa", "Glm5", "Mistral4", "DeepseekV2", "DeepseekV3")
"""The starts of architectures that people would expect to load, since a relative does."""


def model_class(architecture: str) -> type[Model]:
    if architecture not in MODELS:
        reason = ", since it has latent attention" if architecture.startswith(_LATENT_ATTENTION) else ""
        raise ConfigError(
            f"the architecture {architecture!r} is not supported{reason}; docs/models.md lists those that are"
        )
    return MODELS[architecture]
