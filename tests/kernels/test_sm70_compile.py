"""`launch doctor --compile` builds the whole route for Volta, and every kernel fits a V100."""

import os
import re
import subprocess
import sys
from importlib import import_module

import pytest
import triton

from enfilade.kernels import backends
from enfilade.kernels.cuda import kernel as cuda
from enfilade.kernels.cuda.hold_sms import HOLD_SMS
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.cuda.stream_weight import STREAM_WEIGHT

pytestmark = pytest.mark.skipif(not find_nvrtc(70), reason="needs NVRTC 12")
SHARED_BYTES, REGISTERS = 96 * 1024, 64 * 1024
NEWER_THAN_VOLTA = r"\.bf16|\.e4m3|\.e5m2|\.tf32|cp\.async|ldmatrix|griddepcontrol|mma\.sync\.aligned\.m16|\bredux\."
FROM_TRITON = """add_norm apply_commit choose_experts choose_successors collapse combine compress convolve_block embed
delta_gate delta_mix delta_round delta_step dequantize sigmoid_gate sandwich_norm soft_cap sum_squares
extend_ring finish group_maxima index_queries locate merge ngram_draft prepare rope_store rotate_block sample spread
spread_and_collapse shift_hidden store_context store_window top_candidates top_entries verify walk
score_blocks merge_fronts weigh pick_from_front weigh_bin list_bin settle offer_left_over judge"""
ON_TENSOR_CORES = (
    "attend attend_sparse experts_down experts_sorted_down experts_up project_few project_many score_entries"
)
INVARIANT_ON_TENSOR_CORES = "attend_splits chained_down tree_few tree_many"


@pytest.fixture(scope="module", params=[pytest.param(each, marks=pytest.mark.full) for each in (False, True)])
def invariant(request):
    return request.param


@pytest.fixture(scope="module")
def out(tmp_path_factory, invariant):
    folder, hidden = tmp_path_factory.mktemp("sm70"), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "enfilade.launch", "doctor", "--compile", "sm_70", "--out", folder]
    subprocess.run(command + ["--batch-invariant"] * invariant, check=True, env=hidden)
    return folder


def name_of(path):
    return path.name.partition("-")[0]


def resources(cubin):
    """Registers, and the bytes of the stack (where spills go) and of static shared memory."""
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage).groups())


def is_invariant(source):
    return source.is_relative_to(cuda.ROOT / "invariant")


def only_for_invariance(kernel):
    return is_invariant(kernel.source) or "-DINVARIANT=1" in kernel.defines(kernel.variants[0])


def test_it_writes_every_kernel_so_that_no_compiler_is_needed(out, invariant, monkeypatch):
    import_module("enfilade.kernels.invariant.sm70")
    import_module("enfilade.kernels.cuda.all_reduce")
    monkeypatch.setattr(cuda, "find_nvrtc", lambda _: None)
    with backends.choosing(backends.VOLTA, str(out)):
        later = [STREAM_WEIGHT, HOLD_SMS, *(kernel for kernel in cuda.KERNELS if kernel.target == cuda.HOPPER)]
        kernels = [kernel for kernel in cuda.KERNELS if kernel not in later]
        kernels = [kernel for kernel in kernels if invariant or not only_for_invariance(kernel)]
        assert all(kernel.build(variant, 70) for kernel in kernels for variant in kernel.variants)
    sources = {path.stem for path in cuda.ROOT.rglob("*.cu") if invariant or not is_invariant(path)}
    assert set(map(name_of, out.glob("*.cubin"))) == sources - {kernel.name for kernel in later}
    if not invariant:
        assert set(map(name_of, out.glob("triton/*.cubin"))) == set(FROM_TRITON.split())


def test_every_kernel_fits_a_v100_and_none_spills(out):
    for path in out.rglob("*.ptx"):
        ptx, (registers, stack, static) = path.read_text(), resources(path.with_suffix(".cubin"))
        threads = int(re.search(r"\.(?:max|req)ntid (\d+)", ptx)[1])
        dynamic = re.search(r"shared_bytes = (\d+)|^// (\d+) bytes of shared memory", ptx)
        assert re.search(r"^\.target sm_70\b", ptx, re.MULTILINE), path.name
        assert not re.search(NEWER_THAN_VOLTA, ptx), path.name
        assert static + (int(dynamic[1] or dynamic[2]) if dynamic else 0) <= SHARED_BYTES, path.name
        assert 0 < registers <= min(255, REGISTERS // threads), path.name
        assert stack == 0, path.name


def test_matmuls_and_attention_use_tensor_cores(out, invariant):
    assert {name_of(path) for path in out.rglob("*.ptx") if "mma.sync.aligned.m8n8k4" in path.read_text()} == set(
        ON_TENSOR_CORES.split() + INVARIANT_ON_TENSOR_CORES.split() * invariant
    )
