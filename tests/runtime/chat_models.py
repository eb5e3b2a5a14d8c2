"""Byte tokenizers with small templates of our own, which ask of a message what each family's published one does."""

import json

from enfilade.runtime.chat.tokenizer import Tokenizer
from tests.checkpoints import write_byte_tokenizer

_TOOLS = "{% if tools %}{{ tools | map(attribute='function.name') | join(',') }}|{% endif %}"
_TURNS = """{% for m in messages %}<s>{{ m.role + ':' }}
{%- if m.reasoning_content is defined %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- '' + m.content }}{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}CALL{% endfor %}</s>
{%- endfor %}{% if add_generation_prompt %}<s>assistant:OPENING{% endif %}"""
_JSON = """{{ '<tool_call>\\n' + {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}
{{- '\\n</tool_call>' }}"""
_XML = """{{ '<tool_call>\\n<function=' + c.function.name + '>\\n' }}{% for k, v in c.function.arguments | items %}
{{- '<parameter=' + k + '>\\n' + (v | tojson if v is iterable and v is not string else v | string) }}
{{- '\\n</parameter>\\n' }}{% endfor %}{{ '</function>\\n</tool_call>' }}"""
_LLAMA = """{% for m in messages %}<s>{{ 'ipython' if m.role == 'tool' else m.role }}:{% if 'tool_calls' in m %}
{%- set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}
{%- else %}{{ '' + m.content }}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"""
_SKIP = "'<think>\\n\\n</think>\\n\\n' if enable_thinking is false"
TEMPLATES = {
    "qwen3": _TOOLS + _TURNS.replace("CALL", _JSON).replace("OPENING", f"{{{{ {_SKIP} }}}}"),
    "qwen3.5": _TOOLS + _TURNS.replace("CALL", _XML).replace("OPENING", f"{{{{ {_SKIP} else '<think>\\n' }}}}"),
    "llama": _TOOLS + _LLAMA,
}
_QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_MARKERS = {"qwen3": _QWEN, "qwen3.5": _QWEN, "llama": ["<|python_tag|>"], "deepseek": ["｜DSML｜", *_QWEN[:2]]}
_ENCODER = (
    'TOOLS_TEMPLATE = "{tool_schemas}"\nresponse_format_template = "Shape {schema}"\nREASONING_EFFORT_MAX = "Hard."'
)
FAMILIES = (*_MARKERS, "plain")


def write_family(folder, family, markers="ordinary"):
    """`markers` says how the tokenizer has them: as "ordinary" or "special" tokens, or "absent"."""
    write_byte_tokenizer(folder)
    hf = Tokenizer(folder).hf
    if markers != "absent":
        hf.add_tokens(_MARKERS.get(family, []), special_tokens=markers == "special")
    hf.chat_template = TEMPLATES.get(family, hf.chat_template)
    hf.save_pretrained(folder)
    if family == "deepseek":
        (folder / "encoding").mkdir()
        (folder / "encoding/encoding_dsv4.py").write_text(_ENCODER)
    return folder


def function(name, properties=None, required=(), **rest):
    parameters = {} if properties is None else {"type": "object", "properties": properties, "required": [*required]}
    return {"type": "function", "function": {"name": name, **({"parameters": parameters | rest} if parameters else {})}}


def arguments_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
