"""Triton's lookups and norms, and both backends' matmuls, against the references."""

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import Activation, NormedUpdate
from enfilade.kernels.triton.gated_tiles import gated_tiles
from enfilade.kernels.triton.offline import GPUS
from tests.kernels.scenes import DTYPES, assert_rows_close, ints, on_gpu, randn
from tests.kernels.test_projections import each_kind, in_16_bits, make_weight, slow


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("either_build")
def test_embed(dtype):
    weight, ids = randn(9, 1100, dtype=dtype), ints([0, 4, 5, 13, 14, 7])
    assert torch.equal(tuned.embed(ids, weight, 5), reference.embed(ids, weight, 5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "updated"), [(37, True), (2560, True), (2560, False)])
@pytest.mark.usefixtures("either_build")
def test_add_norm(dtype, hidden, updated):
    residual, weight = randn(6, hidden)[::2], randn(hidden, dtype=dtype)
    update, expected_residual = randn(3, hidden, dtype=dtype) if updated else None, residual.clone()
    expected = reference.add_norm(expected_residual, update, weight, 0.1)
    assert_rows_close(tuned.add_norm(residual, update, weight, 0.1), expected)
    assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_add_norm_takes_a_float32_update_past_the_range_of_float16(dtype):
    residual, update, weight = randn(3, 2560), randn(3, 2560, scale=1e6), randn(2560, dtype=dtype)
    total = residual + update
    assert_rows_close(tuned.add_norm(residual, update, weight, 0.1), reference.add_norm(total, None, weight, 0.1))
    assert torch.equal(residual, total)


@pytest.mark.parametrize(("branches", "norms"), [(0, 1), (1, 0), (1, 3), (2, 1)])
@pytest.mark.parametrize("hidden", [37, on_gpu(5376)])
@pytest.mark.usefixtures("either_build")
def test_sandwich_norm(hidden, branches, norms):
    residual, gains = randn(6, hidden)[::2], randn(norms, hidden) if norms else None
    values = randn(3, hidden, scale=1e6), randn(3, hidden, dtype=torch.float16)
    extras = (randn(2, hidden), randn(1)) if branches == 2 else ()
    update = NormedUpdate(values[:branches], randn(hidden), *extras) if branches else None
    expected = reference.sandwich_norm(expected_residual := residual.clone(), update, gains, 0.1, torch.float16)
    actual = tuned.sandwich_norm(residual, update, gains, 0.1, torch.float16)
    assert_rows_close(residual, expected_residual)
    if norms:
        assert_rows_close(actual, expected)


@pytest.mark.usefixtures("either_build")
def test_soft_cap_keeps_small_logits_exact_and_an_overflow_visible():
    logits = (randn(3, 1200) * 10 ** randn(3, 1200, scale=2))[:, :1100]
    logits[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    expected = reference.soft_cap(logits.double(), 30).float()
    torch.testing.assert_close(tuned.soft_cap(logits, 30), expected, rtol=5e-6, atol=0, equal_nan=True)
    assert logits[0, :3].isnan().all()


@in_16_bits
@pytest.mark.parametrize("scheme", ["plain", "nvfp4"])
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    [(1, 20, 64), (19, 20, 64), slow(70, 20, 64), *(on_gpu(rows, 10752, 2560) for rows in (1, 8, 40, 2100))],
)
def test_gelu(route, dtype, scheme, rows, outputs, columns):
    x, weight = randn(rows, columns, dtype=dtype), make_weight(scheme, 2 * outputs, columns, dtype=dtype)
    expected = reference.gated_linear(x, weight, None, Activation.GELU)
    assert_rows_close(route.gated_linear(x, weight, None, Activation.GELU), expected)


