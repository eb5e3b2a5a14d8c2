"""The doctor's checks that need several ranks: links, collectives, and a small model."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from enfilade.launch.tools.doctor.diagnosis import diagnose
from enfilade.launch.tools.doctor.measuring import HOST_MEMORY_SWITCH, measure, whole_layout
from enfilade.launch.tools.doctor.report import Finding, Measurements
from enfilade.launch.tools.doctor.small_model import Answers, answer_at_layout, compare_with_one_rank
from enfilade.parallel.ray.cluster import find_cluster, find_token
from enfilade.runtime.config.hardware import find_hardware
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError, EnfiladeError

_MODEL = "small model"


class RankChecks(ExitStack):
    """Unless it `has_layout`, the options' PP and TP give way to every free GPU.

    With `may_skip`, a layout that cannot be placed is no fault: one GPU can try the kernels of a model's shard.
    """

    def __init__(self, options: EngineOptions, has_layout: bool, may_skip: bool) -> None:
        super().__init__()
        self._options, self._has_layout, self._may_skip = options, has_layout, may_skip
        self._cluster = find_cluster(options.ray_address)
        self._answers: Answers | None = None
        self.measurements: Measurements | None = None

    def __enter__(self) -> Self:
        """Until the exit, the engines log only warnings, and a variable that cured NCCL stays set."""
        log = logging.getLogger("enfilade")
        self.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        if (before := os.environ.get(HOST_MEMORY_SWITCH)) is None:
            self.callback(os.environ.pop, HOST_MEMORY_SWITCH, None)
        else:
            self.callback(os.environ.update, {HOST_MEMORY_SWITCH: before})
        return self

    def run_layout(self) -> Iterator[Finding]:
        """Time the links, and keep the small model's answers."""
        try:
            if not self._has_layout:
                pp, tp = whole_layout(self._options)
                self._options = replace(self._options, pipeline_parallel_size=pp, tensor_parallel_size=tp)
            if self._options.pipeline_parallel_size * self._options.tensor_parallel_size == 1:
                if self._cluster and not self._has_layout:
                    yield Finding("ranks", "no link is timed, as the cluster has under two free slots", warns=True)
                return
            self.measurements, findings = measure(self._options, find_hardware(self._options))
        except EnfiladeError as error:
            is_skipped = self._may_skip and isinstance(error, ConfigError)
            yield Finding("ranks", f"no link is timed: {error}", is_skipped, warns=is_skipped)
            return
        yield from findings
        if self.measurements is None:
            return
        yield from diagnose(self.measurements)
        try:
            self._answers = answer_at_layout(self._options)
        except EnfiladeError as error:
            yield Finding(_MODEL, f"it did not run: {error}", False)

    def compare_small_model(self) -> Iterator[Finding]:
        if self._answers is None:
            return
        try:
            yield compare_with_one_rank(self._options, self._answers)
        except EnfiladeError as error:
            yield Finding(_MODEL, f"it did not run on one rank: {error}", False)

    def secrets(self) -> list[str]:
        """The cluster's token, which may be in a file and not in the environment."""
        with suppress(ConfigError):
            if self._cluster and (token := find_token(self._cluster)):
                return [token]
        return []
