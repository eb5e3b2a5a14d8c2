"""The CUDA matmul of packed weights and a few tokens, on Ampere and later."""

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.cuda.stream_weight import STREAM_WEIGHT, Blocks, blocks_for, stream_weight
from enfilade.kernels.formats import Layout
from enfilade.kernels.layouts import Activation
from enfilade.kernels.reference.weights import dequantize
from tests.kernels.scenes import DEVICE, assert_rows_close, randn
from tests.kernels.test_projections import PACKED, every_code, make_weight, project
from tests.kernels.test_sm70_compile import resources

in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def multiply(x, weight, blocks, *, bias=None, groups=1, gated=False):
    """Into a slice of a wider float32 tensor, whose other columns must stay as they are."""
    outputs = weight.shape[0] // (2 if gated else 1)
    wide = torch.full((len(x), outputs + 3), 7.0, device=DEVICE)
    stream_weight(x, weight, bias, wide[:, :outputs], groups, Activation.SILU if gated else Activation.NONE, blocks)
    assert (wide[:, outputs:] == 7).all()
    return wide[:, :outputs]


def test_every_weight_gets_blocks_that_have_a_variant():
    variants = {variant[-5:] for variant in STREAM_WEIGHT.variants}
    for channels in 1, 7, 576, 2560, 6336, 6337, 19456, 34816, 248320:
        for row_bytes, bits, num_sms in (64, 4, 28), (1280, 4, 132), (17408, 8, 108):
            blocks = blocks_for(channels, row_bytes, bits, num_sms)
            height = max(-(-blocks.height // 8), 2)
            assert blocks.height % 2 == 0 and (0, 0, height, blocks.warps, blocks.stages) in variants
            assert 512 * height * blocks.warps * blocks.stages <= 99 * 1024  # All that an RTX 3090 gives a block.


@pytest.mark.parametrize(
    ("target", "variant"),
    [
        (80, (1, Layout.INT4, 2, 1, 0, 0, 4, 4, 2)),
        (86, (2, Layout.FP8, 3, 0, 0, 0, 6, 16, 2)),
        (86, (2, Layout.FP8, 3, 0, 1, 0, 8, 8, 2)),
        (90, (1, Layout.FP8, 3, 0, 0, 1, 2, 16, 4)),
        (90, (2, Layout.NVFP4, 0, 0, 0, 0, 5, 4, 2)),
    ],
)
def test_it_builds_without_spilling(target, variant, tmp_path):
    if not find_nvrtc(target):
        pytest.skip("needs NVRTC")
    built = STREAM_WEIGHT.build(variant, target)
    (tmp_path / "cubin").write_bytes(built.cubin)
    _, stack, _ = resources(tmp_path / "cubin")
    assert stack == 0
    assert (b"griddepcontrol.wait" in built.ptx) == (target >= 90)


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("scheme", PACKED)
@pytest.mark.parametrize("blocks", [Blocks(38, 4, 2, True), Blocks(6, 16, 3, False)])
def test_ragged_blocks_groups_and_the_gate(dtype, scheme, blocks):
    """The columns are 13 or 26 steps, so some warps have fewer than others, or none."""
    outputs = 256 if scheme == "fp8-block" else 172
    weight, bias = make_weight(scheme, outputs, 1664), randn(outputs, dtype=dtype)
    x = randn(8, 2 * 1664, dtype=dtype)
    grouped = multiply(x, weight, blocks, bias=bias, groups=2)
    assert_rows_close(grouped, project(reference, x, weight, 2, True, bias), dtype)
    x = x[:, :1664]
    gated = multiply(x, weight, blocks, bias=bias, gated=True)
    assert_rows_close(gated, reference.gated_linear(x, weight, bias), dtype)
    for tokens in 1, 3:
        assert torch.equal(multiply(x[-tokens:], weight, blocks, bias=bias, gated=True), gated[-tokens:])


@pytest.mark.gpu
def test_an_odd_number_of_channels():
    weight, x = make_weight("int4-zeros", 77, 256), randn(2, 256, dtype=torch.bfloat16)
    assert_rows_close(multiply(x, weight, Blocks(16, 4, 2, True)), project(reference, x, weight, float32=True), x.dtype)


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("layout", list(Layout)[1:])
def test_every_code_is_exact(dtype, layout):
    weight, x = every_code(layout), torch.eye(128, dtype=dtype, device=DEVICE)
    columns = [multiply(tokens, weight, Blocks(16, 4, 2, True)) for tokens in x.split(8)]
    assert torch.equal(torch.cat(columns), dequantize(weight).T)
