"""Finds a checkpoint's folder: on disk, in the Hugging Face cache, or on the hub."""

import contextlib
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from enfilade.parallel.errors import first_line
from enfilade.runtime.errors import CheckpointUnavailable, ConfigError
from enfilade.runtime.loader.download_progress import OnDownload, reporting_bars
from enfilade.runtime.loader.folder import INDEX, PICKLED_FILE, SINGLE_FILE, weight_files

_SMALL_FILE = re.compile(
    r"[^/]+\.(json|jinja|model)|additional_chat_templates/[^/]+\.jinja|merges\.txt|vocab\.txt|mask_embedding\.pt"
)
_MARKERS = ("config.json", "tokenizer_config.json")
_OPTIONAL_FILES = ("generation_config.json", "chat_template.jinja")
"""They change answers. So a cache is whole only if it has each, or has noted that the hub has none."""
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PAUSES = (1, 2, 4, 8)
"""Seconds before each retry."""
_TIMEOUT = 20
_T = TypeVar("_T")
_log = logging.getLogger("enfilade")


class NoSuchFile(CheckpointUnavailable):
    """The commit has no file of that name."""


class _StaleCache(Exception):
    """The hub did not answer, and its client gave an older commit from the cache."""


def locate(name: str, revision: str | None = None, markers: Sequence[str] = _MARKERS, pickled: bool = False) -> Path:
    """The folder with a model's small files, among which are `markers`.

    A model that is whole in the cache needs no network, unless `revision` is a branch or a tag, which may have moved.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not any((folder / marker).exists() for marker in markers):
            _refuse_gguf(name, os.listdir(folder))
        return folder.resolve()
    _refuse_gguf(name, [name])
    if folder.exists():
        raise ConfigError(f"{name} is a file; give the folder that holds {markers[0]}")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"there is no folder {name}")

    cached = _cached_folder(name, revision, markers)
    may_have_moved = revision is not None and not _COMMIT.fullmatch(revision)
    if cached and not may_have_moved and _has_weights(cached, pickled) and _knows_optional_files(name, cached):
        return cached
    try:
        return _from_hub(name, lambda: _download_small_files(name, revision))
    except ConfigError as error:
        if (cached := _cached_folder(name, revision, markers[:1])) is None:
            raise
        _log.warning("Using the cached commit %s, because %s", cached.name, error)
        return cached


def _refuse_gguf(name: str, files: Iterable[str]) -> None:
    if any(file.endswith(".gguf") for file in files):
        raise ConfigError(f"{name} is in GGUF, which is not supported; give a checkpoint in safetensors")


def download_weights(name: str, folder: Path, pickled: bool = False) -> None:
    """Fetch the weights that a hub model's folder lacks. With `pickled`, a pickle will do if there is nothing else."""
    if is_from_hub(name, folder):
        if missing := missing_weights(folder, pickled):
            download_files(name, folder.name, missing)
        if pickled and not weight_files(folder, pickled):
            download_files(name, folder.name, [PICKLED_FILE])


def missing_weights(folder: Path, pickled: bool = False) -> list[str]:
    wanted = weight_files(folder, pickled) or [folder / SINGLE_FILE]
    return [str(path.relative_to(folder)) for path in wanted if not path.exists()]


def download_files(name: str, commit: str, files: list[str], on_download: OnDownload | None = None) -> Path:
    """Fetch several files at a time. Returns the commit's folder in this machine's cache."""

    def request() -> str:
        bars = reporting_bars(on_download) if on_download else None
        return huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=files, tqdm_class=bars)

    return Path(_from_hub(name, request))


def read_range(name: str, folder: Path, file: str, start: int, stop: int) -> bytes:
    """Some bytes of a file, without the rest. `folder` is its commit's."""
    url = huggingface_hub.hf_hub_url(name, file, revision=folder.name)
    return _ask_once(name, _notes(folder, file) / f"{start}-{stop}", lambda: _get_range(url, start, stop))


def content_hash(name: str, folder: Path, file: str) -> str:
    """The name that a file would have among the cache's blobs."""
    url = huggingface_hub.hf_hub_url(name, file, revision=folder.name)
    note = _notes(folder, file) / "etag"
    return _ask_once(name, note, lambda: str(huggingface_hub.get_hf_file_metadata(url).etag).encode()).decode()


def forget_answers(folder: Path, file: str) -> None:
    shutil.rmtree(_notes(folder, file), ignore_errors=True)


def _notes(folder: Path, file: str) -> Path:
    """The folder for what the hub has said of a file that was not downloaded. It goes when the model's cache does."""
    return folder.parents[1] / ".enfilade" / folder.name / quote(file, safe="")


def _ask_once(name: str, note: Path, request: Callable[[], bytes]) -> bytes:
    with contextlib.suppress(OSError):
        if kept := note.read_bytes():
            return kept
    answer = _from_hub(name, request)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        note.parent.mkdir(parents=True, exist_ok=True)
        draft = note.with_name(secrets.token_hex(8))
        draft.write_bytes(answer)
        draft.replace(note)
    return answer