@each_kind
@pytest.mark.parametrize(
    ("rows", "outputs", "columns", "biased"),
    [
        (1, 13, 1111, True),
        (1, 6, 24, False),
        (5, 37, 1111, True),
        (2, 70, 48, True),
        (17, 66, 40, False),
        (65, 21, 40, True),
        on_gpu(1, 6144, 2560, False),
        on_gpu(1, 2560, 9728, False),
        on_gpu(16, 2560, 9728, False),
        on_gpu(5, 9728, 2560, False),
        on_gpu(33, 9728, 2560, True),
        on_gpu(64, 2560, 4096, False),
        on_gpu(1000, 9728, 2560, False),
    ],
)
def test_products(route, dtype, rows, outputs, columns, biased):
    x, weight = randn(rows, columns, dtype=dtype), randn(2 * outputs, columns, dtype=dtype, scale=columns**-0.5)
    bias = randn(2 * outputs, dtype=dtype) if biased else None
    expected = reference.gated_linear(x.double(), weight.double(), bias.double() if biased else None)
    assert_rows_close(route.gated_linear(x, weight, bias), expected)

    weight, bias = weight[outputs:], bias[outputs:] if biased else None
    expected = reference.linear(x.double(), weight.double(), bias.double() if biased else None, None)
    assert_rows_close(route.linear(x, weight, bias, None), expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"), [(2100, 136, 80), on_gpu(1300, 8200, 1040), on_gpu(5000, 9728, 2560)]
)
def test_gated_tiles_stay_inside_their_buffer(dtype, rows, outputs, columns):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    x, weight = randn(rows, columns, dtype=dtype), randn(2 * outputs, columns, dtype=dtype, scale=columns**-0.5)
    buffer = randn(rows + 2, outputs, dtype=dtype).fill_(torch.nan)
    gated_tiles(x, weight, buffer[1:-1], Activation.SILU)
    assert_rows_close(buffer[1:-1], reference.gated_linear(x.double(), weight.double(), None))
    assert buffer[[0, -1]].isnan().all()
    if outputs > 8192:
        assert torch.equal(tuned.gated_linear(x, weight, None), buffer[1:-1])


@pytest.mark.parametrize(
    ("capability", "rows", "outputs", "columns", "fused"),
    [
        (90, 4096, 9728, 2560, True),
        (90, 4096, 17408, 5120, False),
        (90, 1023, 17408, 2560, False),
        (90, 1024, 4864, 2560, False),
        (80, 4096, 9728, 2560, False),
    ],
)
def test_only_long_narrow_gated_matmuls_on_hopper_are_fused(monkeypatch, capability, rows, outputs, columns, fused):
    module = "enfilade.kernels.triton.gated_tiles"
    monkeypatch.setattr(f"{module}.gpu_info", lambda _: GPUS[capability])
    monkeypatch.setattr(f"{module}.gated_tiles", lambda *_: True)
    monkeypatch.setattr(f"{module}.matmul.gated_linear", lambda *_: False)
    x, weight = (torch.empty(count, columns, dtype=torch.bfloat16, device="meta") for count in (rows, 2 * outputs))
    assert tuned.gated_linear(x, weight, None) is fused


@each_kind
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"), [(1, 13, 64), (3, 13, 1024), on_gpu(300, 1001, 64), on_gpu(5, 151936, 2560)]
)
def test_float32_logits_are_not_rounded_and_stay_inside_their_buffer(route, dtype, rows, outputs, columns):
    x, weight = randn(rows, columns, dtype=dtype), randn(outputs, columns, dtype=dtype)
    bias, buffer = randn(outputs, dtype=dtype), randn(rows + 2, outputs).fill_(torch.nan)
    route.linear(x, weight, bias, buffer[1:-1])
    assert_rows_close(buffer[1:-1], reference.linear(x.double(), weight.double(), bias.double(), None))
    assert buffer[[0, -1]].isnan().all()


@in_16_bits
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    [(1, 13, 256), (7, 13, 1024), on_gpu(16, 2560, 9728), on_gpu(128, 2560, 4096)]
    + [on_gpu(rows, 151936, 256) for rows in (1, 8, 64, 65)],
)
def test_float32_products_pass_the_range_of_float16(route, dtype, rows, outputs, columns):
    x, weight = randn(rows, columns, dtype=dtype, scale=300), randn(outputs, columns, dtype=dtype, scale=300)
    actual = route.linear(x, weight, None, randn(rows, outputs))
    assert_rows_close(actual, x.double() @ weight.double().T)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("rows", "outputs", "columns"), [(2049, 37, 1111), (4096, 2560, 9728)])
def test_a_product_is_added_unrounded_and_past_the_range_of_float16(route, dtype, rows, outputs, columns):
    x, weight = randn(rows, columns, dtype=dtype, scale=100), randn(outputs, columns, dtype=dtype, scale=100)
    before = randn(rows + 2, outputs, scale=1e6)
    route.add_linear((after := before.clone())[1:-1], x, weight)
    assert_rows_close(after[1:-1], before[1:-1] + x.double() @ weight.double().T)
    assert torch.equal(after[[0, -1]], before[[0, -1]])


@each_kind
def test_a_strided_weight_is_refused(route, dtype):
    with pytest.raises(ValueError, match="contiguous"):
        route.linear(randn(1, 8, dtype=dtype), randn(4, 16, dtype=dtype)[:, :8], None, None)


@each_kind
def test_no_rows(route, dtype):
    x, weight = randn(0, 24, dtype=dtype), randn(10, 24, dtype=dtype)
    assert tuned.add_norm(x.float(), None, weight[0], 0.1).shape == (0, 24)
    assert route.linear(x, weight, None, None).shape == (0, 10)
    assert route.gated_linear(x, weight, None).shape == (0, 5)
