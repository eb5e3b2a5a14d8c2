"""The model families, by the architecture that config.json names."""

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.model import DeepSeekV4
from enfilade.runtime.models.llama import Llama, Qwen3
from enfilade.runtime.models.qwen3_5 import Qwen3_5
from enfilade.runtime.models.qwen3_moe import Qwen3Moe

MODELS: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3_5ForConditionalGeneration": Qwen3_5,
    "Qwen3_5ForCausalLM": Qwen3_5,
    "DeepseekV4ForCausalLM": DeepSeekV4,
}
MODEL_TYPES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
}
"""For a config.json whose `architectures` names none of those."""


def model_class(architecture: str) -> type[Model]:
    if architecture not in MODELS:
        raise ConfigError(f"the architecture {architecture!r} is not supported; these are: {', '.join(MODELS)}")
    return MODELS[architecture]
