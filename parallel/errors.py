"""The root of Enfilade's errors, the two that ranks can raise, and how they quote a cause."""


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


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2]
