"""Time each op, and the whole step, at Qwen3-4B's shapes in bfloat16: `python -m enfilade.kernels.benchmark`."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import Packed, stored_bytes
from enfilade.kernels.layouts import Batch, Plan, Rows, Sampling
from enfilade.kernels.random_weights import SCHEMES, random_weight

HIDDEN = 2560
INTERMEDIATE = 9728
LAYERS = 36
HEADS = 32
KV_HEADS = 8
SIZE = 128
VOCABULARY = 151936
PAGE = 16
MAX_LENGTH = 32768
DRAFTS = 15
EPS = 1e-6
MATMULS = {
    "qkv": ((HEADS + 2 * KV_HEADS) * SIZE, HIDDEN),
    "o": (HIDDEN, HEADS * SIZE),
    "gated": (2 * INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}
# Sequences, tokens for each, context. More tokens than a round can hold make a prefill chunk.
WORKLOADS = [(1, 1, 4096), (1, 5, 4096), (1, 16, 4096), (8, 1, 4096), (32, 1, 1024), (64, 1, 1024), (256, 1, 512)]
WORKLOADS += [(1, 4096, 4096)]
# The same for a drafter, whose tokens are its block. It gets more layers than a real one, to outgrow L2.
DRAFTING = [(1, 16, 4096), (8, 16, 4096), (64, 16, 1024), (1, 8, 4096), (8, 8, 4096), (64, 8, 4096)]
DRAFT_LAYERS = 16
WINDOW = 2048
CANDIDATES = 16
RANK = 256

Cases = Iterator[tuple[str, list[Callable[[], Any]], int]]
"""Each thing to time: its name, the calls to average over, and the bytes that one must read."""


def random(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=scale)


def microseconds(calls: list[Callable[[], Any]], repeats: int = 9) -> float:
    """The median time of one call, from replays of a graph that holds them all."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / len(calls)


