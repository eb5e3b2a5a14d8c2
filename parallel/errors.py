"""The root of Enfilade's errors, and the two that ranks can raise."""


class EnfiladeError(Exception):
    """An error whose message names its cause in one line."""


class ConfigError(EnfiladeError, ValueError):
    """The options, the checkpoint and the hardware do not make an engine that can run."""


class RankFailure(EnfiladeError, RuntimeError):
    """A rank died, stalled or raised. The engine raises it only when it cannot rebuild the ranks."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(rank, cause)
        self.rank, self.cause = rank, cause

    def __str__(self) -> str:
        return f"rank {self.rank} {self.cause}"
