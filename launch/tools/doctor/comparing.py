"""Runs each op of the trial twice, on this thread's backend and as its reference, from the same inputs."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from enfilade.kernels import backends
from enfilade.kernels.layouts import SPARE_PAGE
from enfilade.launch.tools.doctor.trial import Trial, run_trial
from enfilade.launch.tools.intercept import OPS, intercepting

TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2}
_ONLY_INVARIANT = "tree_linear", "tree_squares"
_FLIPS = 0.1
"""The weight of integer results that differ. A near tie may round to another FP8 code or select another entry."""


def compare_ops(device: torch.device, dtype: str, trial: Trial | None = None) -> dict[str, float]:
    """Each op's largest relative error, in what it returned or changed."""
    errors: dict[str, float] = defaultdict(float)

    def compare(name: str, given: dict[str, Any]) -> Any:
        if "batch" in given:  # A schedule is one backend's own, so there is nothing to compare it with.
            given = given | {"batch": given["batch"]._replace(schedules=None)}
        before, twin = deepcopy(given), deepcopy(given)
        result = OPS[name](**given)
        with backends.choosing("reference", invariant=name in _ONLY_INVARIANT):
            expected = OPS[name](**twin)
        if name == "rope_store":  # Padding tokens race to write the spare page, so it is not compared.
            twin["cache"][SPARE_PAGE] = given["cache"][SPARE_PAGE]
        found = [_error(name, *pair) for pair in zip(_tensors(result), _tensors(expected), strict=True)]
        for old, ours, theirs in zip(*map(_tensors, (before, given, twin)), strict=True):
            changed = _written(ours, old) | _written(theirs, old)
            found.append(_error(name, ours[changed], theirs[changed]))
        errors[name] = max(errors[name], *found)
        return result

    with intercepting(compare), torch.no_grad():
        run_trial(device, dtype, trial)
    return errors


def _written(new: Tensor, old: Tensor) -> Tensor:
    """The elements that changed. NaN differs from itself, so it is left out."""
    return (new != old) & (new == new)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _error(name: str, ours: Tensor, theirs: Tensor) -> float:
    if torch.equal(ours, theirs):
        return 0
    if ours.is_floating_point():
        return float(((ours.float() - theirs).norm() / theirs.float().norm()).nan_to_num(torch.inf))
    wrong = (ours[:, :, None] != theirs[:, None]).all(2) if name == "indexer_topk" else ours != theirs
    return _FLIPS * float(wrong.float().mean())
