from importlib import import_module

import pytest
import torch

from enfilade.kernels import backends
from enfilade.kernels.cuda.kernel import Kernel
from tests.kernels import (
    emulator,
    interpreter,  # noqa: F401
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def volta(monkeypatch):
    """The backend for Volta, from its sm_70 PTX on any GPU. With no GPU, the emulator runs its CUDA kernels."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(Kernel, "load", emulator.load)
    with backends.choosing(backends.VOLTA):
        yield import_module("enfilade.kernels.sm70")


@pytest.fixture
def route(request, poisoned_scratch):
    """The ops of the route that a test names, by an indirect parameter."""
    return request.getfixturevalue("volta") if request.param == "sm70" else import_module("enfilade.kernels.triton")


@pytest.fixture(params=[backends.TRITON, pytest.param(backends.VOLTA, marks=pytest.mark.gpu)])
def either_build(request):
    """For the Triton kernels that both backends use: on a GPU, also from their sm_70 PTX."""
    given = request.node.callspec.params
    if request.param == backends.VOLTA and given.get("dtype", torch.float16) != torch.float16:
        pytest.skip("the sm70 route is for float16")
    with backends.choosing(request.param if torch.cuda.is_available() else None):
        yield


@pytest.fixture
def poisoned_scratch(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **options):
        x = new_empty(*args, **options)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
