"""Every error that Enfilade raises on purpose."""

from typing import Any

from enfilade.parallel.errors import ConfigError, EnfiladeError, RankFailure

__all__ = [
    "CheckpointChanged",
    "CheckpointUnavailable",
    "ConfigError",
    "EnfiladeError",
    "EngineClosed",
    "GenerationError",
    "InvalidRequest",
    "PromptTooLong",
    "QueueFull",
    "RankFailure",
]


class CheckpointChanged(ConfigError):
    """The files are no longer those that the server started with, so no further attempt would serve them."""


class CheckpointUnavailable(ConfigError):
    """This machine cannot get a checkpoint now. It might later, and another machine might."""


class InvalidRequest(EnfiladeError, ValueError):
    """A request that can never be served as it stands."""


class PromptTooLong(InvalidRequest):
    """A text was found to have too many tokens before all of it was tokenised."""


class QueueFull(EnfiladeError, RuntimeError):
    """Too many requests are waiting. Try again later."""


class EngineClosed(EnfiladeError, RuntimeError):
    """The engine has stopped."""


class GenerationError(EnfiladeError, RuntimeError):
    """One request failed while it ran. The engine and the other requests are unharmed."""

    results: list[Any] | None = None
    """From `LLM.generate`: the results of all its prompts, the failed ones included."""
