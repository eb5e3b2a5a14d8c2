"""Triton's hyper-connections against the references."""

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels.layouts import HyperConnection, Update
from enfilade.kernels.triton import streams as tuned
from tests.kernels.scenes import DEVICE, DTYPES, assert_rows_close, on_gpu, randn

pytestmark = pytest.mark.usefixtures("poisoned_scratch", "either_build")


def make_hyper(hidden, dtype, head=False, iterations=20):
    """Bases and scales over the range that the published weights have."""
    mixes = 4 if head else 24
    fn, base = randn(mixes, 4 * hidden, scale=(4 * hidden) ** -0.5), randn(mixes, scale=2)
    base[1::5], base[2::7] = -30, 10
    scale = torch.tensor([2.0, 0.02, 1.0][: 1 if head else 3], device=DEVICE)
    return HyperConnection(fn, base, scale, randn(hidden, dtype=dtype), 1e-6, 1e-6, iterations)


def make_streams(count, hidden, dtype):
    """Streams with a gap between tokens, the first of which is far outside float16's range, and an update."""
    streams = randn(count, 5, hidden)[:, :4]
    streams[0] *= 1e5
    return streams, Update(randn(count, hidden, dtype=dtype), torch.rand(count, 5, 4, device=DEVICE))


def widen(fields):
    return type(fields)(*(x.double() if isinstance(x, torch.Tensor) else x for x in fields))


def check_mix(streams, update, hyper):
    exact = streams.double()
    expected = reference.hyper_connection(exact, update and widen(update), widen(hyper))
    normed, extra = tuned.hyper_connection(streams, update, hyper)
    assert normed.dtype == hyper.norm.dtype
    assert_rows_close(streams, exact)
    assert_rows_close(normed, expected[0])
    assert_rows_close(extra, expected[1])
    if extra.ndim == 3:
        torch.testing.assert_close(extra.double(), expected[1], rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize(
    ("count", "hidden", "dtype", "head", "updated", "iterations"),
    [
        (2, 128, torch.float32, False, True, 20),
        (1, 160, torch.float16, False, False, 1),
        (2, 128, torch.float16, True, True, 20),
        pytest.param(5, 4200, torch.float32, False, True, 2, marks=pytest.mark.full),
        pytest.param(17, 80, torch.float32, False, True, 3, marks=pytest.mark.full),
        pytest.param(194, 40, torch.float16, False, True, 2, marks=pytest.mark.full),
    ],
)
def test_mix_streams(count, hidden, dtype, head, updated, iterations):
    streams, update = make_streams(count, hidden, dtype)
    check_mix(streams, update if updated else None, make_hyper(hidden, dtype, head, iterations))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 7, 100, 1531])
@pytest.mark.parametrize(
    ("dtype", "head", "updated"),
    [
        (torch.bfloat16, False, True),
        (torch.float32, False, False),
        (torch.float16, True, True),
        (torch.float16, False, True),
    ],
)
def test_mix_real_streams(count, dtype, head, updated):
    streams, update = make_streams(count, 4096, dtype)
    update, hyper, copies = update if updated else None, make_hyper(4096, dtype, head), [streams.clone() for _ in "ab"]
    check_mix(streams, update, hyper)
    first, second = (tuned.hyper_connection(copy, update, hyper) for copy in copies)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "hidden"), [(2, 600), on_gpu(300, 4096)])
def test_spread(dtype, count, hidden):
    streams, update = make_streams(count, hidden, dtype)
    exact = streams.double()
    reference.spread(exact, widen(update))
    tuned.spread(streams, update)
    assert_rows_close(streams, exact)


@pytest.mark.parametrize(("count", "hidden"), [(2, 128), on_gpu(40, 4096), on_gpu(600, 4096)])
def test_nan_stays_in_its_token(count, hidden):
    streams, update = make_streams(count, hidden, torch.bfloat16 if hidden > 128 else torch.float32)
    update.values[1, 5] = torch.nan
    for result in tuned.hyper_connection(streams, update, make_hyper(hidden, update.values.dtype, iterations=2)):
        assert result.flatten(1).isnan().any(1).nonzero().tolist() == [[1]]


def test_other_numbers_of_streams_are_refused():
    with pytest.raises(ValueError, match="4 contiguous streams"):
        tuned.hyper_connection(randn(1, 2, 128), None, make_hyper(128, torch.float32))


@pytest.mark.gpu
def test_streams_past_two_to_the_31_elements():
    streams = torch.empty(3, 2**30 + 16, device=DEVICE)[:, : 4 * 4096].view(3, 4, 4096).normal_()
    check_mix(streams, make_streams(3, 4096, torch.bfloat16)[1], make_hyper(4096, torch.bfloat16))
