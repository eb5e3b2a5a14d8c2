"""Gives every answer a seed, which keys its noise on every rank and after a preemption or a recovery."""

import hashlib
import secrets
from array import array
from collections import Counter
from collections.abc import Sequence

from enfilade.runtime.driver.seqs import Seq

_MAX_PROMPTS = 2**19


class Seeds:
    """A request with no seed gets a random one, or one that is derived from the engine's.

    A derived seed depends on the prompt, and on how often its caller has sent it. So a repeated prompt gets a new
    answer, and the order in which different prompts arrive does not matter.
    """

    def __init__(self, engine_seed: int | None) -> None:
        self._engine_seed = None if engine_seed == -1 else engine_seed
        self._sent: Counter[int] = Counter()
        """How often each prompt has been sent, by its hash."""
        self._era = 0
        """How often those counts have been dropped, to bound their memory."""

    def assign(self, seqs: Sequence[Seq], seed: int | None, caller: str) -> None:
        """Seed the answers of one request, once it is accepted. Calls must not overlap."""
        first = self._draw(seqs[0].tokens, caller) if seed is None else seed
        for index, seq in enumerate(seqs):
            signed = (first + index + 2**63) % 2**64 - 2**63
            seq.params = seq.params._replace(seed=signed, unseeded=seed is None and self._engine_seed is None)

    def _draw(self, prompt: list[int], caller: str) -> int:
        if self._engine_seed is None:
            return secrets.randbits(64)
        if len(self._sent) >= _MAX_PROMPTS:
            self._sent = Counter()
            self._era = self._era + 1
        prompt_hash = _hash(f"{self._engine_seed} {self._era} {caller} ".encode() + array("i", prompt).tobytes())
        self._sent[prompt_hash] += 1
        return _hash(f"{prompt_hash} {self._sent[prompt_hash]}".encode())


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])
