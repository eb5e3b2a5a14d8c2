"""What only Volta's matmuls have: each variant, inputs that need a copy, and values past the range of float16."""

import pytest
import torch

from enfilade.kernels.layouts import Activation
from enfilade.kernels.reference import dense as reference
from enfilade.kernels.sm70 import matmul
from enfilade.kernels.triton.launching import GpuInfo
from tests.kernels.scenes import assert_rows_close, on_gpu, randn
from tests.kernels.test_projections import PACKED, make_weight, project, slow

pytestmark = pytest.mark.usefixtures("volta", "poisoned_scratch")
HALF = torch.float16


@pytest.fixture
def small_gpu(monkeypatch):
    """So that small shapes take the tiles of large ones."""
    monkeypatch.setattr(matmul, "gpu_info", lambda _: GpuInfo(num_sms=2, shared_bytes=96 * 1024, pdl=False))


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize(
    ("tokens", "outputs", "columns", "scheme"),
    [
        (1, 128, 384, "fp8-block"),
        (70, 75, 256, "int4-zeros"),
        *(slow(tokens, 128, 1152, scheme) for tokens in (1, 7, 19, 70) for scheme in PACKED),
        *(slow(tokens, 75, 1096, "plain") for tokens in (1, 7, 13, 40, 70)),
        slow(1, 128, 4224, "fp8-block"),
        slow(1, 7, 4104, "plain"),
        slow(5, 21, 1096, "plain"),
    ],
)
def test_every_tile(tokens, outputs, columns, scheme):
    """The last token is infinite, and must spoil its own sums and no others."""
    x, weight = randn(tokens, 2 * columns, dtype=HALF), make_weight(scheme, 2 * outputs, columns)
    clean = project(matmul, x, weight, 2, True)
    assert_rows_close(clean, project(reference, x, weight, 2, True), torch.float32 if scheme == "plain" else HALF)
    x[-1, columns - 1] = torch.inf
    spoilt = project(matmul, x, weight, 2, True)
    assert not spoilt[-1, :outputs].isfinite().any()
    assert torch.equal(spoilt[:-1], clean[:-1]) and torch.equal(spoilt[-1, outputs:], clean[-1, outputs:])


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize(
    ("tokens", "scheme"), [slow(tokens, scheme) for tokens in (1, 7, 19, 70) for scheme in ("fp8-block", "plain")]
)
def test_every_tile_with_a_norm(tokens, scheme):
    x, norm = randn(tokens, 512, dtype=HALF, scale=3000)[:, 64:-64], randn(384, dtype=HALF)
    weight = make_weight(scheme, 128, 384)
    assert_rows_close(matmul.norm_project(x, norm, 1e6, weight), reference.norm_project(x, norm, 1e6, weight))


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize("tokens", [1, 9, slow(40)])
def test_sums_of_unscaled_codes_may_pass_the_range_of_float16(tokens):
    x, weight = randn(tokens, 256, dtype=HALF, scale=4000), make_weight("nvfp4", 128, 256)
    assert project(reference, x, weight._replace(row_scales=None), float32=True).abs().max() > 65504
    assert_rows_close(project(matmul, x, weight), project(reference, x, weight))


@pytest.mark.parametrize("tokens", [1, 3, 70, on_gpu(2500)])
def test_gate_and_up_may_pass_the_range_of_float16(tokens):
    x, weight = randn(tokens, 16, dtype=HALF).abs() * 1000, randn(12, 16, dtype=HALF).abs() * 1000
    weight[[0, 1, 2, 9, 10, 11]] *= 1e-9
    actual = matmul.gated_linear(x / 16, weight, None)
    assert ((x.double() / 16) @ weight.double().T).max() > 65504
    assert_rows_close(actual, reference.gated_linear((x / 16).double(), weight.double(), None))


@pytest.mark.usefixtures("small_gpu")
@pytest.mark.parametrize(
    ("tokens", "scheme"), [(1, "fp8-block"), (70, "int4-zeros"), (70, "plain"), slow(7, "nvfp4"), slow(400, "int8")]
)
def test_every_tile_with_gelu(tokens, scheme):
    x, weight, bias = randn(tokens, 128, dtype=HALF), make_weight(scheme, 128, 128), randn(128, dtype=HALF)
    expected = reference.gated_linear(x, weight, bias, Activation.GELU)
    assert_rows_close(matmul.gated_linear(x, weight, bias, Activation.GELU), expected)


@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_float32_results_may_pass_the_range_of_float16(tokens):
    x, weight, bias = (
        randn(tokens, 24, dtype=HALF, scale=900),
        randn(9, 24, dtype=HALF, scale=900),
        randn(9, dtype=HALF),
    )
    actual = matmul.project(x, weight, bias, randn(tokens, 9), 1)
    assert actual.abs().max() > 65504
    assert_rows_close(actual, x.double() @ weight.double().T + bias)


def test_gated_slabs_of_unequal_size(monkeypatch):
    monkeypatch.setattr(matmul, "SLAB", 32)
    x, weight, bias = randn(70, 16, dtype=HALF), randn(12, 16, dtype=HALF), randn(12, dtype=HALF)
    expected = reference.gated_linear(x.double(), weight.double(), bias.double())
    assert_rows_close(matmul.gated_linear(x, weight, bias), expected)


@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_a_result_past_the_range_of_float16_is_infinite(tokens):
    x, weight = randn(tokens, 16, dtype=HALF).fill_(100), randn(4, 16, dtype=HALF).fill_(-100)
    assert matmul.linear(x, weight, None, None).isneginf().all()


@pytest.mark.parametrize("tokens", [1, 3])
def test_misaligned_and_strided_tensors(tokens):
    weight, bias = randn(1 + 6 * 16, dtype=HALF)[1:].view(6, 16), randn(12, dtype=HALF)[::2]
    wide = randn(tokens, 36, dtype=HALF)
    for x in wide[:, 1:17], wide[:, :16], wide[:, :32:2], randn(16, tokens, dtype=HALF).T:
        assert_rows_close(matmul.linear(x, weight, bias, None), x.double() @ weight.double().T + bias)


def test_another_type_is_refused():
    with pytest.raises(ValueError, match="float16"):
        matmul.linear(randn(1, 8), randn(4, 8), None, None)
