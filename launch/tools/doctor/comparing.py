"""Runs each op of the trial twice, on this thread's route and as its reference, from the same inputs."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from enfilade.kernels import backends
from enfilade.kernels.layouts import SPARE_PAGE
from enfilade.launch.tools.bench.shard.calls import OPS, intercepting
from enfilade.launch.tools.doctor.trial import run_trial

TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2}
_FLIPS = 0.1
"""A near tie may round to the other code or choose the other entry, so a share of those counts this much."""


def compare_ops(device: torch.device, dtype: str) -> dict[str, float]:
    """Each op's largest relative error, in what it returned or changed."""
    errors: dict[str, float] = defaultdict(float)

    def compare(name: str, given: dict[str, Any]) -> Any:
        before, twin = deepcopy(given), deepcopy(given)
        result = OPS[name](**given)
        with backends.choosing("reference"):
            expected = OPS[name](**twin)
        if name == "rope_store":  # Padding writes there in no order.
            twin["cache"][SPARE_PAGE] = given["cache"][SPARE_PAGE]
        found = [_error(name, *pair) for pair in zip(_tensors(result), _tensors(expected), strict=True)]
        for old, ours, theirs in zip(*map(_tensors, (before, given, twin)), strict=True):
            changed = (ours != old) & (ours == ours) | (theirs != old) & (theirs == theirs)
            found.append(_error(name, ours[changed], theirs[changed]))
        errors[name] = max(errors[name], *found)
        return result

    with intercepting(compare), torch.no_grad():
        run_trial(device, dtype)
    return errors


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _error(name: str, ours: Tensor, theirs: Tensor) -> float:
    if torch.equal(ours, theirs):
        return 0
    if ours.is_floating_point():
        return float(((ours.float() - theirs).norm() / theirs.float().norm()).nan_to_num(torch.inf))
    wrong = (ours[:, :, None] != theirs[:, None]).all(2) if name == "indexer_topk" else ours != theirs
    return _FLIPS * float(wrong.float().mean())
