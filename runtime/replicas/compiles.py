"""The grammars of requests that are being submitted, until an engine has said whether each can be used."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

from enfilade.runtime.driver.mask_client import Rules
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.replicas.replica import Replica


@dataclass(slots=True)
class _Compile:
    rules: Rules
    verdict: Future[None]
    replica: Replica | None = None


class Compiles:
    """For the dispatcher's thread."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._keys = count()
        self._open: dict[int, _Compile] = {}

    def add(self, rules: Rules, verdict: Future[None]) -> None:
        self._open[next(self._keys)] = _Compile(rules, verdict)

    def ask(self) -> None:
        """The least loaded engine is asked, since the request is likeliest to go there. It needs no ranks for this."""
        for key, each in self._open.items():
            if not each.replica:
                up = [replica for replica in self._replicas if replica.state in ("serving", "recovering")]
                each.replica = min(up, key=lambda replica: replica.load, default=None)
                if each.replica:
                    each.replica.process.send("compile", key, each.rules)

    def settle(self, key: int, refusal: EnfiladeError | None) -> None:
        verdict = self._open.pop(key).verdict
        if refusal:
            verdict.set_exception(refusal)
        else:
            verdict.set_result(None)

    def take_back(self, replica: Replica) -> None:
        """Its engine has ended, so another is asked."""
        for each in self._open.values():
            if each.replica is replica:
                each.replica = None
