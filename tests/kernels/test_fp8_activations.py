"""Matmuls on FP8 tensor cores, against the reference, which rounds the activations with PyTorch."""

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.formats import FP8_ROWS
from tests.kernels.scenes import DEVICE, assert_rows_close, randn
from tests.kernels.test_experts import make_experts, make_tokens
from tests.kernels.test_projections import make_weight, project

needs_fp8_cores = pytest.mark.skipif(
    DEVICE.type != "cuda" or torch.cuda.get_device_capability() < (8, 9), reason="needs Ada or Hopper"
)
each_scheme = pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "fp8-fine"])
BFLOAT16 = torch.bfloat16


def make_rounding(scheme, *shape):
    return make_weight(scheme, *shape)._replace(fp8_activations=True)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@each_scheme
def test_the_reference_rounds_only_many_rows(scheme):
    weight, x = make_rounding(scheme, 128, 160), randn(FP8_ROWS + 1, 160)
    exact = project(reference, x, weight._replace(fp8_activations=False))
    assert 0.015 < relative_error(project(reference, x, weight), exact) < 0.035  # Three bits of mantissa.
    assert relative_error(project(reference, x[1:], weight), exact[1:]) < 1e-6


@pytest.mark.gpu
@needs_fp8_cores
@each_scheme
@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize(("outputs", "columns"), [(5120, 4352), (256, 160)])
def test_dense(scheme, dtype, outputs, columns):
    """The tolerance is half the error of the rounding itself, so a kernel that did not round would fail."""
    weight, bias = make_rounding(scheme, outputs, columns), randn(outputs, dtype=dtype, scale=0.1)
    for tokens in 40, 200, 2100:
        x, residual = randn(tokens, 2 * columns, dtype=dtype), randn(tokens, outputs, scale=0.1)
        assert_rows_close(project(tuned, x, weight, 2), project(reference, x, weight, 2), BFLOAT16)
        x = x[:, :columns]
        assert_rows_close(project(tuned, x, weight, bias=bias), project(reference, x, weight, bias=bias), BFLOAT16)
        assert_rows_close(tuned.gated_linear(x, weight, bias), reference.gated_linear(x, weight, bias), BFLOAT16)
        reference.add_linear(expected := residual.clone(), x, weight)
        tuned.add_linear(residual, x, weight)
        assert_rows_close(residual, expected, BFLOAT16)


@pytest.mark.gpu
@needs_fp8_cores
@each_scheme
@pytest.mark.parametrize("tokens", [40, 2100])
def test_zeros_and_nan_stay_in_their_tokens(scheme, tokens):
    weight, x = make_rounding(scheme, 2560, 256), randn(tokens, 256, dtype=BFLOAT16)
    clean = project(tuned, x, weight)
    x[0], x[1, 7], x[2, 9] = 0, torch.nan, torch.inf
    dirty = project(tuned, x, weight)
    assert not dirty[0].any() and not dirty[1:3].isfinite().any() and torch.equal(dirty[3:], clean[3:])


@pytest.mark.gpu
@needs_fp8_cores
@each_scheme
def test_experts(scheme):
    """A hidden value that differs in its last bit may get another code, so only the whole result is compared."""
    model = (2048, 768, scheme, 256, "fp8-block", 16, 32, 4)
    exact = make_experts(model, BFLOAT16)
    experts = exact._replace(w13=exact.w13._replace(fp8_activations=True), w2=exact.w2._replace(fp8_activations=True))
    for tokens in 40, 300, 3000:
        x, routes = make_tokens(model, tokens, BFLOAT16)
        expected = reference.fused_moe(x, routes, experts)
        rounding = relative_error(reference.fused_moe(x, routes, exact), expected)
        assert relative_error(tuned.fused_moe(x, routes, experts), expected) < rounding / 3
    clean = tuned.fused_moe(x, routes, experts)
    x[1] = torch.nan
    dirty = tuned.fused_moe(x, routes, experts)
    assert dirty[1].isnan().all() and torch.equal(dirty[2:], clean[2:])
