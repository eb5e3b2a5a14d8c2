"""MiniMax-M2's tool calls: one block of `<invoke name="...">`, with a `<parameter name="...">` for each argument."""

import re

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.tagged_calls import OneBlockCalls, UntypedTagCalls

_NAME = r"""["']?([^<>"\n]+?)["']?>"""
"""The model also writes single quotes, or none."""


class MiniMaxCalls(OneBlockCalls, UntypedTagCalls):
    block = (markers.MINIMAX_CALLS, markers.MINIMAX_CALLS_END)
    call = ("<invoke name=", "</invoke>")
    value = ("<parameter name=", "</parameter>")
    lead = "\n"
    padding = ""
    head = '<invoke name="{name}">'
    tag = '<parameter name="{name}">'
    head_pattern = re.compile(call[0] + _NAME)
    tag_pattern = re.compile(value[0] + _NAME)
    tag_ends = (">", "<", "\n")
