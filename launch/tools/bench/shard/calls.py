"""Records the ops that a step calls, with the bytes that each must read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from enfilade.kernels.formats import Packed
from enfilade.kernels.layouts import SPARE_ROW, Entries, Tokens
from enfilade.launch.tools.intercept import OPS, intercepting
from enfilade.runtime.inventory import contents

_MATMULS = "linear", "linear_pair", "gated_linear", "norm_linear", "tree_linear"


class Call(NamedTuple):
    kind: str
    run: Callable[[], Any]
    bytes: float
    """Of weights and cache. What several tokens of a sequence read counts once."""


@contextmanager
def recording() -> Iterator[list[Call]]:
    calls: list[Call] = []

    def record(name: str, given: dict[str, Any]) -> Any:
        kind = name
        if name in _MATMULS:
            weight = given["weight"]
            outputs, inputs = weight.shape
            kind = f"{name} {outputs} x {inputs}" + (f" {weight.layout.name}" if isinstance(weight, Packed) else "")
        if name != "extend_ring":  # It has nothing to do in a round.
            calls.append(Call(kind, partial(OPS[name], **given), _bytes(name, given)))
        return OPS[name](**given)

    with intercepting(record):
        yield calls


def _size(*values: Any) -> int:
    return sum(tensor.nbytes for tensor in contents(values, Tensor))


def _ends(tokens: Tokens) -> Tensor:
    """The position after each sequence's last token."""
    return tokens.positions[(tokens.after == 0) & (tokens.rows != SPARE_ROW)] + 1


def _entry_bytes(entries: Entries | None, tokens: Tokens, chosen: Tensor | None = None) -> int:
    if entries is None:
        return 0
    if chosen is None:
        count = int((_ends(tokens) // entries.ratio).sum())
    else:
        count = len((tokens.rows[:, None].long() << 32 | chosen)[chosen >= 0].unique())
    return count * entries.cache[0, 0].nbytes


def _bytes(name: str, given: dict[str, Any]) -> float:
    if name in _MATMULS:
        return _size(given["weight"], given.get("bias"), given.get("plain"))
    if name == "route":
        return _size(given["router"].weight)
    if name == "hyper_connection":
        return _size(given["hyper"])
    if name == "fused_moe":
        experts = given["experts"]
        count, chosen = len(next(contents(experts.w2, Tensor))), given["routes"].experts.unique() - experts.first
        share = int(((chosen >= 0) & (chosen < count)).sum()) / count
        return share * _size(experts.w13, experts.w2, experts.w13_bias, experts.w2_bias) + _size(experts.shared)
    if name == "indexer_topk":
        return _entry_bytes(given["entries"], given["tokens"])
    if name == "attend_sparse":
        window = int(_ends(given["tokens"]).clamp(max=given["window"]).sum()) * given["ring"][0, 0].nbytes
        return window + _entry_bytes(given["entries"], given["tokens"], given["chosen"])
    if name == "paged_attention":
        batch, window = given["batch"], given.get("window")
        earlier = batch.first.clamp(max=window - 1) if window else batch.first
        return int((earlier + batch.counts).sum()) * given["cache"][0, :, :, 0].nbytes
    if name == "gated_delta":
        state, earlier = given["state"], given["net"].taps[1:]
        return _size(given["net"]) + int((given["batch"].counts > 0).sum()) * _size(state.matrix[0], earlier)
    if name == "attend_block":
        lengths = given["rows"].length[given["row_ids"]].clamp(max=given["window"] or 2**30)
        return int(lengths.sum()) * given["cache"][0, :, :, 0].nbytes
    return 0
