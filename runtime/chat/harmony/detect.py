"""Decides whether a conversation is in Harmony."""

from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat.harmony import markers
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.errors import InvalidRequest


def token_ids(added_tokens: Mapping[int, Any]) -> dict[str, int]:
    """The id of each of Harmony's markers. It is empty unless the tokenizer has all: other models use some too."""
    ids = {added.content: token for token, added in added_tokens.items() if added.content in markers.TOKENS}
    return ids if len(ids) == len(markers.TOKENS) else {}


def is_harmony(template: str, has_tokens: bool, settings: ChatSettings) -> bool:
    """Harmony's reasoning and calls are one format, so a parser flag that disagrees with the model is refused."""
    found = has_tokens and markers.START in template and markers.MESSAGE in template
    flags = (
        ("--tool-call-parser", settings.tool_parser, markers.TOOL_PARSER),
        ("--reasoning-parser", settings.reasoning_parser, markers.REASONING_PARSER),
    )
    for flag, given, own in flags:
        if found and given not in (None, own):
            raise InvalidRequest(f"{flag} {given} cannot read gpt-oss's format; leave it out, or give {own}")
        if not found and given == own:
            raise InvalidRequest(f"{flag} {own} is for gpt-oss's format, which this model's tokens or template lack")
    return found
