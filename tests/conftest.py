"""Settings and fixtures that every test folder shares."""

import atexit
import gc
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import settings

from enfilade.runtime.driver import startup
from tests.checkpoints import write_tiny
from tests.hybrid.tiny import write_hybrid

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# No test may find a cluster that the developer has started.
os.environ["ENFILADE_STATE_DIR"] = tempfile.mkdtemp(prefix="state-")
atexit.register(shutil.rmtree, os.environ["ENFILADE_STATE_DIR"], ignore_errors=True)
os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide what the tests import from the garbage collector, or it would walk all that whenever an engine closes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_sm70_compile.py", "test_manual.py"))


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its own types as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session", autouse=True)
def spare_warm_up():
    """Engines have no spare processes, each of which takes seconds of imports, unless a test asks for `spares`."""
    warm_up, startup._SPARE_WARM_UP = startup._SPARE_WARM_UP, None
    return warm_up


@pytest.fixture
def spares(spare_warm_up, monkeypatch):
    monkeypatch.setattr(startup, "_SPARE_WARM_UP", spare_warm_up)


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    """The folder of a tiny Qwen3 with a byte tokenizer."""
    return write_tiny(tmp_path_factory.mktemp("tiny-qwen3"))


@pytest.fixture
def copy(tiny_qwen3, tmp_path):
    """A copy of that folder, which a test may change."""
    return shutil.copytree(tiny_qwen3, tmp_path / "copy")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The same of a tiny Qwen3.5."""
    return write_hybrid(tmp_path_factory.mktemp("hybrid"))
