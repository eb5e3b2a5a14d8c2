"""Servers to measure, each in a process of its own."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from enfilade.launch.access import KEY_VARIABLES
from enfilade.runtime.errors import EnfiladeError


class Server(NamedTuple):
    port: int
    pid: int


def machine() -> str:
    return f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"


def instant_server(model: str, *flags: str) -> AbstractContextManager[Server]:
    """`launch serve`, over a rank that computes nothing."""
    usual = "--port 0 --device cpu --load-format dummy --served-model-name bench --no-show-progress --worker-cls"
    worker = f"{__package__}.instant:InstantWorker"
    return serving("enfilade.launch", "serve", *usual.split(), worker, *flags, "--", model)


@contextmanager
def serving(module: str, *arguments: str) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with tempfile.NamedTemporaryFile() as log:
        child = subprocess.Popen([sys.executable, "-m", module, *arguments], stdout=log, stderr=log, env=environment)
        try:
            while not (found := re.search(r"Serving .* at \S+:(\d+)/v1", Path(log.name).read_text())):
                if child.poll() is not None:
                    raise EnfiladeError(f"the server did not start: {Path(log.name).read_text()[-500:].strip()}")
                time.sleep(0.1)
            yield Server(int(found[1]), child.pid)
        finally:
            child.kill()
            child.wait()
