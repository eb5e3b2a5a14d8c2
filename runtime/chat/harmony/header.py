"""Reads what a message is for from its header, such as `<|channel|>commentary to=functions.f <|constrain|>json`.

At its recommended temperature gpt-oss often writes a header loosely: with a channel twice, a part out of order, or
words run together. So each part is searched for, and the rest is ignored.
"""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

_CHANNELS = "analysis|commentary|final"
_CHANNEL = re.compile(rf"(?:^|<\|channel\|>|assistant)[^\w<]*({_CHANNELS})")
_OTHER_AUTHOR = re.compile(r"<\|start\|>\s*(?:user|system|developer|tool|functions\.|browser|python)")
_RECIPIENT = re.compile(r"\bto=(?!(?:assistant|user|all)(?![\w.-]))(functions[./])?|(?<!<\|start\|>)(functions\.)")
_NAME = re.compile(r"[^\s<]*")
_AFTER_NAME = re.compile(rf"(?:json|{_CHANNELS})?(?![\w.-])")
_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to=")
_KNOWN_PARTS = re.compile(rf"(?:\s|<\|\w+\|>|to=[^\s<]*|(?:assistant|json|{_CHANNELS})\b\?*)*")
_MAX_SEARCHED = 1024


class Header(NamedTuple):
    kind: Literal["reasoning", "preamble", "final", "call", "unknown recipient"]
    function: str = ""
    """The name of the function that a call is for."""


def read_header(text: str, functions: Collection[str]) -> Header:
    """`functions` are those that the model may call."""
    text = text[-_MAX_SEARCHED:]
    if recipients := list(_RECIPIENT.finditer(text)):
        names = (_function(recipient, functions) for recipient in recipients)
        name = next(filter(None, names), "")
        return Header("call", name) if name else Header("unknown recipient")
    if _OTHER_AUTHOR.search(text):  # The model is imagining what a tool or the user will say.
        return Header("reasoning")
    channels = _CHANNEL.findall(text)
    channel = channels[-1] if channels else ""
    if channel == "analysis":
        return Header("reasoning")
    return Header("final" if channel == "final" else "preamble")


def stray_text(header: str) -> str:
    """What the model said in a header that it never closed with `<|message|>`."""
    known = _KNOWN_PARTS.match(header)
    rest = header[known.end() :] if known else header
    is_cut_word = any(word.startswith(rest) for word in _WORDS)
    return "" if is_cut_word else rest


def _function(recipient: re.Match[str], functions: Collection[str]) -> str:
    """The function that a recipient names. It is empty for a built-in tool, such as `python` or `browser.search`."""
    rest = recipient.string[recipient.end() :]
    offered = [name for name in functions if rest.startswith(name) and _AFTER_NAME.match(rest, len(name))]
    if offered:
        return max(offered, key=len)
    # As in other formats, a call of an unknown function reaches the client, which can tell the model its mistake.
    written = _NAME.match(rest)
    is_function = any(recipient.groups())
    return written[0] if written and is_function and functions else ""
