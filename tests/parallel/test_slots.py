"""Placement groups and the choice of GPUs, on a real Ray. The cases are in `slots.py`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.parallel.slots import MOCK_DRIVER

UUIDS = {"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-d,GPU-a,GPU-c"}
UNMASKED = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
AUTOSCALED = {"RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
AUTOSCALED["RAY_OVERRIDE_LABELS"] = '{"ray.io/node-group": "head"}'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("driver")
    build = ["g++", "-x", "c", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-"]
    subprocess.run(build, input=MOCK_DRIVER, text=True, check=True)

    def run(*cases, **variables):
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        env |= {"LD_LIBRARY_PATH": f"{folder}:{env.get('LD_LIBRARY_PATH', '')}", **variables}
        command = [sys.executable, "-m", "tests.parallel.slots", *cases]
        done = subprocess.run(
            command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr

    return run


def test_each_stage_is_a_bundle_of_neighbouring_gpus(run):
    run("in_order", **UUIDS)


@pytest.mark.full
@pytest.mark.parametrize("variables", [UNMASKED, UNMASKED | {"CUDA_VISIBLE_DEVICES": "3,1,0,2"}])
def test_gpus_are_found_where_ray_hides_none(run, variables):
    run("in_order", **variables)


@pytest.mark.full
def test_engines_place_at_once_and_in_given_groups_and_their_slots_go_with_them(run):
    run("side_by_side", "with_their_owner", "in_a_given_group")


@pytest.mark.full
def test_an_engine_recovers_inside_a_given_group(run, tiny_qwen3):
    run("an_engine_in_a_given_group", MODEL=str(tiny_qwen3))


@pytest.mark.full
def test_a_start_fails_once_the_autoscaler_refuses(run):
    run("beyond_the_autoscalers_limit", **AUTOSCALED)
