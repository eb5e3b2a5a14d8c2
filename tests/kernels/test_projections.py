"""Both backends' matmuls with packed and grouped weights against the references."""

import pytest
import torch

from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.random_weights import SCHEMES, Scheme, random_weight
from enfilade.kernels.reference import dense as reference
from enfilade.kernels.reference.weights import dequantize, pack_codes, unpack_codes
from enfilade.kernels.triton import dequantize as copying
from tests.kernels.scenes import DEVICE, assert_rows_close, on_gpu, randn

KINDS = [
    ("triton", torch.float32),
    ("triton", torch.float16),
    on_gpu("triton", torch.bfloat16),
    ("sm70", torch.float16),
]
PACKED = [name for name in SCHEMES if name != "plain"]
each_kind = pytest.mark.parametrize(("route", "dtype"), KINDS, indirect=["route"])
in_16_bits = pytest.mark.parametrize(("route", "dtype"), KINDS[1:], indirect=["route"])
as_served = pytest.mark.parametrize(("route", "dtype"), KINDS[2:], indirect=["route"])


def slow(*values):
    """In the interpreter and the emulator. On a GPU it always runs."""
    return pytest.param(*values, marks=() if DEVICE.type == "cuda" else pytest.mark.full)


def make_weight(scheme, *shape, dtype=torch.float16):
    return random_weight(SCHEMES[scheme], shape, dtype, DEVICE)


def project(backend, x, weight, groups=1, float32=False, bias=None):
    out = x.new_empty(len(x), weight.shape[0], dtype=torch.float32 if float32 else x.dtype)
    return backend.project(x, weight, bias, out, groups)


def test_the_order_of_a_run_is_as_documented():
    for layout in Layout.INT4, Layout.INT8:
        codes = torch.randint(2**layout.bits, (3, 2 * layout.run), dtype=torch.uint8)
        words = pack_codes(codes, layout).view(torch.int16).int()
        for k in range(2 * layout.run):
            run, (field, word) = k // layout.run, divmod(k % layout.run, 8)
            assert torch.equal(words[:, 8 * run + word] >> layout.bits * field & 2**layout.bits - 1, codes[:, k].int())
        assert torch.equal(unpack_codes(pack_codes(codes, layout), layout), codes)


@each_kind
@pytest.mark.parametrize("scheme", PACKED)
@pytest.mark.parametrize("tokens", [slow(1), 3, slow(19), slow(70)])
def test_every_layout(route, dtype, scheme, tokens):
    """The columns end inside a chunk and a group, and the result goes into a slice of a wider tensor."""
    outputs = 128 if scheme == "fp8-block" else 20
    x, weight, bias = randn(tokens, 160, dtype=dtype), make_weight(scheme, outputs, 160), randn(outputs, dtype=dtype)
    wide = torch.zeros(tokens, outputs + 8, dtype=dtype, device=DEVICE)
    route.project(x, weight, bias, wide[:, :outputs], 1)
    assert_rows_close(wide[:, :outputs], project(reference, x, weight, bias=bias))
    assert not wide[:, outputs:].any()


@in_16_bits
@pytest.mark.parametrize("scheme", ["nvfp4", *map(slow, ("fp8-fine", "int4-zeros"))])
@pytest.mark.parametrize(
    ("tokens", "copied"), [slow(1, False), (3, False), (19, False), slow(70, False), slow(70, True)]
)
def test_the_gate_and_the_residual(route, dtype, scheme, tokens, copied, monkeypatch):
    """A `copied` weight goes to cuBLAS in 16 bits, as in a prefill."""
    monkeypatch.setattr(copying, "MIN_ROWS", 65 if copied else 1000)
    x, weight, bias = randn(tokens, 1056, dtype=dtype), make_weight(scheme, 72, 1056), randn(72, dtype=dtype)
    assert_rows_close(route.gated_linear(x, weight, bias), reference.gated_linear(x, weight, bias))
    if not copied or DEVICE.type == "cuda":
        actual = randn(tokens, 72)
        reference.add_linear(expected := actual.clone(), x, weight)
        route.add_linear(actual, x, weight)
        assert_rows_close(actual, expected, dtype)


