"""Every kernel builds for Ampere and Hopper, fits their shared memory, and keeps the rules of dependent launch."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.compile_offline import SHARED_BYTES

READ_WEIGHTS_FIRST = {"_one_row", "_add_norm", "_rope_store", "_store_context", "_rotate_block", "_convolve_block"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"),
    [(80, "float32", 128), (86, "float16", 128), (86, "bfloat16", 256), (90, "bfloat16", 128)],
)
def test_kernels_compile(capability, dtype, head_size, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.compile_offline", str(capability), dtype, str(head_size)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({kernel["name"] for kernel in kernels}) == 22
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["waits"] == (capability >= 90), kernel
        assert not kernel["tf32"], kernel
        if capability >= 90:
            assert (kernel["loads_first"], kernel["stores_first"]) == (kernel["name"] in READ_WEIGHTS_FIRST, False), (
                kernel
            )
