"""`trace_rounds`: one JSON line for each request in each round."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from typing import TextIO

from enfilade.runtime.errors import ConfigError

_log = logging.getLogger("enfilade")


def _open_private(path: str) -> TextIO:
    """Drafts spell out prompts and answers, so only the owner may read the file, also if it was there before."""
    if os.path.isfile(path):
        with contextlib.suppress(PermissionError):
            os.chmod(path, 0o600)
    return open(path, "a", encoding="utf-8", buffering=1, opener=lambda name, flags: os.open(name, flags, 0o600))


class RoundTrace:
    """Lines are added to what the file already holds. With no path this does nothing."""

    def __init__(self, path: str | None) -> None:
        try:
            self._file = _open_private(os.path.expanduser(path)) if path else None
        except OSError as error:
            raise ConfigError(f"trace_rounds cannot write to {path}: {error.strerror}") from None

    def write(self, request_id: str, index: int | None, position: int, drafts: Sequence[int], accepted: int) -> None:
        if self._file is None:
            return
        line = {"request_id": request_id, "position": position, "drafts": list(drafts), "accepted": accepted}
        try:
            self._file.write(json.dumps(line if index is None else line | {"index": index}) + "\n")
        except OSError as error:
            _log.error("Rounds are no longer traced: %s", error.strerror)
            self.close()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None
