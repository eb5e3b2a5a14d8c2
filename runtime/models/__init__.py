"""The model families, by the architecture that config.json names."""

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.model import DeepSeekV4
from enfilade.runtime.models.llama import Llama
from enfilade.runtime.models.mistral import Mistral
from enfilade.runtime.models.qwen2 import Qwen2
from enfilade.runtime.models.qwen3 import Qwen3
from enfilade.runtime.models.qwen3_5 import Qwen3_5
from enfilade.runtime.models.qwen3_moe import Qwen3Moe

_REGISTRY: list[tuple[str, str, type[Model]]] = [
    # config.json's model_type, its architecture, and the class that serves it
    ("llama", "LlamaForCausalLM", Llama),
    ("mistral", "MistralForCausalLM", Mistral),
    ("ministral", "MinistralForCausalLM", Mistral),
    ("ministral3", "Ministral3ForCausalLM", Mistral),
    ("qwen2", "Qwen2ForCausalLM", Qwen2),
    ("qwen3", "Qwen3ForCausalLM", Qwen3),
    ("qwen3_moe", "Qwen3MoeForCausalLM", Qwen3Moe),
    ("qwen3_5", "Qwen3_5ForConditionalGeneration", Qwen3_5),
    ("qwen3_5_text", "Qwen3_5ForCausalLM", Qwen3_5),
    ("deepseek_v4", "DeepseekV4ForCausalLM", DeepSeekV4),
]
MODELS = {architecture: family for _, architecture, family in _REGISTRY}
MODEL_TYPES = {model_type: architecture for model_type, architecture, _ in _REGISTRY}
"""For a config.json whose `architectures` names a trainer's wrapper, or nothing."""


def model_class(architecture: str) -> type[Model]:
    if architecture not in MODELS:
        raise ConfigError(f"the architecture {architecture!r} is not supported; these are: {', '.join(MODELS)}")
    return MODELS[architecture]
