"""Keeps Python's cycle collector out of the decode loop."""

import gc

_OBJECTS_PER_ROW = 32
"""Several times the lists and tuples that the steps in flight hold for each row."""


def collect_less_often(rows: int) -> None:
    """Raise the process's first threshold above what steps allocate and then free.

    Below that, every step sets off a collection, whose survivors soon add up to a full one. That walks all that PyTorch
    has imported, and the GPU waits for over 100 ms. `gc.freeze` would also keep a calling program's garbage for good.
    """
    threshold, *older = gc.get_threshold()
    if threshold:  # Zero turns the collector off.
        gc.set_threshold(max(threshold, _OBJECTS_PER_ROW * rows), *older)
