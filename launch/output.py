"""Files, tables and progress lines, as the commands that report write them."""

import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from enfilade.runtime.errors import ConfigError


def check_writable(path: Path) -> None:
    """Raise now what `write_atomically` would raise after the work."""
    _write_beside(path, "", keep=False)


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """Leave `path` with all of `text`, or as it was."""
    _write_beside(path, text, keep=True, mode=mode)


def _write_beside(path: Path, text: str, keep: bool, mode: int = 0o666) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".enfilade-{secrets.token_hex(8)}"
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
        file = os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8")
        try:
            with file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if keep:
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def table(lines: Sequence[Sequence[str]]) -> str:
    """Aligned columns, the first to the left. Nothing is cut to fit a terminal."""
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    rows = [[name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in lines]
    return "\n".join("  ".join(row).rstrip() for row in rows)


def layout_name(pp: int, tp: int, ep: int) -> str:
    return f"PP {pp} x TP {tp}" + (f" x EP {ep}" if ep > 1 else "")


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e6:,.1f} MB/s" if bytes_per_s < 1e9 else f"{bytes_per_s / 1e9:,.1f} GB/s"


def progress(shown: bool, text: str) -> None:
    if shown:
        print(text, file=sys.stderr, flush=True)
