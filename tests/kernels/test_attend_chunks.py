"""Hopper's attention for prefill chunks. With no such GPU it is only compiled."""

import random
import shutil
import subprocess
import sys

import pytest
import torch
import triton

from enfilade.kernels import backends, reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.cuda import attend_chunks, probe
from enfilade.kernels.cuda.kernel import HOPPER, Kernel, read_entry
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.errors import KernelError
from enfilade.kernels.layouts import STOPPED
from enfilade.kernels.triton.offline import GPUS
from tests.kernels.scenes import assert_rows_close, make_cache, make_fp8_cache, make_plan, make_rows, randn
from tests.kernels.test_sm70_compile import resources

SCALE = 128**-0.5
in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.fixture
def attend(hopper, poisoned_scratch, monkeypatch):
    """The route's op, with no other kernel to fall back on."""
    monkeypatch.setattr("enfilade.kernels.triton.attention._attend_whole", None)
    return tuned.paged_attention


def scene(chunks, dtype, kv_heads=8, group=4, page_size=16, rounds=0, finished=(), fp8=False):
    """The arguments for chunks of (start, size), after some rounds. A chunk of a finished row is padding."""
    rows = make_rows([start + size for start, size in chunks] + [9] * rounds, page_size=page_size)
    rows.finish[[1 + i for i in finished]] = STOPPED
    after = len(chunks) + 1
    plan = make_plan(range(after, after + rounds), 2, [(row, *chunk) for row, chunk in enumerate(chunks, 1)])
    batch = reference.prepare(rows, plan, page_size)
    q = randn(plan.num_tokens, kv_heads * group, 128, dtype=dtype, scale=2)
    if fp8:
        cache, scales = make_fp8_cache(rows, batch, kv_heads, page_size, 128)
        return q, cache, batch, SCALE, scales
    return q, make_cache(rows, batch, kv_heads, page_size, 128, dtype), batch, SCALE


def check(actual, q, *rest):
    assert_rows_close(actual.view(q.shape), reference.paged_attention(q.float(), *rest).view(q.shape))


@pytest.mark.skipif(not find_nvrtc(HOPPER), reason="needs NVRTC")
@pytest.mark.parametrize("variant", attend_chunks.ATTEND_CHUNKS.variants)
@pytest.mark.full
def test_it_compiles_with_no_spills_and_with_its_products_left_to_overlap(variant, tmp_path):
    with backends.choosing(None, str(tmp_path)):
        pack, threads, shared_bytes = read_entry(attend_chunks.ATTEND_CHUNKS.build(variant, HOPPER).ptx)
    (cubin,) = tmp_path.glob("*.cubin")
    assert list(map(len, pack(*[0] * 8, b"", *[0] * 9))) == [8] * 8 + [128, 8] + [4] * 7 + [8]
    assert threads == 384 and shared_bytes <= GPUS[HOPPER].shared_bytes
    assert list(resources(cubin))[:2] == [168, 0]  # The warpgroups share out exactly these registers.
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True)
    assert (code.count("HGMMA"), code.count("WARPGROUP.DEPBAR")) == (32, 4)


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("fp8", [False, True])
def test_random_batches(attend, dtype, seed, fp8):
    draw = random.Random(seed)
    lengths = [1, 15, 16, 17, 127, 128, 129, 256, draw.randint(1, 700)]
    chunks = [(draw.choice([0, 0, *lengths]), draw.choice(lengths)) for _ in range(draw.choice([5, 9, 40]))]
    shape = draw.choice([1, 2, 8]), (1, 2, 3, 4, 5, 7, 16, 48)[seed], 2 ** draw.randint(4, 8)
    args = scene(chunks, dtype, *shape, rounds=seed % 3, finished=draw.sample(range(len(chunks)), 2), fp8=fp8)
    check(attend(*args), *args)


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("slope", [-0.3, 0.02, 0.3])
def test_scores_that_fall_creep_up_or_leap(attend, dtype, slope):
    """Random scores alone would hardly ever move the running maximum."""
    q, cache, batch, _ = args = scene([(700, 300)], dtype, 2)
    at = torch.arange(1000, device=q.device)
    q[:, ::2, 0], cache[batch.page_table[1, at // 16], 0, :, at % 16, 0] = 1 / SCALE, (slope * at).to(dtype)[:, None]
    check(attend(*args), *args)


@pytest.mark.gpu
@pytest.mark.parametrize("chunks", [[(0, 4096)], [(5001, 1500), (0, 77)], [(3, 70)] * 100], ids=len)
def test_many_runs_give_the_same_bits(attend, chunks):
    args = scene(chunks, torch.bfloat16)
    check(first := attend(*args), *args)
    assert all(torch.equal(attend(*args), first) for _ in range(300))


@pytest.mark.gpu
@in_16_bits
def test_tiles_that_are_used_again(attend, dtype):
    """There are so many tasks that each block's ring wraps round, also onto the tile of its queries."""
    for chunks, group in ([(3, 70)] * 30, 4), ([(0, 1100), (517, 129)], 4), ([(130, 300)] * 4, 7):
        for fp8 in False, True:
            args = scene(chunks, dtype, group=group, fp8=fp8)
            check(attend(*args), *args)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_racecheck_finds_no_hazard(attend):
    racecheck = ["compute-sanitizer", "--tool", "racecheck", "--kernel-name", "kns=attend_chunks"]
    workload = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_tiles_that_are_used_again"]
    report = subprocess.run([*racecheck, *workload], capture_output=True, text=True).stdout
    assert "2 passed" in report and "0 hazards displayed (0 errors, 0 warnings)" in report, report[-4000:]


@pytest.mark.gpu
def test_one_graph_serves_every_start(attend):
    args = scene([(2000, 200), (0, 100)], torch.bfloat16)
    attend(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = attend(*args)
    for first in 1999, 0, 640:
        args[2].first[0] = first
        graph.replay()
        check(actual, *args)


@pytest.mark.gpu
def test_small_pages_are_left_to_triton():
    args = scene([(3, 200)], torch.bfloat16, page_size=8, rounds=2)
    check(tuned.paged_attention(*args), *args)


@pytest.mark.gpu
def test_with_a_compiler_that_fails_triton_does_all_the_work(monkeypatch, caplog, request):
    def fail(*_, **__):
        raise KernelError("no builtins")

    monkeypatch.setattr(Kernel, "build", fail)
    monkeypatch.setattr(Kernel, "with_block", None)
    for remembered in probe.can_build, probe.can_build_for_hopper:
        remembered.cache_clear()
        request.addfinalizer(remembered.cache_clear)
    args = scene([(3, 200)], torch.bfloat16, rounds=2)
    check(tuned.paged_attention(*args), *args)
    x, weight = randn(8, 4096, dtype=torch.bfloat16), randn(4096, 4096, dtype=torch.bfloat16)
    assert_rows_close(tuned.linear(x, weight, None, None), x.double() @ weight.double().T)
    assert caplog.text.count("no builtins") == 1
