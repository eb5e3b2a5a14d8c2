"""Which tokens a grammar allows, by llguidance. Only the mask process imports this.

A set of tokens is an integer with a bit for each id. A mask is those bits as little-endian words, compressed.
"""

import json
import re
import zlib
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from enfilade.runtime.sampling.schema_rewrite import enforceable

_LIMITS = LLParserLimits(max_items_in_row=8192, verbose_errors=False)
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"  # With no bound, a model that is kept from its choice may pad for ever.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


class GrammarError(Exception):
    """A grammar is invalid, passes a limit of llguidance's, or has led an answer to a dead end."""


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in set(tokens))


class _Speller:
    """A tokenizer, in the form that llguidance wraps, whose tokens always spell the very text that it was given.

    Where a grammar leaves no choice of text, llguidance allows only that text's tokens. The model's own tokenizer
    would normalise it, or find a special token in it, and the answer would then break its grammar.
    """

    bos_token_id = None

    def __init__(self, own: LLTokenizer) -> None:
        self._own = own
        self.eos_token_id = own.eos_token
        self.tokens = [own.decode_bytes([token]) for token in range(own.vocab_size)]
        self.special_token_ids = list(filter(own.is_special_token, range(own.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._own.tokenize_bytes(text)
        if self._own.decode_bytes(tokens) == text and not any(map(self._own.is_special_token, tokens)):
            return tokens
        return self._own.greedy_tokenize(text.decode())


class Vocabulary:
    """`size` is the model's vocabulary size, which may be more or less than the tokenizer's."""

    def __init__(self, tokenizer_json: str, size: int, eos_ids: Sequence[int]) -> None:
        described = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
        known = max([len(described["model"]["vocab"]), *(added["id"] + 1 for added in described["added_tokens"])])
        speller = _Speller(LLTokenizer(json.dumps(described), max(size, known), eos_ids[0], slices=[]))
        self.tokenizer = LLTokenizer(TokenizerWrapper(speller), eos_token=list(eos_ids))
        self.size = size
        self.texts = speller.tokens[:size]
        self.all = (1 << size) - 1
        self.eos = _bits(eos_ids)
        self.eos_with_text = _bits(set(eos_ids) - set(speller.special_token_ids))


def _source(kind: str, text: str) -> str:
    if kind == "json":
        schema = json.dumps(enforceable(json.loads(text)))
        return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": _WHITESPACE})
    if kind == "regex":
        return LLMatcher.grammar_from_regex(text)
    if kind == "choice":  # As one terminal, since the parser would have an item for each alternative of a rule.
        literals = " | ".join(json.dumps(each, ensure_ascii=False) for each in json.loads(text))
        return "start: CHOICE\nCHOICE: " + literals.replace("\x7f", "\\u007f")  # Lark takes no bare DEL.
    text = text.removeprefix("\ufeff")
    return gbnf_to_lark(text) if _GBNF_RULE.search(text) else text


def _allowed(matcher: LLMatcher) -> int:
    """A matcher that has failed allows EOS, as if all were well."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        cause = matcher.get_error().replace("<non-verbose/>", "").strip()
        raise GrammarError("no text can satisfy it" if cause == "NoExtensionBias" else cause)
    return int.from_bytes(mask, "little")


class Grammar:
    """A compiled grammar, which many answers may share."""

    def __init__(self, vocabulary: Vocabulary, kind: str, text: str, after: str | None) -> None:
        self.vocabulary = vocabulary
        self.marker = (after or "").encode()
        self.start = LLMatcher(vocabulary.tokenizer, _source(kind, text), log_level=0, limits=_LIMITS)
        _allowed(self.start)
        self._free: dict[bytes, int] = {}

    def free(self, begun: bytes) -> int:
        """The tokens allowed after `begun`, a prefix of the marker: all but those that end it and break the grammar."""
        if begun not in self._free:
            matcher, banned = self.start.deep_copy(), []
            for token, text in self._overruns:
                if rest := (begun + text).partition(self.marker)[2]:
                    spelt = self.vocabulary.tokenizer.tokenize_bytes(rest)
                    if matcher.validate_tokens(spelt) < len(spelt):
                        banned.append(token)
            self._free[begun] = self.vocabulary.all & ~_bits(banned)
        return self._free[begun]

    @cached_property
    def _overruns(self) -> list[tuple[int, bytes]]:
        """The tokens that could end the marker and go on with more text."""
        return [(token, text) for token, text in enumerate(self.vocabulary.texts) if self.marker[-1] in text[:-1]]


class Cursor:
    """One answer's position in its grammar. With a marker, the answer is free until it has written the marker."""

    def __init__(self, grammar: Grammar, stop_ids: Sequence[int], min_tokens: int, prefix: str | None = None) -> None:
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._matcher = grammar.start.deep_copy()
        self._stops = _bits(stop_ids)
        self._until_min_tokens = min_tokens
        self._begun: bytes | None = b"" if grammar.marker else None
        """The part of the marker that the answer ends with, or None once it is constrained."""
        self._ended = False
        """It has had its EOS. With `ignore_eos`, more of them follow."""
        if prefix:
            self._begin_with(prefix.encode())

    def _begin_with(self, text: bytes) -> None:
        if self._begun is not None:
            self._await_marker(text)
        else:
            self._matcher.consume_tokens(self._vocabulary.tokenizer.tokenize_bytes(text))
        if self._matcher.is_error():
            raise GrammarError("no text that satisfies it starts as the message to be continued does")

    def _await_marker(self, more: bytes) -> None:
        marker, text = self._grammar.marker, (self._begun or b"") + more
        if marker not in text:
            self._begun = next(marker[:n] for n in reversed(range(len(marker))) if text.endswith(marker[:n]))
        else:
            self._begun = None
            self._matcher.consume_tokens(self._vocabulary.tokenizer.tokenize_bytes(text.partition(marker)[2]))

    def advance(self, token: int) -> None:
        self._until_min_tokens -= 1
        if self._begun is not None:
            self._await_marker(self._vocabulary.texts[token])
        elif self._vocabulary.eos >> token & 1:
            self._ended = True
        else:
            self._matcher.consume_token(token)

    def allowed(self) -> int:
        vocabulary, ends = self._vocabulary, self._vocabulary.eos | self._stops
        if self._begun is not None:
            bits = self._grammar.free(self._begun)
        elif self._ended:
            bits = vocabulary.eos
        else:
            bits = _allowed(self._matcher) & vocabulary.all
            if self._matcher.is_accepting():
                bits |= ends
            else:
                bits &= ~vocabulary.eos_with_text
        if not bits:
            raise GrammarError("the model has no token that it allows")
        if self._until_min_tokens > 0:
            return bits & ~self._stops or bits  # An answer that can only end does so, even before `min_tokens`.
        return bits

    def masks(self, drafts: Sequence[int]) -> tuple[list[bytes], str | None]:
        """The mask of the next position, and of the one after each draft, as far as the drafts could be accepted.

        The grammar may fail after a draft that will be rejected. So that position gets a mask that allows nothing,
        and the cause is returned, not raised.
        """
        found = [self.allowed()]
        ahead = self
        failure = None
        for draft in drafts:
            continuations = found[-1] & ~self._stops
            if not continuations >> draft & 1:
                break
            if ahead is self:  # A copy, since a matcher can take back neither an error nor every kind of token.
                ahead = copy(self)
                ahead._matcher = self._matcher.deep_copy()
            ahead.advance(draft)
            try:
                found.append(ahead.allowed())
            except GrammarError as error:
                found.append(0)
                failure = str(error)
        return [_packed(bits, self._vocabulary.size) for bits in found], failure


@lru_cache(1024)
def _packed(bits: int, size: int) -> bytes:
    return zlib.compress(bits.to_bytes(-(-size // 32) * 4, "little"), 1)
