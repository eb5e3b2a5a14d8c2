"""The process that compiles grammars and computes masks. It speaks msgpack on its standard streams, and ends with them.

Here that work holds no GIL of the driver's, and a grammar that crashes llguidance or never compiles can be ended.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import msgpack

from enfilade.runtime.sampling.grammars import Cursor, Grammar, Vocabulary

_THREADS = 8
_STACK = 2**27
"""llguidance recurses once for each link in a chain of rules or references."""
_CACHED_GRAMMARS = 64
_MAX_CAUSE = 400
_TICKS = 20
_writing = threading.Lock()


def _reply(key: int, masks: Sequence[bytes], failure: str | None) -> None:
    cause = failure and " ".join(failure.split())[:_MAX_CAUSE]
    with _writing:
        sys.stdout.buffer.write(msgpack.packb((key, masks, cause)))
        sys.stdout.buffer.flush()


class _Server:
    def __init__(self, tokenizer_json: str, size: int, eos_ids: Sequence[int], patience: float) -> None:
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(Grammar, Vocabulary(tokenizer_json, size, eos_ids)))
        self._cursors: dict[int, list[Cursor]] = {}
        self._tick = 1
        self._began: dict[int, int] = {}
        # Two pools, so that slow compiles hold up no answer that is under way.
        self._opening = ThreadPoolExecutor(_THREADS)
        self._masking = ThreadPoolExecutor(_THREADS)
        threading.Thread(target=self._watch, args=(patience,), daemon=True).start()

    def take(self, key: int, job: Sequence[Any] | None) -> None:
        """Start a job of the answer `key`. With None, forget the answer."""
        if job is None:
            self._cursors.pop(key, None)
            return
        alone, rules, tokens, drafts = job
        pool = self._masking if tokens else self._opening
        work = pool.submit(self._run, key, self._cursors.setdefault(key, []), rules, tokens, drafts)
        if alone:
            work.result()

    def _run(self, key: int, held: list[Cursor], rules: Any, tokens: Sequence[int], drafts: Sequence[int]) -> None:
        self._began[key] = self._tick
        try:
            if rules:
                *grammar, stop_ids, min_tokens, prefix = rules
                held.append(Cursor(self._compile(*grammar), stop_ids, min_tokens, prefix))
            for token in tokens:
                held[0].advance(token)
            masks, failure = held[0].masks(drafts)
        except BaseException as error:  # A panic in Rust is no `Exception`.
            masks, failure = [], str(error) or type(error).__name__
        if self._began.pop(key, 0):
            _reply(key, masks, failure)

    def _watch(self, patience: float) -> None:
        """Fail a job that takes too long. A thread cannot be ended, so exit. The driver starts a new process."""
        while True:
            time.sleep(patience / _TICKS)
            self._tick += 1  # Not the clock, so that a process that was suspended blames no job.
            for key, began in self._began.copy().items():
                if self._tick > began + _TICKS and self._began.pop(key, 0):
                    _reply(key, [], f"it takes more than {patience:g} s of work")
                    os._exit(0)


def main() -> None:
    """The first message is the settings. The reply to it, with key 0, says whether they can be used."""
    threading.stack_size(_STACK)
    sys.setswitchinterval(5e-4)
    messages = msgpack.Unpacker(open(0, "rb", buffering=0), max_buffer_size=2**30)  # noqa: SIM115
    try:
        server = _Server(*next(messages))
    except Exception as error:
        _reply(0, [], f"llguidance cannot read the model's tokenizer: {error}")
        return
    _reply(0, [], None)
    for message in messages:
        server.take(*message)
    os._exit(0)  # With no wait for jobs that nobody will read.


if __name__ == "__main__":
    main()
