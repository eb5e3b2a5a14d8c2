"""Runs the suite's parts, and keeps their results in one file."""

import json
import logging
import os
import platform
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from enfilade.launch.output import check_writable, write_atomically
from enfilade.launch.tools.bench.pipeline.times import StageTimes
from enfilade.launch.tools.bench.run import versions
from enfilade.launch.tools.bench.suite import load, start, steps
from enfilade.launch.tools.bench.suite.figures import Figure, Measured, Sizes
from enfilade.launch.tools.bench.suite.page import Results, read_results
from enfilade.launch.tools.bench.suite.versus.matchups import MATCHUPS
from enfilade.launch.tools.bench.suite.versus.run import compare
from enfilade.launch.tools.device import device_name, release_memory
from enfilade.parallel.executor.group import describe
from enfilade.runtime.errors import ConfigError

_log = logging.getLogger("enfilade")


def run_suite(names: Sequence[str], file: Path, sizes: Sizes) -> tuple[Results, list[str]]:
    """Measure these parts, and return all the results and the parts that failed.

    `file` is written after each part, and keeps the earlier results of those that give no new ones. A comparison with
    vLLM is written after each line, and its first new figure replaces all of its old ones.
    """
    check_writable(file)
    results, failed = read_results(file), []

    def pipeline(sizes: Sizes) -> Measured:
        if "stages" not in results["parts"]:
            raise ConfigError("the simulation needs the times of the part `stages`")
        return load.pipeline(sizes, StageTimes(**results["parts"]["stages"]["details"]))

    parts: dict[str, Callable[[Sizes], Measured]] = {"pipeline": pipeline, "start": start.start}
    parts |= {part.__name__: part for part in (steps.dense, steps.drafts, steps.moe, steps.deepseek)}
    parts |= {part.__name__: part for part in (load.throughput, load.stages, load.idle)}

    def save(name: str, device: str, began: float, figures: Sequence[Figure], details: dict[str, Any]) -> None:
        taken = {"figures": [figure._asdict() for figure in figures], "details": details}
        results["parts"][name] = _machine(device) | taken | {"seconds": time.monotonic() - began}
        write_atomically(file, json.dumps(results, indent=1) + "\n")

    for name in names:
        _log.info("Measuring %s", name)
        device = "cuda" if torch.cuda.is_available() and name != "pipeline" else "cpu"
        save_part = partial(save, name, device, time.monotonic())
        try:
            if name not in MATCHUPS:
                save_part(*parts[name](sizes))
            elif not compare(MATCHUPS[name], partial(save_part, [])):
                failed.append(name)
        except Exception as error:
            _log.error("The part %s %s", name, describe(error), exc_info=_log.isEnabledFor(logging.DEBUG))
            failed.append(name)
        release_memory(device)
    return results, failed


def _machine(device: str) -> dict[str, Any]:
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    return {"machine": f"one {device_name(device)} with {cores}" if device == "cuda" else cores, "versions": versions()}
