"""Hopper's CUDA kernels for few tokens build, and keep their values in registers."""

import re
import subprocess

import pytest
import triton

from enfilade.kernels.cuda import attend_rounds, stream_boxes, stream_experts
from enfilade.kernels.cuda.kernel import HOPPER
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.formats import Layout
from tests.kernels.test_sm70_compile import resources

DEEPSEEK, QWEN = (2, Layout.MXFP4, 0, Layout.FP8, 1), (2, Layout.PLAIN, 0, Layout.PLAIN, 0)
ATTENTION = attend_rounds.SCHEDULE_ROUNDS, attend_rounds.ATTEND_ROUNDS, attend_rounds.MERGE_ROUNDS
VARIANTS = [
    *((kernel, variant) for kernel in (stream_boxes.STREAM_BOXES, *ATTENTION) for variant in kernel.variants),
    *((stream_experts.UP, (*formats, tokens)) for formats in (DEEPSEEK, QWEN) for tokens in (8, 32)),
    *((stream_experts.DOWN, (*formats, *rest)) for formats in (DEEPSEEK, QWEN) for rest in ((8, 1), (32, 2))),
]


@pytest.mark.full
@pytest.mark.skipif(not find_nvrtc(HOPPER), reason="needs NVRTC")
@pytest.mark.parametrize(("kernel", "variant"), VARIANTS, ids=lambda value: getattr(value, "name", None))
def test_it_builds_without_spilling(kernel, variant, tmp_path):
    built = kernel.build(variant, HOPPER)
    (tmp_path / "cubin").write_bytes(built.cubin)
    _, stack, _ = resources(tmp_path / "cubin")
    if kernel is attend_rounds.ATTEND_ROUNDS:  # It puts two counters aside while it goes through a piece's tiles.
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, tmp_path / "cubin"], text=True)
        assert not re.search(r"\b(LDL|STL)\b", code[code.index("HMMA") : code.rindex("HMMA")])
    else:
        assert stack == 0
    assert (b"griddepcontrol.wait" in built.ptx) == kernel.overlaps
