"""Enfilade: a multi-GPU LLM inference runtime.

Names are imported at first use, so that `launch --help` and Ray's helper processes do not pay for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from enfilade.runtime.chat.reply import Reply, ToolCall
    from enfilade.runtime.driver.requests import Request
    from enfilade.runtime.errors import (
        ConfigError,
        EnfiladeError,
        EngineClosed,
        GenerationError,
        InvalidRequest,
        QueueFull,
        RankFailure,
    )
    from enfilade.runtime.llm import LLM
    from enfilade.runtime.results import Output, Result
    from enfilade.runtime.sampling.params import SamplingParams

__all__ = [
    "LLM",
    "ConfigError",
    "EnfiladeError",
    "EngineClosed",
    "GenerationError",
    "InvalidRequest",
    "Output",
    "QueueFull",
    "RankFailure",
    "Reply",
    "Request",
    "Result",
    "SamplingParams",
    "ToolCall",
]
_HOMES = {
    "LLM": "llm",
    "Output": "results",
    "Reply": "chat.reply",
    "Request": "driver.requests",
    "Result": "results",
    "SamplingParams": "sampling.params",
    "ToolCall": "chat.reply",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'enfilade' has no attribute {name!r}")
    return getattr(import_module(f"enfilade.runtime.{_HOMES.get(name, 'errors')}"), name)
