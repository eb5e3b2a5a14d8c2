"""Whole engines on the route for Volta, with a card or without."""

import pytest
import torch

from enfilade.kernels import backends
from enfilade.kernels.cuda.kernel import Kernel
from tests.kernels import emulator, interpreter  # noqa: F401
from tests.probes import ProbeWorker

_CARD = torch.cuda.is_available()
ON_SM70 = {"dtype": "float16"} | ({"kernels": "sm70"} if _CARD else {"worker_cls": f"{__name__}:EmulatedWorker"})
sm70_anywhere = pytest.mark.gpu if _CARD else pytest.mark.full


class EmulatedWorker(ProbeWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        Kernel.load = emulator.load
        backends.choose(backends.VOLTA)