class Step:
    """One workload. Each layer has weights and a cache of its own, so that a pass over them finds nothing in L2."""

    def __init__(self, layers: list[dict[str, Any]], head: Tensor, sequences: int, width: int, context: int) -> None:
        ints = partial(torch.tensor, dtype=torch.int32, device="cuda")
        count = sequences + 1
        pages = context // PAGE + 2
        is_round = width <= DRAFTS + 1
        tokens = torch.randint(VOCABULARY, (count, MAX_LENGTH), dtype=torch.int32, device="cuda")
        table = tokens.new_zeros(count, MAX_LENGTH // PAGE)
        table[1:, :pages] = torch.randperm(sequences * pages).view(sequences, pages) + 1
        columns = ints([[value] * count for value in (context + 1, MAX_LENGTH, 0, DRAFTS, 0, 0)])
        self.rows = Rows(tokens, table, tokens[:, :DRAFTS].clone(), *columns)
        marks = tokens.new_zeros(count, VOCABULARY)
        reals = ints([[value] * count for value in (0, 1, 0, 1, 0, 0)]).float()
        self.sampling = Sampling(marks, marks.float(), tokens[:, 0].long(), *reals, *tokens.new_zeros(5, count))
        where = ints(range(1, count)), ints(range(count)) * width, ints([context - width] * sequences)
        shape = (sequences, sequences, width, 0) if is_round else (0, sequences, 1, width)
        self.plan = Plan(*where, sequences * width, *shape)
        self.layers = layers
        self.head = head
        self.cos_sin_cache = random(context + PAGE, SIZE, dtype=torch.float32)
        self.caches = [random(sequences * pages + 1, 2, KV_HEADS, PAGE, SIZE) for _ in layers]
        self.cache_bytes = sequences * context * 2 * KV_HEADS * SIZE * head.element_size()
        self.logits = random(sequences, self.plan.width, VOCABULARY, dtype=torch.float32, scale=3)

    def run(self) -> None:
        batch = ops.prepare(self.rows, self.plan, PAGE)
        residual = ops.embed(batch.ids, self.head, 0)
        x = None
        for layer, cache in zip(self.layers, self.caches, strict=True):
            x = ops.linear(ops.add_norm(residual, x, layer["norm"], EPS), layer["qkv"])
            x = ops.rope_store(x, cache, batch, self.cos_sin_cache, layer["head_norm"], layer["head_norm"], EPS)
            x = ops.linear(ops.paged_attention(x, cache, batch, SIZE**-0.5), layer["o"])
            x = ops.gated_linear(ops.add_norm(residual, x, layer["norm"], EPS), layer["gated"])
            x = ops.linear(x, layer["down"])
        logits = self.logits.flatten(0, 1)
        ops.linear(ops.add_norm(residual, x, layer["norm"], EPS)[-len(logits) :], self.head, out=logits)
        commit = ops.verify(ops.sample(self.logits, self.rows, self.sampling, batch), self.rows, self.sampling, batch)
        # Commit to a copy of the lengths and counts, so that every replay does the same work.
        idle = torch.empty_like(self.rows.length)
        ops.apply_commit(self.rows._replace(length=idle, num_drafts=idle, finish=idle), commit)

    def cases(self) -> Cases:
        rows = self.rows
        sampling = self.sampling
        tokens = self.plan.num_tokens
        norm = self.layers[0]["norm"]
        batch = ops.prepare(rows, self.plan, PAGE)
        x = random(tokens, HIDDEN)
        qkv = random(tokens, MATMULS["qkv"][0])
        q = random(tokens, HEADS, SIZE)
        picks = ops.sample(self.logits, rows, sampling, batch)
        logits = self.logits.flatten(0, 1).clone()
        commit = ops.verify(picks, rows, sampling, batch)
        for name, (_, columns) in MATMULS.items():
            matmul = partial(ops.gated_linear if name == "gated" else ops.linear, random(tokens, columns))
            yield name, [partial(matmul, layer[name]) for layer in self.layers], stored_bytes(self.layers[0][name])
        add = partial(ops.add_linear, x.float(), random(tokens, INTERMEDIATE))
        yield (
            "down, added",
            [partial(add, layer["down"]) for layer in self.layers],
            stored_bytes(self.layers[0]["down"]),
        )
        yield "head", [partial(ops.linear, x[: len(logits)], self.head, out=logits)] * 4, self.head.nbytes
        yield (
            "paged_attention",
            [partial(ops.paged_attention, q, cache, batch, SIZE**-0.5) for cache in self.caches],
            self.cache_bytes,
        )
        yield from self._fp8_cache_cases(q, qkv, batch)
        for call in (
            partial(ops.prepare, rows, self.plan, PAGE),
            partial(ops.embed, batch.ids, self.head, 0),
            partial(ops.add_norm, x.float(), x, norm, EPS),
            partial(ops.rope_store, qkv, self.caches[0], batch, self.cos_sin_cache, norm[:SIZE], norm[:SIZE], EPS),
            partial(ops.verify, picks, rows, sampling, batch),
            partial(ops.apply_commit, Rows(*(field.clone() for field in rows)), commit),
            partial(ops.ngram_draft, rows, self.plan.rows, 2, 4),
        ):
            yield call.func.__name__, [call] * 20, 0
        for name, settings in {
            "greedy": {},
            "temperature": {"temperature": 1.0},
            "top-p": {"temperature": 1.0, "top_p": 0.9},
            "top-k and top-p": {"temperature": 1.0, "top_p": 0.9, "top_k": 20},
        }.items():
            fields: dict[str, Any] = {
                key: torch.full_like(getattr(sampling, key), value) for key, value in settings.items()
            }
            seeded = (sampling._replace(**fields, seed=sampling.seed + i) for i in range(20))
            yield f"sample, {name}", [partial(ops.sample, self.logits, rows, each, batch) for each in seeded], 0
        layer_bytes = sum(map(stored_bytes, self.layers[0].values())) + self.cache_bytes
        yield "whole step", [self.run], len(self.layers) * layer_bytes + self.head.nbytes

    def _fp8_cache_cases(self, q: Tensor, qkv: Tensor, batch: Batch) -> Cases:
        caches = [cache.to(torch.float8_e4m3fn).view(torch.uint8) for cache in self.caches]
        scales = torch.ones(2, KV_HEADS, device="cuda")
        norm = self.layers[0]["head_norm"]
        attend = partial(ops.paged_attention, q, batch=batch, scale=SIZE**-0.5, cache_scales=scales)
        yield "paged_attention, FP8", [partial(attend, cache) for cache in caches], self.cache_bytes // 2
        store = partial(ops.rope_store, qkv, caches[0], batch, self.cos_sin_cache, norm, norm, EPS, scales)
        yield "rope_store, FP8", [store] * 20, 0

    def drafting_cases(self) -> Cases:
        rows = self.rows
        row_ids = self.plan.rows
        block = self.plan.width
        tokens = self.plan.num_tokens
        batch = ops.prepare(rows, self.plan, PAGE)
        norm = self.layers[0]["head_norm"]
        context = int(rows.length[1]) - 1
        qkv = random(tokens, MATMULS["qkv"][0])
        kv = random(tokens, 2 * KV_HEADS * SIZE)
        rings = [random(len(rows.length), 2, KV_HEADS, WINDOW + DRAFTS, SIZE) for _ in self.caches]
        for name, caches, window in ("pages", self.caches, 0), ("ring", rings, WINDOW):
            args = (rows, row_ids, self.cos_sin_cache, norm, norm, EPS, window, False)
            size = self.cache_bytes * min(window or context, context) // context
            yield f"attend_block, {name}", [partial(ops.attend_block, qkv, cache, *args) for cache in caches], size
            store = partial(ops.store_context, kv, caches[0], batch, self.cos_sin_cache, norm, EPS, window)
            yield f"store_context, {name}", [store] * 20, 0
        logits = self.logits[:, 1:].flatten(0, 1)
        books = random(8, VOCABULARY, RANK)
        values, ids = (x.view(len(row_ids), block - 1, -1) for x in ops.top_candidates(logits, CANDIDATES))
        gates = random(len(row_ids), block - 1, RANK)
        kept = random(len(self.caches[0]), HIDDEN)
        warm = self.sampling.temperature + 1
        sampling = self.sampling._replace(temperature=warm)
        for call in (
            partial(ops.convolve_block, random(tokens, HIDDEN), random(2, HIDDEN), random(tokens, 2, 160), block),
            partial(ops.shift_hidden, random(tokens, HIDDEN), kept, batch, rows.length, PAGE),
            partial(ops.top_candidates, logits, CANDIDATES),
            partial(ops.walk_candidates, values, ids, gates, books[0], books[1], rows, sampling, row_ids),
        ):
            yield call.func.__name__, [call] * 20, 0
        bias = partial(ops.linear, random(len(row_ids), RANK), out=logits[: len(row_ids)])
        yield "Markov bias", [partial(bias, book) for book in books], books[0].nbytes


def make_layer(scheme: str, fp8_activations: bool) -> dict[str, Any]:
    weights = {name: random_weight(SCHEMES[scheme], shape, torch.bfloat16, "cuda") for name, shape in MATMULS.items()}
    for name, weight in weights.items():
        if fp8_activations and isinstance(weight, Packed):
            weights[name] = weight._replace(fp8_activations=scheme.startswith("fp8"))
    return weights | {"norm": random(HIDDEN), "head_norm": random(SIZE)}


def copy_rate() -> float:
    """Bytes read and written in a microsecond."""
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    source, target = random(2, 2**30)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        target.copy_(source)
        event.record()
    torch.cuda.synchronize()
    return 2 * source.nbytes / statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def report(workloads: list[tuple[int, int, int]], cases: Callable[..., Cases], rate: float) -> None:
    table: dict[str, str] = {}
    for workload in workloads:
        for name, calls, size in cases(*workload):
            time = microseconds(calls)
            cell = f"{time:.1f} ({time * rate / size:.2f})" if size else f"{time:.1f}"
            table[name] = table.get(name, "") + f"{cell:>17}"
    print("sequences x tokens @ KV" + "".join("{}x{}@{}".format(*workload).rjust(17) for workload in workloads))
    for name, cells in table.items():
        print(f"{name:<23}{cells}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=SCHEMES, default="plain", help="the format of the layers' matrices")
    parser.add_argument("--fp8-activations", action="store_true", help="with FP8 weights, on Ada or Hopper")
    options = parser.parse_args()
    rate = copy_rate()
    layers = [make_layer(options.weights, options.fp8_activations) for _ in range(LAYERS)]
    head = random(VOCABULARY, HIDDEN, scale=0.02)
    print(f"{torch.cuda.get_device_name()} copies {rate / 1e6:.2f} TB/s. Microseconds (and over the byte floor):")
    report(WORKLOADS, lambda *workload: Step(layers, head, *workload).cases(), rate)
    report(DRAFTING, lambda *workload: Step(layers[:DRAFT_LAYERS], head, *workload).drafting_cases(), rate)


if __name__ == "__main__":
    main()
