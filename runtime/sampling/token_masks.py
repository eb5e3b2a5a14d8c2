"""A mask says which tokens may be sampled at one position: a bit for each id, in little-endian words, compressed."""

import zlib
from collections.abc import Sequence
from functools import lru_cache


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def mask_of(tokens: Sequence[int], vocab_size: int) -> bytes:
    mask = bytearray(4 * mask_words(vocab_size))
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return zlib.compress(mask, 1)


@lru_cache(8)
def full_mask(vocab_size: int) -> bytes:
    return mask_of(range(vocab_size), vocab_size)


@lru_cache(64)
def single_mask(token: int, vocab_size: int) -> bytes:
    return mask_of([token], vocab_size)


def allows(mask: bytes, token: int) -> bool:
    return bool(zlib.decompress(mask)[token // 8] >> token % 8 & 1)