def _get_range(url: str, start: int, stop: int) -> bytes:
    if start == stop:
        return b""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True) as response:
        hf_raise_for_status(response)
        at = start if response.status_code == 206 else 0  # A mirror may ignore the range, and send the whole file.
        wanted = bytearray()
        for chunk in response.iter_bytes():
            wanted += chunk[max(start - at, 0) : stop - at]
            at += len(chunk)
            if at >= stop:
                return bytes(wanted)
    raise EOFError(f"{url} ends before byte {stop}")


def download_if_there(name: str, commit: str, file: str) -> None:
    with contextlib.suppress(ConfigError):
        _from_hub(name, lambda: huggingface_hub.hf_hub_download(name, file, revision=commit))


def is_from_hub(name: str, folder: Path) -> bool:
    """Such a folder is named after its commit."""
    return folder.parent.name == "snapshots" and folder.parents[1].name.endswith(name.replace("/", "--"))


def on_this_machine(name: str, folder: Path) -> Path:
    """The folder that the driver found for `name`. On another node, a hub model has its own, at the same commit."""
    if folder.is_dir():
        return folder
    if not is_from_hub(name, folder):
        raise CheckpointUnavailable(
            f"there is no folder {folder}; a model's folder must be at the same path on every node"
        )
    return _cached_folder(name, folder.name, ["config.json"]) or download_files(name, folder.name, ["config.json"])


def _cached_folder(name: str, revision: str | None, markers: Sequence[str]) -> Path | None:
    with contextlib.suppress(ValueError):  # A name that the hub does not allow.
        found = [huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in markers]
        if all(isinstance(path, str) for path in found):
            return Path(str(found[0])).parent
    return None


def _has_weights(folder: Path, pickled: bool) -> bool:
    """Another program may have fetched only a part, such as the tokenizer. A cluster's driver has only headers."""
    is_listed = (folder / INDEX).exists() or (folder / SINGLE_FILE).exists() or _notes(folder, SINGLE_FILE).exists()
    if not is_listed:
        return pickled and (folder / PICKLED_FILE).exists()
    return all(_notes(folder, file).exists() for file in missing_weights(folder))


def _knows_optional_files(name: str, folder: Path) -> bool:
    found = [huggingface_hub.try_to_load_from_cache(name, file, revision=folder.name) for file in _OPTIONAL_FILES]
    return None not in found


def _download_small_files(name: str, revision: str | None) -> Path:
    listing = huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT)
    files = {entry.rfilename for entry in listing.siblings or ()}
    if files.isdisjoint(_MARKERS):
        _refuse_gguf(name, files)
    if SINGLE_FILE in files:
        files.discard(INDEX)  # It is left over from an earlier upload.
    if not any(file.startswith("adapter_model.") for file in files):
        files.discard("adapter_config.json")
    if "tokenizer.json" in files:
        files.discard("tekken.json")  # Mistral's own copy of the tokenizer.
    wanted = sorted(filter(_SMALL_FILE.fullmatch, files))
    folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted))
    if folder.name != listing.sha:
        raise _StaleCache(f"it did not answer for the commit {listing.sha}")
    for file in set(_OPTIONAL_FILES) - files:
        _note_absence(folder, file)
    return folder


def _note_absence(folder: Path, file: str) -> None:
    """As the hub's client does after a 404, but only from a server that names the commit, which mirrors may not."""
    with contextlib.suppress(OSError):
        note = folder.parents[1] / ".no_exist" / folder.name / file
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _from_hub(name: str, request: Callable[[], _T]) -> _T:
    """Make a request, and again if the hub is busy or broken. An error names its cause in one line."""
    pauses = list(_PAUSES)
    while True:
        try:
            return request()
        except ConfigError:
            raise
        except Exception as error:
            if not pauses or not any(map(_may_pass, _causes(error))):
                raise _explained(name, error) from error
        time.sleep(pauses.pop(0))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _may_pass(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == 429 or status >= 500 or isinstance(error, _StaleCache)


def _explained(name: str, error: Exception) -> ConfigError:
    login = "log in with `hf auth login` or set HF_TOKEN"
    for cause in _causes(error):
        if isinstance(cause, GatedRepoError):
            return ConfigError(f"{name} is gated: ask for access on its page on the hub, and {login}")
        if isinstance(cause, RevisionNotFoundError):
            return ConfigError(f"{name} has no such revision on the hub")
        if isinstance(cause, RepositoryNotFoundError):
            return ConfigError(f"{name} is not a folder, and the hub has no such model; if it is private, {login}")
    cause_text = first_line(error) or type(error).__name__
    kind = NoSuchFile if isinstance(error, EntryNotFoundError) else CheckpointUnavailable
    return kind(f"{name} is not a folder, and the hub did not supply it: {cause_text}")
