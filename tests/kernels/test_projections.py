"""Both routes' products with packed and grouped weights against the references."""

import pytest
import torch

from enfilade.kernels.formats import Fp8
from enfilade.kernels.reference import dense as reference
from enfilade.kernels.reference.packing import unpack_matrix
from tests.kernels.scenes import DEVICE, assert_rows_close, on_gpu, randn

KINDS = [
    ("triton", torch.float32),
    ("triton", torch.float16),
    on_gpu("triton", torch.bfloat16),
    ("sm70", torch.float16),
]
each_kind = pytest.mark.parametrize(("route", "dtype"), KINDS, indirect=["route"])
in_16_bits = pytest.mark.parametrize(("route", "dtype"), KINDS[1:], indirect=["route"])


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def make_matrix(lines, columns, dtype, packed=True):
    """A weight whose products are about as large as its inputs."""
    if not packed:
        return randn(lines, columns, dtype=dtype, scale=columns**-0.5)
    codes = randn(lines, columns, scale=64).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    middle = 121 - columns.bit_length() // 2
    return Fp8(codes, random_bytes(middle - 1, middle + 2, lines // 128, columns // 128))


@each_kind
@pytest.mark.parametrize(
    ("tokens", "lines", "columns", "groups", "packed", "float32"),
    [
        (9, 128, 384, 2, True, False),
        (35, 128, 256, 1, True, True),
        (7, 42, 25, 2, False, True),
        (1, 13, 56, 1, False, True),
        pytest.param(35, 42, 25, 2, False, False, marks=pytest.mark.full),
        *(on_gpu(tokens, 1536, 4096, 1, True, False) for tokens in (1, 8, 17, 100, 2000)),
        *(on_gpu(tokens, 2048, 4096, 2, True, False) for tokens in (6, 100, 2000)),
        *(on_gpu(tokens, 4096, 12288, 1, True, True) for tokens in (7, 2000)),
        *(on_gpu(tokens, 2624, 4096, 1, False, True) for tokens in (1, 8, 300)),
        on_gpu(2000, 8192, 4096, 8, True, True),
    ],
)
def test_project(route, dtype, tokens, lines, columns, groups, packed, float32):
    x, weight = randn(tokens, groups * columns, dtype=dtype), make_matrix(lines, columns, dtype, packed)
    actual, expected = route.project(x, weight, groups, float32), reference.project(x, weight, groups, float32)
    assert actual.dtype == expected.dtype
    # Tensor cores truncate as they add, which shows in float32 over long lines.
    assert_rows_close(
        actual, expected, torch.float16 if float32 and dtype != torch.float32 and columns > 4096 else None
    )


@each_kind
@pytest.mark.parametrize(
    ("tokens", "lines", "columns", "packed"),
    [
        (3, 128, 256, True),
        (2, 21, 25, False),
        on_gpu(5, 128, 8192, True),
        *(on_gpu(tokens, 8192, 1024, True) for tokens in (1, 8, 17, 100, 2000)),
        on_gpu(6, 16384, 1024, True),
    ],
)
def test_norm_project(route, dtype, tokens, lines, columns, packed):
    x = randn(tokens, columns + 512, dtype=dtype, scale=300)[:, 256:-256]
    norm, weight = randn(columns, dtype=dtype), make_matrix(lines, columns, dtype, packed)
    assert_rows_close(route.norm_project(x, norm, 1e4, weight), reference.norm_project(x, norm, 1e4, weight))


@each_kind
@pytest.mark.parametrize(
    ("tokens", "scales"), [(2, [140]), *(on_gpu(tokens, range(10, 246)) for tokens in (1, 2, 128, 2048))]
)
def test_every_fp8_code_is_exact(route, dtype, tokens, scales):
    """Each token picks one column, and two neighbouring columns hold every code but the two of NaN."""
    scales = torch.tensor(scales, dtype=torch.uint8, device=DEVICE)[:, None]
    i, k = torch.arange(128 * len(scales), device=DEVICE)[:, None], torch.arange(128, device=DEVICE)
    codes = ((i + k // 2) % 128).clamp(max=126) + k % 2 * 128
    weight = Fp8(codes.to(torch.uint8), scales)
    picks = torch.arange(tokens, device=DEVICE) % 128
    x = torch.eye(128, dtype=dtype, device=DEVICE)[picks]
    assert torch.equal(route.project(x, weight, 1, True), unpack_matrix(weight).T[picks])


@pytest.mark.parametrize("route", ["triton", "sm70"], indirect=True)
@pytest.mark.parametrize("tokens", [3, on_gpu(100)])
def test_nan_stays_in_its_token(route, tokens):
    x, weight = randn(tokens, 128, dtype=torch.float16), make_matrix(128, 128, torch.float16)
    clean = route.norm_project(x, x[0], 0.1, weight)
    x[1] = torch.nan
    dirty = route.norm_project(x, x[0], 0.1, weight)
    assert dirty[1].isnan().all()
    assert torch.equal(dirty[0], clean[0]) and torch.equal(dirty[2:], clean[2:])


@each_kind
def test_no_tokens(route, dtype):
    x, norm, weight = randn(0, 128, dtype=dtype), randn(128, dtype=dtype), make_matrix(256, 128, torch.float32)
    assert route.project(x, weight, 1, False).shape == route.norm_project(x, norm, 0.1, weight).shape == (0, 256)


@each_kind
def test_a_strided_weight_is_refused(route, dtype):
    codes, scales = make_matrix(128, 256, torch.float32)
    with pytest.raises(ValueError, match="contiguous"):
        route.project(randn(1, 128, dtype=dtype), Fp8(codes[:, :128], scales[:, :1]), 1, False)
