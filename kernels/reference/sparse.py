"""Attention over a window and compressed entries: the rings, the compressor, the indexer and the softmax."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.formats import ROTARY
from enfilade.kernels.layouts import SPARE_ROW, Batch, Compression, Compressor, Entries, Tokens
from enfilade.kernels.reference.arithmetic import PYTORCH, Arithmetic
from enfilade.kernels.reference.dense import rms, rms_norm
from enfilade.kernels.reference.packing import hadamard, pack_index_keys, pack_keys, unpack_index_keys, unpack_keys

_QUERIES = 256
"""Scores are made for this many tokens at a time."""


class _Sequence(NamedTuple):
    row: int
    slots: slice
    first: int
    end: int
    """The position after its last token."""

    def history(self, ring: Tensor, fresh: Tensor, start: int) -> Tensor:
        """The values of the positions from `start` to `end`."""
        earlier = torch.arange(start, self.first, device=ring.device) % ring.shape[1]
        return torch.cat([ring[self.row, earlier], fresh[self.slots]])

    def indices(self, entries: Entries, entry_ids: Tensor) -> tuple[Tensor, Tensor]:
        per_page = entries.cache.shape[1]
        return entries.page_table[self.row, entry_ids // per_page], entry_ids % per_page

    def complete(self, entries: Entries) -> Tensor:
        return entries.cache[
            self.indices(entries, torch.arange(self.end // entries.ratio, device=entries.cache.device))
        ]

    def pieces(self) -> Iterator[slice]:
        for start in range(self.slots.start, self.slots.stop, _QUERIES):
            yield slice(start, min(start + _QUERIES, self.slots.stop))


def _sequences(tokens: Tokens) -> Iterator[_Sequence]:
    for slot in ((tokens.before == 0) & (tokens.rows != SPARE_ROW)).nonzero()[:, 0].tolist():
        first = int(tokens.positions[slot])
        count = int(tokens.after[slot]) + 1
        yield _Sequence(int(tokens.rows[slot]), slice(slot, slot + count), first, first + count)


def _rotate(x: Tensor, angles: Tensor, back: bool = False) -> Tensor:
    """`x` is [tokens, ..., size], and `angles` [tokens, 64]. The result is float32."""
    cos, sin = angles.view(len(x), *[1] * (x.ndim - 2), ROTARY).chunk(2, dim=-1)
    a = x[..., -ROTARY::2]
    b = x[..., 1 - ROTARY :: 2]
    sin = -sin if back else sin
    return torch.cat([x[..., :-ROTARY], torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)], -1)


def _make_keys(x: Tensor, norm: Tensor, eps: float, angles: Tensor, math: Arithmetic) -> Tensor:
    return _rotate(rms_norm(x.float(), norm, eps, math).to(norm.dtype), angles).to(norm.dtype)


def _store(ring: Tensor, values: Tensor, tokens: Tokens, slots: slice) -> None:
    kept = (tokens.rows[slots] != SPARE_ROW) & (tokens.after[slots] < ring.shape[1])
    ring[tokens.rows[slots][kept], tokens.positions[slots][kept] % ring.shape[1]] = values[slots][kept]


def locate(batch: Batch) -> Tokens:
    plan = batch.plan
    slots = torch.arange(plan.num_tokens, dtype=torch.int32, device=plan.rows.device)
    sequence = torch.searchsorted(plan.offsets, slots, right=True) - 1
    before = slots - plan.offsets[sequence]
    after = batch.counts[sequence] - before - 1
    real = after >= 0
    return Tokens(
        plan.rows[sequence] * real, batch.positions, before * real, after * real, plan.num_rounds * plan.width
    )


def store_window(
    q: Tensor | None,
    kv: Tensor,
    norm: Tensor,
    eps: float,
    ring: Tensor,
    tokens: Tokens,
    cos_sin_cache: Tensor,
    compressions: Sequence[Compression] = (),
    math: Arithmetic = PYTORCH,
) -> tuple[Tensor | None, Tensor]:
    for compression in compressions:
        compress(*compression, tokens, cos_sin_cache, math)
    angles = cos_sin_cache[tokens.positions]
    keys = _make_keys(kv, norm, eps, angles, math)
    keys = pack_keys(keys) if ring.dtype == torch.uint8 else keys
    _store(ring, keys, tokens, slice(tokens.direct))
    if q is not None:
        q = _rotate(rms(q.unflatten(1, (-1, len(norm))).float(), eps, math), angles).to(q.dtype)
    return q, keys


def extend_ring(ring: Tensor, values: Tensor, tokens: Tokens) -> None:
    _store(ring, values, tokens, slice(tokens.direct, None))


def compress(
    projected: Tensor,
    compressor: Compressor,
    tail: Tensor,
    entries: Entries,
    tokens: Tokens,
    cos_sin_cache: Tensor,
    math: Arithmetic = PYTORCH,
) -> None:
    ape, norm, eps, indexes = compressor
    ratio, width = ape.shape
    size = len(norm)
    for sequence in _sequences(tokens):
        new = torch.arange(sequence.first // ratio, sequence.end // ratio, device=tail.device)
        if not len(new):
            continue
        earlier = width > size and sequence.first >= ratio
        start = (sequence.first // ratio - earlier) * ratio
        groups = sequence.history(tail, projected, start)[: (len(new) + earlier) * ratio].view(-1, ratio, 2, width)
        values = groups[:, :, 0]
        scores = groups[:, :, 1] + ape
        if width > size:
            if not earlier:
                values = torch.cat([torch.zeros_like(values[:1]), values])
                scores = torch.cat([torch.full_like(scores[:1], -torch.inf), scores])
            values, scores = (torch.cat([x[:-1, :, :size], x[1:, :, size:]], dim=1) for x in (values, scores))
        pooled = math.sum(math.softmax(scores, 1) * values, 1).to(norm.dtype)
        keys = _make_keys(pooled, norm, eps, cos_sin_cache[new * ratio], math)
        if entries.cache.dtype == torch.uint8:
            keys = pack_index_keys(hadamard(keys)) if indexes else pack_keys(keys)
        entries.cache[sequence.indices(entries, new)] = keys
    _store(tail, projected, tokens, slice(None))


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, angles: Tensor, math: Arithmetic = PYTORCH) -> Tensor:
    """[tokens, keys], for keys as the cache holds them."""
    q = _rotate(q.unflatten(1, (weights.shape[1], -1)), angles).to(q.dtype)
    size = q.shape[2]
    if keys.dtype == torch.uint8:
        q = unpack_index_keys(pack_index_keys(hadamard(q).flatten(0, 1)), size).view(q.shape)
    return math.sum(weights[:, :, None] * math.linear(q, unpack_index_keys(keys, size)).relu(), 1)


def indexer_topk(
    q: Tensor,
    weights: Tensor,
    entries: Entries,
    count: int,
    batch: Batch,
    tokens: Tokens,
    cos_sin_cache: Tensor,
    math: Arithmetic = PYTORCH,
) -> Tensor:
    entry_ids = torch.arange(count, dtype=torch.int32, device=q.device)
    seen = (tokens.positions + 1) // entries.ratio
    chosen = entry_ids.repeat(len(q), 1)
    for sequence in _sequences(tokens):
        keys = sequence.complete(entries)
        for piece in sequence.pieces() if len(keys) > count else ():
            scores = index_scores(q[piece], weights[piece], keys, cos_sin_cache[tokens.positions[piece]], math)
            scores.masked_fill_(torch.arange(len(keys), device=q.device) >= seen[piece, None], -torch.inf)
            chosen[piece] = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
    return chosen.masked_fill_(chosen >= seen[:, None], -1)


def attend_sparse(
    q: Tensor,
    keys: Tensor,
    ring: Tensor,
    window: int,
    sinks: Tensor,
    tokens: Tokens,
    cos_sin_cache: Tensor,
    entries: Entries | None,
    chosen: Tensor | None,
    block: bool,
    *,
    floors: Tensor | None = None,
    math: Arithmetic = PYTORCH,
) -> Tensor:
    out = torch.zeros_like(q)
    size = q.shape[2]
    for sequence in _sequences(tokens):
        first_valid = 0 if floors is None else int(floors[sequence.row])
        oldest = sequence.first - window if block else sequence.first - window + 1
        start = max(oldest, first_valid)
        known = sequence.history(ring, keys, start)
        where = torch.arange(start, sequence.end, device=q.device)
        known = torch.cat([known, sequence.complete(entries)]) if entries else known
        entry_ids = torch.arange(len(known) - len(where), device=q.device)
        for piece in sequence.pieces():
            positions = tokens.positions[piece, None]
            seen = (where <= positions) & (where > positions - window) | block
            if chosen is not None:
                listed = seen.new_zeros(len(seen), len(entry_ids) + 1).scatter_(1, chosen[piece].long() + 1, True)
                seen = torch.cat([seen, listed[:, 1:]], dim=1)
            elif entries:
                seen = torch.cat([seen, entry_ids < (positions + 1) // entries.ratio], dim=1)
            needed = seen.any(0)
            values = unpack_keys(known[needed], size)
            scores = (math.linear(q[piece], values) * size**-0.5).masked_fill_(~seen[:, None, needed], -torch.inf)
            scores = torch.cat([scores, sinks.expand(len(scores), -1)[:, :, None]], dim=2)
            probs = math.softmax(scores, 2)[:, :, :-1]
            out[piece] = _rotate(math.mix(probs, values), cos_sin_cache[positions[:, 0]], back=True)
    return out.flatten(1)
