"""What is particular to Volta's attention: two warps to a long head, a window's tiles, and weights in float16."""

import pytest
import torch

from enfilade.kernels import reference
from tests.kernels.scenes import assert_rows_close, make_cache, make_plan, make_rows, randn
from tests.kernels.test_attention import check_window, mixed_batch
from tests.kernels.test_windows import full

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
HALF = torch.float16


@pytest.mark.parametrize(
    ("size", "window", "fp8"), [(512, 21, False), full(512, 0, True), full(272, 40, True), full(322, 9, False)]
)
def test_two_warps_share_a_long_head(volta, size, window, fp8):
    """Between them, the cases start every variant for such heads."""
    check_window(volta, *mixed_batch(8, 2, 65), (1, 2, size, 8), HALF, window, True, fp8)


@pytest.mark.parametrize("window", [full(1), full(21)])
def test_tiles_of_rows_skip_the_keys_before_their_window(volta, window):
    """A tile has 32 rows and 16 keys, so both the split round and the whole chunk have several."""
    rows = make_rows([90, 120], 33, page_size=4)
    batch = reference.prepare(rows, make_plan([1], 34, [(2, 50, 70)]), 4)
    check_window(volta, rows, batch, (1, 1, 136, 4), HALF, window, True)


def test_a_large_sink_costs_no_precision(volta):
    """Beside the sink, the keys' weights are below float16's range."""
    rows = make_rows([65])
    batch = reference.prepare(rows, make_plan(chunks=[(1, 0, 65)]), 16)
    cache, q = make_cache(rows, batch, 1, 16, 16, HALF), randn(65, 1, 16, dtype=HALF)
    cache[:, 1] *= 1e4
    rest, sinks = (cache, batch, 0.05), randn(1).fill_(17)
    expected = reference.paged_attention(q.float(), *rest, sinks=sinks)
    assert_rows_close(volta.paged_attention(q, *rest, sinks=sinks), expected)
