"""What the prefix cache finds for a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

from enfilade.runtime.driver.snapshots import Snapshot

TURN_MARGIN = 8
"""A chat template may write a prompt's last few tokens differently once the answer follows them."""


class Hit(NamedTuple):
    position: int
    """How many tokens need no prefill."""
    pages: list[int]
    """The full group's whole pages below `position`, to share."""
    next_key: bytes | None
    """The key of the first page that is not cached."""
    pages_end: int = 0
    """Where the cached pages end. With snapshots or windows, that may be beyond `position`."""
    snapshot: Snapshot | None = None
    partial_pages: Sequence[int] = ()
    """If the snapshot was taken inside a page, each group's. They are copied, since their rest will be written."""
    bundles: Sequence[int] = ()
    """The sliding groups' whole pages in the last window below `position`, to share."""
