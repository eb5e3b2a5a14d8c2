"""Hopper's matmul of 16-bit weights and 2 to 128 tokens."""

import random

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.cuda import stream_boxes
from enfilade.kernels.cuda.stream_boxes import block_for, tiles_for
from enfilade.kernels.layouts import Activation
from tests.kernels.scenes import DEVICE, assert_rows_close, randn

in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def test_every_weight_gets_tiles_that_the_kernel_can_run():
    draw = random.Random(0)
    for _ in range(5000):
        rows, gated, num_sms = draw.randint(2, 128), draw.random() < 0.5, draw.choice([16, 60, 78, 114, 132])
        channels, columns = 8 * int(2 ** draw.uniform(0, 15)), 64 * int(2 ** draw.uniform(0, 9))
        if not (tiles := tiles_for(rows, channels, columns, gated, num_sms)):
            assert rows > 64
            continue
        block, steps = block_for(tiles), -(-columns // (64 * tiles.boxes))
        assert rows <= tiles.tokens and tiles.height % 8 == 0 and tiles.height // (1 + gated) <= 256
        assert block.threads <= (640 if tiles.tokens == 128 else 768) and block.shared_bytes <= 227 * 1024
        assert tiles.splits * tiles.sharers <= 8 and tiles.splits <= steps
        assert 1 <= tiles.stages <= 16 and tiles.phases <= tiles.boxes <= columns // 64


@pytest.fixture
def only_boxes(hopper, monkeypatch):
    """For a weight of any size, and with no other kernel to fall back on."""
    monkeypatch.setattr(stream_boxes, "_SMALLEST_BYTES", 0)
    monkeypatch.setattr("enfilade.kernels.triton.matmul._multiply", None)


def check(rows, outputs, columns, dtype, biased):
    """The tokens are a slice of a wider tensor, and so are the results, whose neighbours must stay as they are."""
    x = torch.full((rows + 1, columns + 8), torch.nan, dtype=dtype, device=DEVICE)[:-1, :-8].normal_()
    weight = randn(2 * outputs, columns, dtype=dtype, scale=columns**-0.5)
    bias = randn(2 * outputs, dtype=dtype) if biased else None
    exact = x.double(), weight.double(), bias.double() if biased else None
    activation = Activation.GELU if biased else Activation.SILU
    assert_rows_close(tuned.gated_linear(x, weight, bias, activation), reference.gated_linear(*exact, activation))
    for out_dtype in dtype, torch.float32:
        buffer = torch.full((rows + 1, 2 * outputs + 8), 7.0, dtype=out_dtype, device=DEVICE)
        tuned.linear(x, weight, bias, buffer[:-1, :-8])
        assert_rows_close(buffer[:-1, :-8], reference.linear(*exact, None))
        assert (buffer[-1] == 7).all() and (buffer[:, -8:] == 7).all()


@pytest.mark.gpu
@in_16_bits
def test_random_shapes(only_boxes, dtype):
    draw = random.Random(str(dtype))
    for _ in range(200):
        rows = draw.choice([2, 8, 9, 16, 32, 64, 128, draw.randint(2, 32), draw.randint(2, 128)])
        check(rows, 4 * int(2 ** draw.uniform(0, 13)), 64 * int(2 ** draw.uniform(0, 6)), dtype, draw.random() < 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 7, 16, 24, 50, 64, 128])
def test_the_shapes_of_real_models(only_boxes, rows):
    for outputs, columns in (3072, 2560), (1280, 4096), (9728, 2560), (1280, 9728), (17408, 5120), (75968, 2560):
        check(rows, outputs, columns, torch.bfloat16, biased=False)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5, 32, 64, 100])
def test_a_chain_in_a_graph_always_waits_for_its_inputs(only_boxes, rows):
    """Each matmul starts while the one before runs, and writes over the inputs of that one."""
    weights = [randn(2560, 2560, dtype=torch.bfloat16, scale=2560**-0.5) for _ in range(6)]
    buffers = randn(2, rows, 2560, dtype=torch.bfloat16)

    def chain(after_each):
        for i, weight in enumerate(weights):
            tuned.linear(buffers[i % 2], weight, None, buffers[1 - i % 2])
            after_each()

    start = buffers.clone()
    chain(torch.cuda.synchronize)
    expected = buffers.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain(lambda: None)
    for _ in range(200):
        buffers.copy_(start)
        graph.replay()
        assert torch.equal(buffers, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 40])
def test_nan_stays_in_its_token(only_boxes, rows):
    x, weight = randn(rows, 1024, dtype=torch.bfloat16), randn(512, 1024, dtype=torch.bfloat16)
    x[1, 5] = torch.nan
    assert tuned.linear(x, weight, None, None).isnan().any(1).nonzero().tolist() == [[1]]
