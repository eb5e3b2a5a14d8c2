"""Byte tokenizers with each family's tokens and published template.

The licences of Gemma 3 and MiniMax-M2 keep theirs out of this folder, so small templates of our own stand for them.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tokenizers import processors
from transformers import PreTrainedTokenizerFast

from enfilade.runtime.chat.tokenizer import Tokenizer
from tests.checkpoints import BOS, EOS, write_byte_tokenizer


class Family(NamedTuple):
    template: str
    special: str
    """Its special tokens, with spaces between them."""
    ordinary: str = ""
    """Its other added tokens."""
    ends: str = ""
    """The tokens beside EOS that end an answer."""
    reasons: bool = False


def published(name):
    return (Path(__file__).parent / f"published/{name}.jinja").read_text()


_GEMMA_3 = """{{ bos_token }}{% set head = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for m in messages[1 if head else 0:] %}
{%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}
{{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + (head if loop.first else '') }}
{{- (m.content if m.content is string else m.content[0].text) | trim + '<end_of_turn>\\n' }}{% endfor %}
{{- '<start_of_turn>model\\n' if add_generation_prompt else '' }}"""
_MINIMAX = """{{ ']~!b[' + (tools | tojson if tools else '') }}{% for m in messages %}
{{- ']~b]' + ('ai' if m.role == 'assistant' else m.role) + '\\n' }}
{%- if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- m.content if m.content is string else m.content[0].text }}
{%- if m.tool_calls %}{{ '\\n<minimax:tool_call>\\n' }}{% for c in m.tool_calls %}
{{- '<invoke name="' + c.function.name + '">\\n' }}{% for k, v in c.function.arguments | items %}
{{- '<parameter name="' + k + '">' + (v if v is string else v | tojson) + '</parameter>\\n' }}{% endfor %}
{{- '</invoke>\\n' }}{% endfor %}{{ '</minimax:tool_call>' }}{% endif %}{{ '[e~[\\n' }}{% endfor %}
{{- ']~b]ai\\n<think>\\n' if add_generation_prompt else '' }}"""

_GEMMA = '<|turn> <turn|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
_GLM = "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_GLM_TAGS = f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
_MISTRAL = "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]"
_NEWER_MISTRAL = f"{_MISTRAL} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
_QWEN = "<|im_start|> <|im_end|>"
PUBLISHED = {
    "gemma4": Family(
        published("gemma4"), f"{_GEMMA} <|think|> <|channel> <channel|>", "", "<turn|> <|tool_response>", reasons=True
    ),
    "gemma3": Family(_GEMMA_3, "<start_of_turn> <end_of_turn>", ends="<end_of_turn>"),
    "glm4.5": Family(published("glm4.5"), _GLM, f"{_GLM_TAGS} /nothink", "<|user|> <|observation|>", reasons=True),
    "glm4.7": Family(published("glm4.7"), _GLM, _GLM_TAGS, "<|user|> <|observation|>", reasons=True),
    "minimax": Family(
        _MINIMAX, "]~!b[ ]~b] [e~[", "<think> </think> <minimax:tool_call> </minimax:tool_call>", "[e~[", reasons=True
    ),
    "mistral-nemo": Family(published("mistral-nemo"), _MISTRAL),
    "mistral-small3.2": Family(published("mistral-small3.2"), _NEWER_MISTRAL),
    "ministral3": Family(published("ministral3"), f"{_NEWER_MISTRAL} [THINK] [/THINK]", reasons=True),
    "qwen3.5": Family(published("qwen3.5"), _QWEN, _TAGS, "<|im_end|>", reasons=True),
    "qwen3.6": Family(published("qwen3.6"), _QWEN, _TAGS, "<|im_end|>", reasons=True),
    "qwen3-vl": Family(published("qwen3-vl"), _QWEN, _TAGS, "<|im_end|>"),
}


def write_published(folder, name):
    """The tokenizer adds BOS to a text, as Gemma's and Mistral's do."""
    family = PUBLISHED[name]
    write_byte_tokenizer(folder)
    hf = PreTrainedTokenizerFast.from_pretrained(folder)
    hf.add_tokens(family.special.split(), special_tokens=True)
    hf.add_tokens(family.ordinary.split())
    hf.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    hf.chat_template = family.template
    hf.save_pretrained(folder)
    return folder


def load_published(folder, name):
    model = SimpleNamespace(folder=folder, architecture="LlamaForCausalLM", eos_token_ids=(EOS,))
    return Tokenizer(write_published(folder, name), model)