@pytest.mark.gpu
@as_served
@pytest.mark.parametrize("scheme", PACKED)
def test_every_layout_at_real_shapes(route, dtype, scheme):
    """Qwen3-4B's gate and up projections, and a shard of Qwen3.8-27B's down projection."""
    gate_up, down = make_weight(scheme, 19456, 2560), make_weight(scheme, 5120, 4352)
    for tokens in 1, 8, 16, 64, 200, 2100:
        x, hidden, residual = randn(tokens, 2560, dtype=dtype), randn(tokens, 4352, dtype=dtype), randn(tokens, 5120)
        assert_rows_close(route.gated_linear(x, gate_up, None), reference.gated_linear(x, gate_up, None))
        assert_rows_close(actual := project(route, hidden, down), project(reference, hidden, down))
        assert torch.equal(actual, project(route, hidden, down))
    reference.add_linear(expected := residual.clone(), hidden, down)
    route.add_linear(residual, hidden, down)
    assert_rows_close(residual, expected, dtype)


@pytest.mark.gpu
@as_served
def test_a_packed_head(route, dtype):
    weight = make_weight("fp8", 248320, 5120)
    sample = weight._replace(codes=weight.codes[-9999:], row_scales=weight.row_scales[-9999:])
    for tokens in 1, 8, 500:
        x = randn(tokens, 5120, dtype=dtype)
        actual = project(route, x, weight, float32=True)
        assert_rows_close(actual[:, -9999:], project(reference, x, sample, float32=True), torch.float16)


@each_kind
@pytest.mark.parametrize("tokens", [slow(1), slow(3), slow(40)])
def test_eight_bits_in_groups_of_one_run(route, dtype, tokens):
    """FP8 tensor cores take more columns than such a group has, so the activations are not rounded."""
    weight = random_weight(Scheme(Layout.FP8, 16), (24, 144), dtype, DEVICE)
    x = randn(tokens, 144, dtype=dtype)
    assert_rows_close(project(route, x, weight._replace(fp8_activations=True)), project(reference, x, weight))


@each_kind
@pytest.mark.parametrize(
    ("tokens", "outputs", "columns", "groups", "scheme", "float32"),
    [
        (9, 128, 384, 2, "fp8-block", False),
        (35, 128, 256, 1, "fp8", True),
        (7, 42, 25, 2, "plain", True),
        (1, 13, 56, 1, "plain", True),
        slow(35, 42, 25, 2, "plain", False),
        *(on_gpu(tokens, 1536, 4096, 1, "fp8-block", False) for tokens in (1, 17)),
        *(on_gpu(tokens, 2048, 4096, 2, "fp8-block", False) for tokens in (6, 100, 2000)),
        *(on_gpu(tokens, 2624, 4096, 1, "plain", True) for tokens in (1, 8, 300)),
    ],
)
def test_groups_and_float32_results(route, dtype, tokens, outputs, columns, groups, scheme, float32):
    x, weight = randn(tokens, groups * columns, dtype=dtype), make_weight(scheme, outputs, columns, dtype=dtype)
    assert_rows_close(project(route, x, weight, groups, float32), project(reference, x, weight, groups, float32))


@each_kind
@pytest.mark.parametrize(
    ("tokens", "outputs", "columns", "scheme"),
    [
        (3, 128, 256, "fp8-block"),
        (2, 21, 25, "plain"),
        slow(2, 20, 96, "nvfp4"),
        on_gpu(5, 128, 8192, "fp8-block"),
        *(on_gpu(tokens, 8192, 1024, "fp8-block") for tokens in (1, 8, 17, 100, 2000)),
    ],
)
def test_norm_project(route, dtype, tokens, outputs, columns, scheme):
    x = randn(tokens, columns + 512, dtype=dtype, scale=300)[:, 256:-256]
    norm, weight = randn(columns, dtype=dtype), make_weight(scheme, outputs, columns, dtype=dtype)
    assert_rows_close(route.norm_project(x, norm, 1e4, weight), reference.norm_project(x, norm, 1e4, weight))


