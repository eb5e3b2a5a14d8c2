"""The private Ray, as the program that hosts it sees it."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import os, signal, stat, sys, time
import ray
from enfilade.parallel.executor import actors
from enfilade.parallel.errors import ConfigError
from enfilade.parallel.executor.group import WorkerSpec

signal.signal(signal.SIGTERM, handler := lambda *_: None)
actors._GPU_TIMEOUT, home = 0, os.environ["HOME"]
try:
    actors.RayRanks(64, 1, print, print).start(WorkerSpec("builtins:slice", None))
except ConfigError as error:
    print(str(error).partition(",")[0])
assert ray.util.get_node_ip_address() == "127.0.0.1"
assert signal.getsignal(signal.SIGTERM) is handler and os.environ["HOME"] == home
assert stat.S_IMODE(os.stat(os.environ["RAY_AUTH_TOKEN_PATH"]).st_mode) == 0o600
assert stat.S_IMODE(os.stat(os.path.dirname(os.environ["RAY_AUTH_TOKEN_PATH"])).st_mode) == 0o700
assert ray._private.worker._global_node.get_temp_dir_path().startswith(os.environ["RAY_AUTH_TOKEN_PATH"][:-5])
try:
    ray.get(ray.remote(num_cpus=0, max_retries=0)(lambda: os._exit(1)).remote())
except ray.exceptions.RayError:
    time.sleep(1)  # Ray's own account of the death comes by now.
"""


def test_it_leaves_a_program_that_imported_ray_its_signals_home_and_output():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "the ranks need 64 GPUs\n"), done.stderr
