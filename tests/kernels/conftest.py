import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def boolean_comparisons(monkeypatch):
    """Triton's interpreter gives a comparison its operands' type, and so cannot broadcast a scalar one into a mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(*args):
        result = binary_op(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", typed)


@pytest.fixture
def poisoned_scratch(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **options):
        x = new_empty(*args, **options)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
