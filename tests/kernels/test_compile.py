"""Every kernel builds for Ampere and Hopper, fits their shared memory, and keeps the rules of dependent launch."""

import json
import os
import subprocess
import sys

import pytest

from enfilade.kernels.triton.offline import GPUS

READ_WEIGHTS_FIRST = {
    "_delta_step",
    *("_one_row", "_add_norm", "_rope_store", "_store_context", "_rotate_block", "_convolve_block"),
    *("_store_window", "_compress", "_attend_sparse", "_collapse"),
    *("_project_few", "_dequantize", "_norm_rows", "_router_splits", "_sandwich_norm"),
}
MAY_READ_WEIGHTS_FIRST = {"_spread", "_choose_experts", "_experts_up", "_experts_down"}
"""In the variants that have such weights."""


def compile_offline(capability, dtype, shapes, root):
    command = [sys.executable, "-m", "tests.kernels.compile_offline", str(capability), dtype, str(shapes)]
    output = subprocess.check_output(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.full
@pytest.mark.parametrize(
    ("capability", "dtype", "shapes"),
    [
        (80, "float32", 128),
        (86, "float16", 128),
        (86, "bfloat16", 256),
        (90, "bfloat16", 128),
        (86, "float16", "deepseek"),
        (89, "bfloat16", "deepseek"),
        (90, "bfloat16", "deepseek"),
        (80, "float32", "hybrid"),
        (86, "float16", "hybrid"),
        (90, "bfloat16", "hybrid"),
        (86, "float16", "families"),
        (90, "bfloat16", "families"),
    ],
)
def test_kernels_compile(capability, dtype, shapes, pytestconfig):
    kernels = compile_offline(capability, dtype, shapes, pytestconfig.rootpath)
    names = {kernel["name"] for kernel in kernels}
    only_on_later_gpus = {"_gated_tiles", "_fp8_tiles", "_round_to_fp8"}
    assert len(names - only_on_later_gpus) == {"hybrid": 9, "deepseek": 24, "families": 15}.get(shapes, 32)
    assert ("_fp8_tiles" in names) == ((capability, shapes) == (90, "deepseek"))
    assert ("_gated_tiles" in names) == ((capability, shapes) == (90, 128))
    for kernel in kernels:
        assert kernel["shared"] <= GPUS[capability].shared_bytes, kernel
        assert kernel["waits"] == (capability >= 90), kernel
        assert not kernel["tf32"], kernel
        if capability >= 90:
            assert not kernel["stores_first"], kernel
            if kernel["name"] not in MAY_READ_WEIGHTS_FIRST:
                assert kernel["loads_first"] == (kernel["name"] in READ_WEIGHTS_FIRST), kernel


@pytest.mark.full
@pytest.mark.parametrize(
    ("capability", "shapes"), [(86, "plain"), (86, "mxfp4"), (86, "nvfp4"), (86, "attention"), (90, "mxfp4")]
)
def test_invariant_kernels_fit_and_take_their_columns_in_one_order(capability, shapes, pytestconfig):
    """A dot's `kWidth` decides which columns share an instruction. At 2 they are in order, and at 8 within each 64."""
    kernels = compile_offline(capability, "bfloat16", shapes, pytestconfig.rootpath)
    for kernel in kernels:
        assert kernel["shared"] <= GPUS[capability].shared_bytes, kernel
        assert kernel["older_mma"] <= (capability < 90), kernel
    orders = {tuple(kernel["k_widths"]) for kernel in kernels} - {()}
    assert orders == {("8",) if (capability, shapes) == (86, "mxfp4") else ("2",)}, kernels
