"""The kinds of work that both engines are given. A line's name seeds its prompts, so each engine gets the same ones."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import ClassVar

Generate = Callable[[list[list[int]], list[int]], float]
"""Takes prompts and the lengths of their answers, and returns the seconds that they took."""

_SHORT_ANSWER, _LONG_ANSWER = 16, 144


@dataclass(frozen=True)
class Steps:
    """A decode step. Two runs differ only in their answers' length, so that what remains of the prefill cancels."""

    batch: int
    context: int
    unit: ClassVar[str] = "ms"

    @property
    def name(self) -> str:
        return f"step_{self.batch}x{self.context}"

    @property
    def title(self) -> str:
        return f"Step, {self.batch} x {self.context:,} tokens"

    def measure(self, generate: Generate, token_ids: Sequence[int]) -> float:
        prompts = _prompts(random.Random(self.name), token_ids, [self.context] * self.batch)
        short, long = [_SHORT_ANSWER] * self.batch, [_LONG_ANSWER] * self.batch
        generate(prompts, short)  # Fills the prefix cache.
        generate(prompts, short)  # Warms up what a prefix hit runs.
        extra_seconds = median(generate(prompts, long) - generate(prompts, short) for _ in range(3))
        if extra_seconds <= 0:
            raise ValueError("longer answers took no longer than short ones; is the machine busy?")
        return 1e3 * extra_seconds / (_LONG_ANSWER - _SHORT_ANSWER)


@dataclass(frozen=True)
class Prefill:
    """The first token of a new prompt."""

    tokens: int
    repeats: int = 7
    unit: ClassVar[str] = "ms"

    @property
    def name(self) -> str:
        return f"prefill_{self.tokens}"

    @property
    def title(self) -> str:
        return f"Prefill of {self.tokens:,} tokens"

    def measure(self, generate: Generate, token_ids: Sequence[int]) -> float:
        warm_up, *timed = _prompts(random.Random(self.name), token_ids, [self.tokens] * (1 + self.repeats))
        generate([warm_up], [1])
        return 1e3 * median(generate([prompt], [1]) for prompt in timed)


@dataclass(frozen=True)
class Load:
    """Many requests at once. `prompt` and `answer` are the least and the most tokens, and lengths are uniform."""

    name: str
    requests: int
    prompt: tuple[int, int]
    answer: tuple[int, int]
    unit: ClassVar[str] = "tokens/s"

    @property
    def title(self) -> str:
        return "{} requests, {:,} to {:,} tokens in, {:,} to {:,} out".format(self.requests, *self.prompt, *self.answer)

    def measure(self, generate: Generate, token_ids: Sequence[int]) -> float:
        draw = random.Random(self.name)
        prompt_lengths = [draw.randint(*self.prompt) for _ in range(self.requests)]
        answer_lengths = [draw.randint(*self.answer) for _ in range(self.requests)]
        warm_up = _prompts(draw, token_ids, prompt_lengths[: self.requests // 4])
        generate(warm_up, [8] * len(warm_up))
        return sum(answer_lengths) / generate(_prompts(draw, token_ids, prompt_lengths), answer_lengths)


Work = Steps | Prefill | Load


def _prompts(draw: random.Random, token_ids: Sequence[int], lengths: Sequence[int]) -> list[list[int]]:
    return [draw.choices(token_ids, k=length) for length in lengths]
