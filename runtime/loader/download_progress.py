"""Turns the progress bars of the hub's client into calls."""

from collections.abc import Callable
from typing import Any

from huggingface_hub.utils import tqdm

OnDownload = Callable[[int, int], None]
"""Gets the bytes that have arrived, and the size of the files that have begun. Any thread may call it."""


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
