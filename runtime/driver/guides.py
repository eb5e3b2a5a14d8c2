"""Keeps each constrained sequence supplied with the masks of its next round."""

import json
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.driver.mask_client import Job, MaskClient, Rules
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.errors import GenerationError, InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs

GATHERING = 0.005
"""The seconds for which constrained rows wait for each other's masks, to share a step, when no other row runs."""


@dataclass(slots=True)
class Guide:
    key: int
    rules: Rules
    failure: GenerationError | None = None
    """Why the grammar failed, at the next position or after one of the drafts."""


class Guides:
    """`prepare` is for any thread, and the rest for the engine's, on which `post` runs a function."""

    def __init__(
        self, model: ModelInfo, tokenizer: Tokenizer | None, post: Callable[[Callable[[], object]], object]
    ) -> None:
        self._backend: Any = tokenizer and getattr(tokenizer.hf, "backend_tokenizer", None)
        self._model, self._post, self._keys = model, post, count(1)
        self.client = MaskClient(lambda: self._backend.to_str(), model.vocab_size, model.eos_token_ids)
        self._latest: set[int] = set()
        self._asked_at = 0.0

    def prepare(self, params: SamplingParams, seqs: Sequence[Seq]) -> list[Guide | None]:
        """Compile a request's grammar, and give its sequences their first mask. This may take seconds."""
        if not isinstance(structure := params.structured_outputs, StructuredOutputs):
            return [None] * len(seqs)
        if self._backend is None:
            raise InvalidRequest("structured output needs a tokenizer with a tokenizer.json, and the model has none")
        if not self._model.eos_token_ids:
            raise InvalidRequest("structured output needs an eos_token_id, and the model's config has none")
        stop_ids = seqs[0].params.stop_ids
        rules = Rules(*_source(structure), structure.after, stop_ids, params.min_tokens, structure.prefix)
        replies: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.client.ask(key := next(self._keys), Job(rules, [], 0, (), lambda *reply: replies.put(reply)))
        masks, failure = replies.get()
        self.client.forget(key)
        if not masks:
            raise InvalidRequest(f"the {'schema' if rules.kind == 'json' else rules.kind} cannot be used: {failure}")
        for seq in seqs:
            seq.masks = masks
        return [Guide(next(self._keys), rules) for _ in seqs]

    def ask(self, guided: Sequence[tuple[Guide, Seq, Callable[[GenerationError], object]]]) -> None:
        """For sequences that have just grown. Each comes with what to call if its grammar lets it go no further."""
        self._latest, self._asked_at = {guide.key for guide, _, _ in guided}, time.monotonic()
        for guide, seq, fail in guided:
            done = partial(self._on_done, guide, seq, fail)
            self.client.ask(guide.key, Job(guide.rules, seq.tokens, seq.params.prompt_length, seq.proposal, done))

    def gathering(self) -> bool:
        """Whether masks that were asked for just now are still to come."""
        return bool(self._latest) and time.monotonic() < self._asked_at + GATHERING

    def _on_done(
        self, guide: Guide, seq: Seq, fail: Callable[[GenerationError], object], masks: list[bytes], failure: str | None
    ) -> None:
        def take() -> None:
            self._latest.discard(guide.key)
            seq.masks = masks
            guide.failure = GenerationError(f"the answer's grammar failed: {failure}") if failure else None
            if guide.failure and not masks:
                fail(guide.failure)

        self._post(take)


def _source(structure: StructuredOutputs) -> tuple[str, str]:
    if structure.regex:
        return "regex", structure.regex
    if structure.choice:
        return "choice", json.dumps(structure.choice)
    return ("grammar", structure.grammar) if structure.grammar else ("json", structure.schema_text())
