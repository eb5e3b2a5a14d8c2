"""Importing this mends Triton's interpreter.

It gives a comparison its operands' type, and so cannot broadcast a scalar one into a mask.
"""

import triton.language as tl
from triton.runtime import interpreter

_binary_op = interpreter.InterpreterBuilder.binary_op


def _typed(*args):
    result = _binary_op(*args)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter.InterpreterBuilder.binary_op = _typed
