"""Enfilade: a multi-GPU LLM inference runtime.

Names are imported at first use, so that `launch --help` and Ray's helper processes do not pay for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from enfilade.launch.client.client import AccessDenied, Client, Unavailable
    from enfilade.launch.client.completion import Completion
    from enfilade.launch.on_ray.data import BatchGenerator
    from enfilade.launch.on_ray.serve import build_serve_app
    from enfilade.launch.on_ray.start import init_ray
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
    from enfilade.runtime.prompts import TextPrompt, TokensPrompt
    from enfilade.runtime.results import Output, Result
    from enfilade.runtime.sampling.params import SamplingParams
    from enfilade.runtime.sampling.structured import StructuredOutputs, StructuredOutputsParams

__all__ = [
    "LLM",
    "AccessDenied",
    "BatchGenerator",
    "Client",
    "Completion",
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
    "StructuredOutputs",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "Unavailable",
    "build_serve_app",
    "init_ray",
]
_HOMES = {
    "AccessDenied": "launch.client.client",
    "BatchGenerator": "launch.on_ray.data",
    "Client": "launch.client.client",
    "Completion": "launch.client.completion",
    "LLM": "runtime.llm",
    "Output": "runtime.results",
    "Reply": "runtime.chat.reply",
    "Request": "runtime.driver.requests",
    "Result": "runtime.results",
    "SamplingParams": "runtime.sampling.params",
    "StructuredOutputs": "runtime.sampling.structured",
    "StructuredOutputsParams": "runtime.sampling.structured",
    "TextPrompt": "runtime.prompts",
    "TokensPrompt": "runtime.prompts",
    "ToolCall": "runtime.chat.reply",
    "Unavailable": "launch.client.client",
    "build_serve_app": "launch.on_ray.serve",
    "init_ray": "launch.on_ray.start",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'enfilade' has no attribute {name!r}")
    return getattr(import_module(f"enfilade.{_HOMES.get(name, 'runtime.errors')}"), name)
