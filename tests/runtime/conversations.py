"""A seeded workload of multi-turn conversations, in token ids."""

import random
from collections import deque


class Conversations:
    """Each starts with one of a few system prompts. `open_at_once` of them take turns, in a random order."""

    def __init__(self, seed, count, open_at_once, vocabulary=256, systems=(96, 160)):
        self._rng = random.Random(seed)
        self._ids = range(8, vocabulary)
        self._systems = [self._text(length, length) for length in systems]
        self._unopened = deque((self._rng.choice(self._systems), self._rng.randint(3, 8)) for _ in range(count))
        self._resting = [self._unopened.popleft() for _ in range(open_at_once)]
        self._turns_left = {}

    def next_prompt(self):
        """The next turn, or None while every open conversation waits for an answer."""
        if not self._resting:
            return None
        history, turns = self._resting.pop(self._rng.randrange(len(self._resting)))
        prompt = history + self._text(16, 96)
        self._turns_left[tuple(prompt)] = turns - 1
        return prompt

    def answered(self, prompt, answer):
        if turns := self._turns_left.pop(tuple(prompt)):
            self._resting.append(([*prompt, *answer], turns))
        elif self._unopened:
            self._resting.append(self._unopened.popleft())

    def _text(self, shortest, longest):
        return self._rng.choices(self._ids, k=self._rng.randint(shortest, longest))
