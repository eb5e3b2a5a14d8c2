"""Loads a rank's weights: download the stage's files, survey them, and copy the slices while reading ahead."""

import time
from typing import NamedTuple

import torch

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.executor.group import Emit
from enfilade.parallel.executor.stalls import PROGRESS
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.loader.tensor_files import FileRead, TensorFiles
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.rank.stage import Stage

_DOWNLOADING, _LOADING = "downloading weights", "loading weights"
_REPORT_SECONDS = 0.1


class Loaded(NamedTuple):
    stage: Stage
    bytes: int
    """That the rank holds."""
    files_read: list[FileRead]


class _Progress:
    """Tells the driver that the rank advances, at most a few times a second."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._reported = 0.0
        self._phase = _LOADING

    def begin(self, phase: str) -> None:
        self._phase = phase
        self._emit(PROGRESS, phase)

    def downloaded(self, done: int, total: int) -> None:
        if self._is_due() or done == total:
            self._emit("downloaded", (done, total))
            self._emit(PROGRESS, _DOWNLOADING)

    def advanced(self) -> None:
        if self._is_due():
            self._emit(PROGRESS, self._phase)

    def loaded(self, size: int) -> None:
        self._emit("loaded", size)
        self.advanced()

    def _is_due(self) -> bool:
        now = time.monotonic()
        if is_due := now - self._reported >= _REPORT_SECONDS:
            self._reported = now
        return is_due


def load_stage(config: EngineConfig, mesh: Mesh, device: torch.device, emit: Emit) -> Loaded:
    dtype, progress, files = getattr(torch, config.dtype), _Progress(emit), None
    progress.begin(_LOADING)
    if config.options.load_format != "dummy":
        files = TensorFiles(config, on_progress=progress.advanced)
        for prefix, missing in files.missing(config.stage_files.get(mesh.parallel.stage, ())).items():
            progress.begin(_DOWNLOADING)
            files.download(prefix, missing, progress.downloaded)
            progress.begin(_LOADING)
    survey = Survey(dtype, files)
    Stage.build(config, Mesh(mesh.parallel), survey)
    emit("to load", survey.bytes)
    loader = Loader(files, device, dtype, config.options.seed, progress.loaded)
    if not files:
        return Loaded(Stage.build(config, mesh, loader), survey.bytes, [])
    with files.reading_ahead(survey.used):
        stage = Stage.build(config, mesh, loader)
    return Loaded(stage, survey.bytes, files.finish())
