"""Says how downloads advance: this process's by the hub client's progress bars, and others' by their files."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.utils import tqdm

OnDownload = Callable[[int, int], None]
"""Gets the bytes that have arrived, and the size of the files that have begun. Any thread may call it."""
_LOOK_SECONDS = 0.2


def reporting_bars(on_download: OnDownload) -> type[tqdm]:
    """A `tqdm_class` that draws nothing. The client counts bytes twice, as received and as written."""
    byte_bars: list[Any] = []

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})
            if settings.get("unit") == "B":
                byte_bars.append(self)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if n and (total := min((bar.total or 0 for bar in byte_bars), default=0)):
                on_download(int(min(max(bar.n for bar in byte_bars), total)), int(total))

    return Bar


@contextmanager
def watching_cache(folder: Path, on_growth: Callable[[], None]) -> Iterator[None]:
    """Call `on_growth` while any process downloads a file of the model that has this commit's `folder`.

    The client is silent while it waits for a file that another engine on the machine is fetching.
    """
    blobs, done = folder.parents[1] / "blobs", threading.Event()

    def watch() -> None:
        before = _partial_files(blobs)
        while not done.wait(_LOOK_SECONDS):
            if (now := _partial_files(blobs)) != before:
                before = now
                on_growth()

    threading.Thread(target=watch, name="enfilade-downloads", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _partial_files(blobs: Path) -> dict[Path, int]:
    """When each was last written."""
    times = {}
    for path in blobs.glob("*.incomplete"):
        with suppress(OSError):  # It has just been completed.
            times[path] = path.stat().st_mtime_ns
    return times
