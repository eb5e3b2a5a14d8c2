"""The packed formats and the ops that round into them, against the equations."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from enfilade.kernels import reference
from enfilade.kernels.formats import Layout, Packed, index_key_bytes, key_bytes
from enfilade.kernels.layouts import Compressor, Entries, Tokens
from enfilade.kernels.reference import packing
from enfilade.kernels.reference.weights import dequantize, pack_codes
from tests.deepseek.equations import E2M1, E4M3, e4m3, mixed, q4, q8

BYTES = torch.arange(256, dtype=torch.uint8)
SCALES = [math.nan if byte == 255 else 2.0 ** (byte - 127) for byte in range(256)]


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted.float(), atol=0, rtol=0, equal_nan=True)


def test_every_fp8_code_decodes_with_every_scale():
    scales = packing.E8M0.to(torch.bfloat16)[:, None].expand(256, 2)
    matrix = Packed(Layout.FP8, pack_codes(BYTES.repeat(256 * 128, 1), Layout.FP8), scales, 128)
    wanted = torch.tensor([[e4m3(code) * scale for code in range(256)] for scale in SCALES], dtype=torch.float64)
    assert_same(dequantize(matrix)[::128], wanted)


def test_every_mxfp4_byte_decodes_with_every_scale():
    from transformers.integrations.mxfp4 import FP4_VALUES

    assert [*E2M1.tolist(), *(-E2M1).tolist()] == FP4_VALUES
    halves = [FP4_VALUES[byte >> shift & 15] for byte in range(256) for shift in (0, 4)]
    wanted = torch.tensor([[value * scale for value in halves] for scale in SCALES], dtype=torch.float64)
    assert_same(packing.unpack_fp4(BYTES.repeat(256, 1), BYTES[:, None].expand(256, 16)), wanted)


def hard_values(grid, group, size):
    """Each code, each tie and its neighbours, at several scales; the scale's own boundary; noise; and zeros."""
    ties = ((grid[1:] + grid[:-1]) / 2).float()
    values = torch.cat([grid.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    lines = torch.cat([values, -values])[:, None].repeat(1, size)
    lines[:, ::group] = grid[-1]
    past = lines.clone()
    past[:, ::group] = grid[-1] * (1 + 2.0**-12)
    noise = torch.randn(300, size, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 6, 300)[:, None]
    return torch.cat([lines, lines * 2.0**-9, lines * 2.0**7, past, noise, noise[:1] * 0])


@pytest.mark.parametrize("size", [128, 512])
def test_keys_round_as_q8(size):
    keys = hard_values(E4M3, 64, size)
    packed = packing.pack_keys(keys)
    assert packed.shape[1] == key_bytes(size)
    assert_same(packing.unpack_keys(packed, size), q8(keys))


def test_index_keys_round_as_q4_after_sylvesters_matrix():
    keys = hard_values(E2M1, 32, 128)
    assert_same(packing.unpack_index_keys(packing.pack_index_keys(keys), 128), q4(keys))
    torch.testing.assert_close(packing.hadamard(keys[:50]), mixed(keys[:50]).float())


@settings(max_examples=15)
@given(st.sampled_from([(4, False), (4, True), (128, False)]), st.randoms(use_true_random=False))
def test_entries_depend_on_neither_the_chunks_nor_rejected_drafts(kind, random):
    (ratio, indexes), drafts, length = kind, 5, 270
    torch.manual_seed(0)
    span, width = (8, 256) if ratio == 4 else (128, 128)
    compressor = Compressor(torch.randn(ratio, width), torch.randn(128), 1e-6, indexes)
    truth, cos_sin_cache = torch.randn(length + drafts, 2 * width), torch.randn(length + drafts + 1, 64)

    def compress(steps):
        cache = torch.zeros(4, 128 // ratio, index_key_bytes(128) if indexes else key_bytes(128), dtype=torch.uint8)
        tail, entries = (
            torch.zeros(2, span + drafts, 2 * width),
            Entries(cache, torch.tensor([[0] * 3, [2, 3, 1]]), ratio),
        )
        for first, kept, rejected in steps:
            projected = torch.cat([truth[first : first + kept], torch.full((rejected, 2 * width), torch.nan)])
            before = torch.arange(kept + rejected)
            tokens = Tokens(
                torch.ones_like(before), first + before, before, before.flip(0), len(before) if rejected else 0
            )
            reference.sparse.compress(projected, compressor, tail, entries, tokens, cos_sin_cache)
        return cache[[2, 3, 1]].flatten(0, 1)[: length // ratio]

    steps, first = [], 0
    while first < length:
        rejected = random.randint(0, drafts)
        kept = min(random.randint(1, drafts + 1 - rejected if rejected else 40), length - first)
        steps.append((first, kept, rejected))
        first += kept
    assert torch.equal(compress(steps), compress([(0, length, 0)]))
