"""Intercepts the calls of kernel ops, to time them or to compare them with their references."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from enfilade.kernels import ops

OPS = {
    name: op
    for name, op in inspect.getmembers(ops, inspect.isfunction)
    if op.__module__ == ops.__name__ and op is not ops.backend_name and not name.startswith("_")
}


@contextmanager
def intercepting(handle: Callable[[str, dict[str, Any]], Any]) -> Iterator[None]:
    """In place of each op, call `handle` with its name and all its arguments."""

    def intercept(name: str, *args: Any, **keywords: Any) -> Any:
        bound = inspect.signature(OPS[name]).bind(*args, **keywords)
        bound.apply_defaults()
        return handle(name, bound.arguments)

    vars(ops).update({name: partial(intercept, name) for name in OPS})
    try:
        yield
    finally:
        vars(ops).update(OPS)
