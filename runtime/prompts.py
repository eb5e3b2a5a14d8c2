"""The forms in which `LLM` takes prompts and conversations. They are vLLM's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text that the ids came from. The model reads only the ids."""
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
Messages = Sequence[Mapping[str, Any]]
_KEYS = "prompt", "prompt_token_ids", "cache_salt"


def prompt_batch(prompts: Any) -> list[Any]:
    """One prompt or many, as a list of prompts."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise InvalidRequest(f"prompts must be texts or lists of token ids, not {type(prompts).__name__}")
    batch = [prompts] if isinstance(prompts, str | dict) else list(prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


def conversation_batch(messages: Any) -> list[Any]:
    """One conversation or many, as a list of conversations."""
    is_batch = isinstance(messages, list | tuple) and all(isinstance(each, list | tuple) for each in messages)
    return list(messages) if is_batch else [messages]


def one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    """A value for each of `count` prompts, from one for all or a list."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, list | tuple | range):
        return [given] * count
    if len(given) != count:
        raise InvalidRequest(f"there are {count} prompts and {len(given)} {name}")
    return given


def to_request(prompt: Any, params: SamplingParams, priority: int = 0) -> Request:
    if isinstance(prompt, dict):
        given = {key: value for key, value in prompt.items() if value is not None}
        if unknown := [key for key in given if key not in _KEYS]:
            raise InvalidRequest(f"a prompt's {unknown[0]!r} is not supported; give prompt or prompt_token_ids")
        if "cache_salt" in given:
            params = replace(params, cache_salt=given["cache_salt"])
        prompt = given.get("prompt_token_ids", given.get("prompt"))
    return Request(prompt, params, priority=priority)
