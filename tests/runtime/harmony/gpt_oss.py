"""A byte tokenizer with gpt-oss's markers and its published template, and answers as the model writes them."""

from pathlib import Path

from enfilade.runtime.chat.tokenizer import Tokenizer
from tests.checkpoints import write_byte_tokenizer
from tests.runtime.chat_models import function

TEMPLATE = Path(__file__).parents[1] / "published/gpt-oss.jinja"
MARKERS = ["<|return|>", "<|constrain|>", "<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|call|>"]
NEXT = "<|end|><|start|>assistant"
HI = [{"role": "user", "content": "hi"}]
RAIN = function("rain", {"town": {"type": "string"}, "days": {"type": "integer"}}, ["town"])
RAIN["function"]["description"] = "Rainfall."
OSLO = '{"town": "Oslo", "days": 2}'


def write_gpt_oss_tokenizer(folder):
    write_byte_tokenizer(folder)
    hf = Tokenizer(folder).hf
    hf.add_tokens(MARKERS, special_tokens=True)
    hf.chat_template = TEMPLATE.read_text()
    hf.save_pretrained(folder)
    return folder


def on(channel, text):
    return f"<|channel|>{channel}<|message|>{text}"


def calling(name="rain", arguments=OSLO):
    return on(f"commentary to=functions.{name} <|constrain|>json", arguments)


def answer(*messages):
    return NEXT.join(messages)
