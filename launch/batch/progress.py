"""How far a file of requests has got: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

INTERVAL = 10.0
_log = logging.getLogger("enfilade")

Show = Callable[[int, int, int], None]
"""Takes the requests that are done, those of them that failed, and the tokens so far."""


@contextmanager
def progress(total: int, earlier: int, bar: bool) -> Iterator[Show]:
    """`earlier` requests were done before this run, and say nothing of its speed."""
    start = logged = time.monotonic()
    console = Console(file=sys.stderr)
    bar = bar and console.is_terminal and _log.isEnabledFor(logging.INFO)
    display = Progress(
        BarColumn(20), TextColumn("{task.description}"), console=console, redirect_stdout=False, transient=True
    )
    task = display.add_task("", total=total)

    def show(done: int, failed: int, tokens: int) -> None:
        nonlocal logged
        seconds = max(time.monotonic() - start, 1e-3)
        text = f"{done} of {total} done"
        if failed:
            text += f", {failed} failed"
        text += f", {tokens / seconds:.0f} tokens/s"
        if done > earlier:
            seconds_left = seconds * (total - done) / (done - earlier)
            text += f", about {timedelta(seconds=round(seconds_left))} left"
        if bar:
            display.update(task, completed=done, description=text)
        elif time.monotonic() > logged + INTERVAL:
            _log.info("%s", text)
            logged = time.monotonic()

    if not bar:
        yield show
        return
    plain = sys.stderr
    handlers = [each for each in _log.handlers if isinstance(each, logging.StreamHandler) and each.stream is plain]
    with display:
        try:
            for handler in handlers:
                handler.setStream(sys.stderr)  # rich has replaced it with a stream that prints above the bar.
            yield show
        finally:
            for handler in handlers:
                handler.setStream(plain)