@pytest.mark.parametrize(
    ("route", "dtype", "tokens", "outputs", "others", "columns"),
    [
        ("sm70", torch.float16, 1, 128, 7, 256),
        on_gpu("sm70", torch.float16, 1, 1536, 2624, 4096),
        on_gpu("triton", torch.float16, 3, 128, 7, 384),
        *(on_gpu("triton", torch.bfloat16, tokens, 1536, 2624, 4096) for tokens in (1, 8)),
    ],
    indirect=["route"],
)
def test_a_packed_and_a_plain_weight_share_a_launch(route, dtype, tokens, outputs, others, columns):
    x, weight = randn(tokens, columns, dtype=dtype), make_weight("fp8-block", outputs, columns, dtype=dtype)
    plain, out = randn(others, columns, dtype=dtype), x.new_empty(tokens, outputs)
    buffer = torch.full((tokens + 2, others), torch.nan, device=DEVICE)
    assert route.try_pair(x, weight, plain, out, buffer[1:-1])
    assert_rows_close(out, project(reference, x, weight))
    assert_rows_close(buffer[1:-1], x.double() @ plain.double().T)
    assert buffer[[0, -1]].isnan().all()


def every_code(layout):
    """Rows that take every code through scales whose products with it every 16-bit type holds."""
    i, k = torch.arange(256, device=DEVICE)[:, None], torch.arange(128, device=DEVICE)
    codes = (i + k) % 2**layout.bits
    if layout is Layout.FP8:
        codes[codes % 128 == 127] = 0  # NaN
    weight = Packed(layout, pack_codes(codes.byte(), layout))
    if layout is Layout.NVFP4:
        return weight._replace(scales=((i // 2 + k[:8]) % 127).byte(), group=16)
    if layout is Layout.MXFP4:
        return weight._replace(scales=(113 + (i + k[:4]) % 28).byte(), group=32)
    weight = weight._replace(scales=2.0 ** ((i + k[:4]) % 23 - 15).bfloat16(), group=32)
    return weight if layout is Layout.FP8 else weight._replace(zeros=((7 * i + k[:4]) % 2**layout.bits).byte())


@each_kind
@pytest.mark.parametrize("layout", list(Layout)[1:])
@pytest.mark.parametrize("tokens", [slow(2), *map(on_gpu, (1, 8, 128, 2048))])
def test_every_code_is_exact(route, dtype, layout, tokens):
    """Each token picks one column."""
    weight, picks = every_code(layout), torch.arange(tokens, device=DEVICE) * 37 % 128
    x = torch.eye(128, dtype=dtype, device=DEVICE)[picks]
    assert torch.equal(project(route, x, weight).float(), dequantize(weight).T[picks])


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton"], indirect=True)
@pytest.mark.parametrize("tokens", [8, 32])
@pytest.mark.parametrize("scheme", ["fp8-fine", "int4-zeros"])
def test_a_wider_scale_is_not_rounded_to_bfloat16(route, tokens, scheme):
    weight, x = make_weight(scheme, 256, 128), torch.eye(tokens, 128, dtype=torch.bfloat16, device=DEVICE)
    assert (project(route, x, weight) == dequantize(weight).T[:tokens].bfloat16()).float().mean() > 0.99


@pytest.mark.parametrize("route", ["triton", "sm70"], indirect=True)
@pytest.mark.parametrize("tokens", [3, on_gpu(100)])
def test_nan_stays_in_its_token(route, tokens):
    x, weight = randn(tokens, 128, dtype=torch.float16), make_weight("fp8-block", 128, 128)
    clean = route.norm_project(x, x[0], 0.1, weight)
    x[1] = torch.nan
    dirty = route.norm_project(x, x[0], 0.1, weight)
    assert dirty[1].isnan().all()
    assert torch.equal(dirty[0], clean[0]) and torch.equal(dirty[2:], clean[2:])


@each_kind
def test_no_tokens(route, dtype):
    x, norm, weight = randn(0, 128, dtype=dtype), randn(128, dtype=dtype), make_weight("fp8-block", 256, 128)
    assert project(route, x, weight).shape == route.norm_project(x, norm, 0.1, weight).shape == (0, 256)


@each_kind
def test_a_strided_weight_is_refused(route, dtype):
    weight = make_weight("fp8", 128, 256)
    with pytest.raises(ValueError, match="contiguous"):
        project(route, randn(1, 128, dtype=dtype), weight._replace(codes=weight.codes[:, :128]))
