"""The references of the block drafters' ops against plain mathematics."""

import math
from itertools import product

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels.reference.sampling import gumbel_noise
from tests.kernels.scenes import DEVICE, ints, make_plan, make_rotation, make_rows, make_sampling, randint, randn


def turned(heads, norm, cos_sin_cache):
    """RMS norm, then RoPE as a product of complex numbers."""
    normed = heads / (heads.square().mean(-1, keepdim=True) + 0.1).sqrt() * norm
    z = torch.complex(*normed.chunk(2, -1)) * torch.complex(*cos_sin_cache.chunk(2, -1))[:, None]
    return torch.cat([z.real, z.imag], -1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("window", "page_size"), [(0, 4), (3, 5), (9, 11), (40, 43)])
def test_stored_context_and_a_block_match_dense_masked_attention(window, page_size, causal):
    """Two chunks and a round store 22 positions. The last 2 are rejected drafts, and the block starts at 20."""
    rows, cos_sin_cache = make_rows([20], 2, 4), make_rotation(25, 8)
    heads, (q_norm, k_norm) = randn(25, 8, 8), randn(2, 8)
    cache = torch.full((15, 2, 2, page_size, 8), torch.nan, device=DEVICE)
    kv = torch.cat([heads[:20, 4:].flatten(1), randn(2, 32)]).split([4, 15, 3])
    plans = make_plan(chunks=[(1, 0, 4)]), make_plan(chunks=[(1, 4, 15)]), make_plan([1], 3)
    for plan, part in zip(plans, kv, strict=True):
        reference.store_context(part, cache, reference.prepare(rows, plan, 4), cos_sin_cache, k_norm, 0.1, window)
    rows.length[1] = 21
    qkv = heads[20:].flatten(1).repeat(2, 1)
    actual = reference.attend_block(qkv, cache, rows, ints([0, 1]), cos_sin_cache, q_norm, k_norm, 0.1, window, causal)

    q, k, v = turned(heads[:, :4], q_norm, cos_sin_cache), turned(heads[:, 4:6], k_norm, cos_sin_cache), heads[:, 6:]
    scores = torch.einsum("phd,khd->pkh", q, k.repeat_interleave(2, 1)) / math.sqrt(8)
    for p, key in product(range(25), repeat=2):
        if (window and abs(p - key) >= window) or (causal and key > p):
            scores[p, key] = -math.inf
    expected = torch.einsum("pkh,khd->phd", scores.softmax(1), v.repeat_interleave(2, 1))
    torch.testing.assert_close(actual[5:], expected[20:].flatten(1))
    assert not actual[:5].any()


def test_convolution_matches_a_loop():
    x, base, deltas = randn(8, 6), randn(3, 6), randn(8, 3, 2)
    expected = torch.zeros_like(x)
    for j, tap, c in product(range(8), range(3), range(6)):
        if j % 4 >= tap:
            expected[j, c] += (base[tap, c] + deltas[j, tap, c // 3]) * x[j - tap, c]
    torch.testing.assert_close(reference.convolve_block(x, base, deltas, 4), expected)


@pytest.mark.parametrize("vocabulary", [0, 5, 40])
def test_top_candidates_match_sorted(vocabulary):
    logits = torch.tensor([math.nan, -math.inf, -1, -0.0, 0, 2, math.inf], device=DEVICE)[randint(7, 6, vocabulary)]
    for line, values, places in zip(logits.tolist(), *reference.top_candidates(logits, 24), strict=True):
        best = sorted(((x, i) for i, x in enumerate(line) if x > -math.inf), key=lambda pair: -pair[0])
        assert list(zip(values.tolist(), places.tolist(), strict=True)) == (best + [(-math.inf, 0)] * 24)[:24]


@pytest.mark.parametrize("temperature", [0, 3])
def test_walk_matches_a_dense_table_of_pairs(temperature):
    rows, values, ids, gates = make_rows([9]), randn(2, 12, 4), randint(50, 2, 12, 4), randn(2, 12, 3)
    sampling, (before, after) = make_sampling(rows, 1, temperature=temperature), randn(2, 50, 3)
    path = [int(rows.tokens[1, 8])]
    for j in range(12):
        scores = values[0, j] + (before @ gates[0, j].diag() @ after.T)[path[-1], ids[0, j]]
        scores += temperature * gumbel_noise(sampling.seed[1], 9 + j, torch.arange(50, device=DEVICE))[ids[0, j]]
        path.append(int(ids[0, j, scores.argmax()]))
    drafts = reference.walk_candidates(values, ids, gates, before, after, rows, sampling, ints([1, 0]))
    assert drafts.tolist() == [path[1:], [0] * 12]
