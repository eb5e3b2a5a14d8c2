"""Reading ahead: which bytes, in what order and how far. The safetensors library says where the bytes are."""

import ctypes
import json
import mmap
import os
import random
import sys
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from enfilade.launch.tools.bench.load.run import render, run_load
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.loader import read_ahead
from enfilade.runtime.loader.read_ahead import Extent, ReadAhead
from enfilade.runtime.loader.tensor_files import TensorFiles
from enfilade.runtime.rank.loading import load_stage
from tests.deepseek.tiny import write_deepseek
from tests.quantized.helpers import configure, store
from tests.waiting import eventually

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can drop one file from the page cache")


@pytest.fixture
def runs(monkeypatch):
    """What is read, in blocks of 1,000 bytes with no gaps."""
    seen = []
    monkeypatch.setattr(read_ahead, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(read_ahead, "_GAP_BYTES", 0)
    monkeypatch.setattr(read_ahead, "_read_into_cache", seen.append)
    return seen


def bytes_in(extents):
    return sorted((path, at) for path, start, stop in list(extents) for at in range(start, stop))


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "enfilade-read-ahead"]


@pytest.mark.parametrize("seed", range(10))
def test_each_wanted_byte_is_read_once_before_its_use(runs, monkeypatch, seed):
    draw, extents = random.Random(seed), []
    monkeypatch.setattr(read_ahead, "_MOST_AHEAD", draw.choice([1, 2500, 10**6]))
    for path in map(Path, "ab"):
        edges = sorted(draw.choices(range(8000), k=20))
        extents += [Extent(path, *pair) for pair in pairwise(edges)]
    wanted = {str(extent): extent for extent in draw.sample(extents, 25)}
    ahead = ReadAhead(wanted, lambda: None)
    for name, extent in wanted.items():
        ahead.wait_for(name)
        assert set(bytes_in([extent])) <= set(bytes_in(runs))
    assert bytes_in(runs) == bytes_in(wanted.values())


def test_small_tensors_make_large_reads_in_order_of_use_and_a_bounded_way_ahead(runs, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MOST_AHEAD", 3000)
    backwards = {str(at): Extent(Path("a"), at, at + 10) for at in reversed(range(0, 20_000, 10))}
    ahead = ReadAhead(backwards, lambda: None)
    ahead.wait_for("18000")
    eventually(lambda: len(runs) >= 5)
    ahead.close()
    eventually(lambda: not readers())
    assert sorted(runs) == [Extent(Path("a"), at, at + 1000) for at in range(15_000, 20_000, 1000)]


@pytest.mark.parametrize("layout", [{"pp": 2, "tp": 2}, {"tp": 2, "ep": 2}])
def test_a_rank_reads_ahead_just_the_tensors_that_it_loads(tmp_path, runs, monkeypatch, layout):
    config = configure(write_deepseek(tmp_path / "model", num_hidden_layers=2), **layout)
    monkeypatch.setattr(read_ahead, "_BLOCK_BYTES", 2**16)
    names, read = set(), TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda self, name, *index: names.add(name) or read(self, name, *index))
    load_stage(config, Mesh(config.parallel_state(config.num_ranks - 1)), torch.device("cpu"), lambda *_: None)
    places = [config.catalogs[""].tensors[name] for name in names]
    files = {place.file: safe_open(config.model.folder / place.file, "pt") for place in places}
    size = sum(files[place.file].get_tensor(place.stored_name).nbytes for place in places)
    assert sum(run.stop - run.start for run in runs) == size
    assert {run.path.name for run in runs} == set(files) and len(names) < len(config.catalogs[""].tensors)


def test_an_expert_in_a_stack_has_its_own_bytes(tmp_path):
    gate_up, down = torch.randn(3, 8, 6), torch.randn(3, 6, 4)
    files = store(tmp_path, {"mlp.experts": {"gate_up_proj": gate_up, "down_proj": down}})
    files.header(name := "mlp.experts.1.down_proj.weight")
    path, start, stop = files.extents([name])[name]
    assert path.read_bytes()[start:stop] == down[1].numpy().tobytes()


def cached_pages(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        flags = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(mapped)), len(mapped), flags) == 0
    return [flag & 1 for flag in flags.raw]


@on_linux
def test_the_kernel_then_has_the_pages(tmp_path):
    with (path := tmp_path / "file").open("wb", buffering=0) as file:
        file.write(bytes(2**23))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if any(cached_pages(path)):
        pytest.skip("this file system keeps its files in memory")
    ReadAhead({"second half": Extent(path, 2**22, 2**23)}, lambda: None).wait_for("second half")
    pages = cached_pages(path)
    assert all(pages[len(pages) // 2 :]) and not pages[0]


@on_linux
def test_bench_load_counts_the_bytes_of_the_files_and_of_the_tensors(copy):
    report = json.loads(json.dumps(run_load(EngineOptions(copy, device="cpu", tensor_parallel_size=2), 1, 1)))
    weights = safe_open(path := copy / "model.safetensors", "pt")
    assert report["read"]["bytes"] == path.stat().st_size
    assert report["cold"]["bytes"] == sum(weights.get_tensor(name).nbytes for name in weights.keys())  # noqa: SIM118
    assert "Rank 1 of PP 1 x TP 2" in render(report)
