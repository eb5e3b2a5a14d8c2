"""Sends each request to a real server, and reads that process's CPU time and peak memory from the kernel."""

import contextlib
import http.client
import json
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from enfilade.launch.tools.bench.frontend.instant import STALLING_TEMPERATURE
from enfilade.launch.tools.bench.frontend.servers import Server, instant_server, machine
from enfilade.launch.tools.bench.limits.cases import Case, below_limits, completion, past_limits
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.loader.folder import read_json
from enfilade.runtime.loader.hub import locate
from enfilade.runtime.sampling.params import MAX_CHOICES

MEMORY_CAP = 256 * 2**20
"""What the server may allocate while it refuses a request."""
_REPEATS = 5
"""Each request is sent this often. The report has the median time and the highest memory."""


class _Cost(NamedTuple):
    status: int
    message: str
    cpu_s: float
    megabytes: float


def run_limits_bench(model: str, context: int) -> dict[str, Any]:
    flags = "--max-num-seqs", str(MAX_CHOICES), "--tool-call-parser", "qwen3_coder"
    with _with_context(model, context) as folder, instant_server(folder, *flags) as server:
        _send(server, completion(structured_outputs={"choice": ["a"]}))  # It starts the threads and the mask process.
        refusals = [_refusal(server, name, case) for name, case in past_limits(context)]
        scaling = [_scaling(server, name, *sized) for name, sized in below_limits(context).items()]
        with _full_queue(server):
            refusals.append(_refusal(server, "A full queue", completion([1] * (context - 2), n=MAX_CHOICES)))
    about = {"format": "enfilade-bench-limits", "version": 1, "machine": machine(), "model": model, "context": context}
    return about | {"refusals": refusals, "scaling": scaling}


@contextlib.contextmanager
def _with_context(model: str, context: int) -> Iterator[str]:
    """A folder with the model's tokenizer, and a config that allows the context."""
    source = locate(model)
    with tempfile.TemporaryDirectory() as folder:
        for path in source.iterdir():
            if path.name != "config.json":
                Path(folder, path.name).symlink_to(path)
        config = read_json(source / "config.json")
        config.get("text_config", config)["max_position_embeddings"] = context
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def _refusal(server: Server, name: str, case: Case) -> dict[str, Any]:
    process = psutil.Process(server.pid)
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (_memory(server, "VmData") + MEMORY_CAP, hard))
    costs = [_measure(server, case) for _ in range(_REPEATS)]
    process.rlimit(psutil.RLIMIT_DATA, (soft, hard))
    if served := [cost for cost in costs if not 400 <= cost.status < 500]:
        raise EnfiladeError(f"{name}: the request was not refused, but got {served[0].status} {served[0].message}")
    cpu_s, megabytes = statistics.median(cost.cpu_s for cost in costs), max(cost.megabytes for cost in costs)
    cost = costs[0]._replace(cpu_s=cpu_s, megabytes=megabytes)
    return {"name": name, "request_bytes": len(case.data), **cost._asdict()}


def _scaling(server: Server, name: str, size: int, make: Any) -> dict[str, Any]:
    def median_cpu(own_size: int) -> float:
        costs = [_measure(server, make(own_size)) for _ in range(_REPEATS)]
        if failed := [cost for cost in costs if cost.status != 200]:
            raise EnfiladeError(f"{name}: the request got {failed[0].status} {failed[0].message}")
        return statistics.median(cost.cpu_s for cost in costs)

    small, large = median_cpu(size // 10), median_cpu(size)
    return {"name": name, "size": size, "tenth_cpu_s": small, "cpu_s": large, "ratio": large / small}


@contextlib.contextmanager
def _full_queue(server: Server) -> Iterator[None]:
    stalling = completion(n=MAX_CHOICES, temperature=STALLING_TEMPERATURE, stream=True)
    with contextlib.ExitStack() as open_calls:
        while open_calls.enter_context(_request(server, stalling)).status == 200:
            pass
        yield


def _measure(server: Server, case: Case) -> _Cost:
    Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # It resets the peak.
    resident, cpu = _memory(server, "VmRSS"), _cpu_seconds(server)
    status, message = _send(server, case)
    return _Cost(status, message, _cpu_seconds(server) - cpu, (_memory(server, "VmHWM") - resident) / 1e6)


def _send(server: Server, case: Case) -> tuple[int, str]:
    with _request(server, case) as response:
        return response.status, json.loads(response.read()).get("error", {}).get("message", "")


@contextlib.contextmanager
def _request(server: Server, case: Case) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        connection.request("POST", case.url, case.data)
        yield connection.getresponse()


def _memory(server: Server, field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text())
    return 1024 * int(kilobytes)


def _cpu_seconds(server: Server) -> float:
    """The CPU time of the server, its engine and the mask process. Linux derives a process's clock id from its pid."""
    pids = [server.pid, *(child.pid for child in psutil.Process(server.pid).children(recursive=True))]
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)
