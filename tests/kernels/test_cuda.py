"""The compiler, its cache, the loader and the primitives. With no GPU this is also the emulator's own test."""

from pathlib import Path

import pytest
import torch

from enfilade.kernels import backends
from enfilade.kernels.cuda import kernel as kernels
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.errors import KernelError
from enfilade.kernels.reference.packing import unpack_fp4
from tests.kernels.scenes import DEVICE, randn

PRIMITIVES = kernels.Kernel(str(Path(__file__).with_name("primitives.cu")), FAULT=range(5))
kernels.KERNELS.remove(PRIMITIVES)
needs_compiler = pytest.mark.skipif(not find_nvrtc(70), reason="needs NVRTC 12")
emulated = pytest.mark.skipif(DEVICE.type == "cuda", reason="a fault would poison the GPU's context")


def run_primitives(fault=0):
    a, b = randn(4, 8, 4, dtype=torch.float16), randn(4, 4, 8, dtype=torch.float16)
    products, decoded, sums = randn(2, 4, 8, 8), randn(256, 12, dtype=torch.float16), randn(32)
    PRIMITIVES((1,), a, b, products, decoded, sums, 0.5, 3 << 40, FAULT=fault)
    return a.double() @ b.double(), products, decoded, sums


def test_the_primitives_do_what_their_comments_say(volta):
    expected, products, decoded, sums = run_primitives()
    torch.testing.assert_close(products.double(), expected.expand(2, -1, -1, -1), atol=1e-5, rtol=0)
    codes = (torch.arange(256)[:, None] ^ torch.tensor([0, 0x11, 0x82, 0x47])).to(torch.uint8)
    fp8, fp4 = codes.view(torch.float8_e4m3fn).float(), unpack_fp4(codes, torch.full((256, 1), 127, dtype=torch.uint8))
    assert torch.equal((decoded[:, :4].cpu().float() * 2**8)[fp8.isfinite()], fp8[fp8.isfinite()])
    assert torch.equal(decoded[:, 4:].cpu().float() * 2**14, fp4[:, [0, 4, 1, 5, 2, 6, 3, 7]])
    assert torch.equal(sums.cpu(), (torch.arange(31, -1, -1) + 3.5).view(8, 4).sum(1).repeat_interleave(4))


@emulated
def test_the_emulator_shows_a_missing_barrier(volta):
    assert run_primitives(1)[3].isnan().any()


@emulated
@pytest.mark.parametrize(("fault", "message"), [(2, "out of bounds"), (3, "misaligned"), (4, "part of a warp")])
def test_the_emulator_finds_a_fault_and_goes_on(volta, fault, message):
    with pytest.raises(RuntimeError, match=message):
        run_primitives(fault)
    assert run_primitives()[3].isfinite().all()


@needs_compiler
def test_a_cache_serves_a_host_with_no_compiler(tmp_path, monkeypatch):
    with backends.choosing(None, str(tmp_path)):
        built = PRIMITIVES.build((0,), 70)
        monkeypatch.setattr(kernels, "find_nvrtc", lambda _: None)
        assert PRIMITIVES.build((0,), 70) == built
        with pytest.raises(KernelError, match=r"primitives-fault1-sm_70.*pip install nvidia-cuda-nvrtc-cu12"):
            PRIMITIVES.build((1,), 70)
    pack, threads, shared_bytes = kernels.read_entry(built.ptx)
    assert (len(pack(*range(7))), threads, shared_bytes) == (56, 32, 128)
    assert b".target sm_70" in built.ptx and built.cubin.startswith(b"\x7fELF")


@needs_compiler
def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    with backends.choosing(None, str(tmp_path / "file" / "cache")):
        assert PRIMITIVES.build((0,), 70).cubin


@needs_compiler
def test_a_changed_header_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "ROOT", tmp_path)
    monkeypatch.setattr(kernels, "KERNELS", [])
    (tmp_path / "k.cu").write_text('#include "n.cuh"\nextern "C" __global__ void k(int* x) { *x = N; }')
    kernel = kernels.Kernel("k.cu")
    with backends.choosing(None, str(tmp_path)):
        for number in b"4711", b"4712":
            (tmp_path / "n.cuh").write_bytes(b"#define N " + number)
            assert number in kernel.build((), 70).ptx
        (tmp_path / "n.cuh").write_text("nonsense")
        with pytest.raises(KernelError, match=r"(?s)cannot compile k\.cu.*nonsense"):
            kernel.build((), 70)
