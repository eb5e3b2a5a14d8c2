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
from enfilade.runtime.driver.step_masks import StepMasks
from enfilade.runtime.errors import GenerationError, InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs

GATHERING = 0.005
"""The seconds for which constrained rows wait for each other's masks, to share a step, when no other row runs."""


@dataclass(slots=True)
class Guide:
    """The grammar of one answer."""

    key: int
    """Names the answer to the mask process."""
    rules: Rules
    first_masks: Sequence[bytes] = ()
    """With none, they are asked for when the answer is queued."""
    failure: GenerationError | None = None
    """Why the grammar failed, at the next position or after one of the drafts."""
    ended: bool = False


class Guides:
    """Guides are made and compiled on any thread. The rest is for the engine's, on which `post` runs a function."""

    def __init__(
        self,
        model: ModelInfo,
        tokenizer: Tokenizer | None,
        masks: StepMasks,
        post: Callable[[Callable[[], object]], object],
    ) -> None:
        self._backend: Any = tokenizer and getattr(tokenizer.hf, "backend_tokenizer", None)
        self._model = model
        self._masks = masks
        self._post = post
        self._keys = count(1)
        self.client = MaskClient(lambda: self._backend.to_str(), model.vocab_size, model.eos_token_ids)
        self._awaited: set[int] = set()
        """The keys of the last `ask` whose masks have not come."""
        self._asked_at = 0.0

    def prepare(self, params: SamplingParams, seqs: Sequence[Seq]) -> list[Guide | None]:
        """Compile a request's grammar, and compute its first mask. This may take seconds."""
        if params.structured_outputs is None:
            return [None] * len(seqs)
        rules = rules_of(params, seqs[0].params.stop_ids)
        masks = self.compile(rules)
        return [Guide(next(self._keys), rules, masks) for _ in seqs]

    def guide(self, rules: Rules) -> Guide:
        """For an answer whose grammar is known to compile, and which may have tokens already."""
        return Guide(next(self._keys), rules)

    def compile(self, rules: Rules) -> Sequence[bytes]:
        """Returns the grammar's first mask, or raises `InvalidRequest`."""
        if self._backend is None:
            raise InvalidRequest("structured output needs a tokenizer with a tokenizer.json, and the model has none")
        if not self._model.eos_token_ids:
            raise InvalidRequest("structured output needs an eos_token_id, and the model's config has none")
        replies: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        key = next(self._keys)
        self.client.ask(key, Job(rules, [], 0, (), lambda *reply: replies.put(reply)))
        masks, failure = replies.get()
        self.client.forget(key)
        if not masks:
            raise InvalidRequest(f"the {'schema' if rules.kind == 'json' else rules.kind} cannot be used: {failure}")
        return masks

    def ask(self, guided: Sequence[tuple[Guide, Seq, Callable[[GenerationError], object]]]) -> None:
        """Ask for the masks of sequences that have just grown. Each comes with what to call if its grammar fails."""
        self._awaited = {guide.key for guide, _, _ in guided}
        self._asked_at = time.monotonic()
        for guide, seq, fail in guided:
            done = partial(self._on_done, guide, seq, fail)
            self.client.ask(guide.key, Job(guide.rules, seq.tokens, seq.params.prompt_length, seq.proposal, done))

    def forget(self, guide: Guide) -> None:
        guide.ended = True
        self.client.forget(guide.key)

    def gathering(self) -> bool:
        """Whether masks that were asked for just now are still to come."""
        return bool(self._awaited) and time.monotonic() < self._asked_at + GATHERING

    def _on_done(
        self, guide: Guide, seq: Seq, fail: Callable[[GenerationError], object], masks: list[bytes], failure: str | None
    ) -> None:
        def take() -> None:
            self._awaited.discard(guide.key)
            if guide.ended:
                return
            guide.failure = GenerationError(f"the answer's grammar failed: {failure}") if failure else None
            if masks:
                self._masks.put(seq, masks)
            elif guide.failure:
                fail(guide.failure)

        self._post(take)


def rules_of(params: SamplingParams, stop_ids: Sequence[int]) -> Rules:
    """Those of a request that has `structured_outputs`."""
    structure = params.structured_outputs
    assert isinstance(structure, StructuredOutputs)
    return Rules(*_source(structure), structure.after, stop_ids, params.min_tokens, structure.prefix)


def _source(structure: StructuredOutputs) -> tuple[str, str]:
    if structure.regex:
        return "regex", structure.regex
    if structure.choice:
        return "choice", json.dumps(structure.choice)
    if structure.grammar:
        return "grammar", structure.grammar
    return "json", structure.schema_text()
