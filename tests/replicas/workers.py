"""Ranks that harm their engine's process. They are for an engine of one rank, which is a thread of it."""

import os
import time

from enfilade.runtime.rank.worker import Worker
from enfilade.runtime.steps import Step
from tests.probes import POISON

HOG, HANG = POISON - 1, POISON - 2


class Deadly(Worker):
    """A prompt that starts with `POISON` ends the process, and so does any while its model's folder has `doom`.

    With `HOG` it holds the GIL for 5 s, and with `HANG` it never returns.
    """

    def step(self, message):
        first_tokens = [admission.tokens[0] for admission in Step(*message).admissions]
        if POISON in first_tokens or (self.config.model.folder / "doom").exists():
            os._exit(9)
        if HOG in first_tokens:
            began = time.monotonic()
            sum(range(10**7))
            sum(range(int(10**7 * 5 / (time.monotonic() - began))))
        while HANG in first_tokens:
            time.sleep(1)
        super().step(message)
