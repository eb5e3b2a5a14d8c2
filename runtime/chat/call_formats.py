"""Every format of tool calls: by vLLM's name for its parser, and by what a model's template holds."""

from collections.abc import Collection

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.deepseek.calls import DeepSeekCalls
from enfilade.runtime.chat.gemma.calls import GemmaCalls
from enfilade.runtime.chat.glm_calls import Glm45Calls, Glm47Calls
from enfilade.runtime.chat.json_calls import FencedCalls, HermesCalls, LlamaCalls, PlainCalls
from enfilade.runtime.chat.minimax_calls import MiniMaxCalls
from enfilade.runtime.chat.mistral.calls import MistralCalls
from enfilade.runtime.chat.tagged_calls import QwenXmlCalls
from enfilade.runtime.chat.template import takes_tools

TOOL_PARSERS: dict[str, type[CallFormat]] = {
    "hermes": HermesCalls,
    "qwen3_json": HermesCalls,
    "qwen3_coder": QwenXmlCalls,
    "qwen3_xml": QwenXmlCalls,
    "llama3_json": LlamaCalls,
    "llama4_json": LlamaCalls,
    "deepseek_v4": DeepSeekCalls,
    "gemma4": GemmaCalls,
    "glm45": Glm45Calls,
    "glm47": Glm47Calls,
    "minimax_m2": MiniMaxCalls,
    "mistral": MistralCalls,
}
_BY_MARKER: dict[str, type[CallFormat]] = {
    markers.GEMMA_CALL: GemmaCalls,
    markers.GLM_KEY: Glm45Calls,
    markers.MINIMAX_CALLS: MiniMaxCalls,
    markers.MISTRAL_CALLS: MistralCalls,
}


def detect_call_format(template: str, tokens: Collection[str]) -> type[CallFormat] | None:
    """`tokens` are the markers that the tokenizer has."""
    for marker, call_format in _BY_MARKER.items():
        if marker in template:
            return call_format
    if markers.TOOL_CALL in template:
        return QwenXmlCalls if QwenXmlCalls.value[0] in template else HermesCalls
    if takes_tools(template) and (markers.PYTHON_TAG in tokens or "ipython" in template):
        return LlamaCalls
    return None


def format_to_ask_for(template: str) -> type[CallFormat]:
    """For a model that has none of its own."""
    return FencedCalls if "<start_of_turn>" in template else PlainCalls
