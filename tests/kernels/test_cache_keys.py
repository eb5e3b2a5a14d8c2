"""A kernel is found in Triton's cache whatever the process has launched before it."""

import gc
import os
import subprocess
import sys

import pytest


def print_keys(backwards):
    import enfilade.kernels.invariant.triton  # noqa: F401
    from enfilade.kernels.triton.launching import _Kernel
    from enfilade.kernels.triton.offline import compile_only

    compile_only(90)
    kernels = {f"{each.module}.{each.__name__}": each for each in gc.get_objects() if type(each) is _Kernel}
    for name in sorted(kernels, reverse=backwards):
        kernels[name].create_binder()  # As a first launch does.
        print(name, kernels[name].cache_key)


@pytest.mark.full
def test_keys_do_not_depend_on_the_order_of_launches():
    def keys(order):
        command = [sys.executable, "-m", __name__, order]
        return sorted(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}).splitlines())

    forwards = keys("forwards")
    assert len(forwards) > 50 and forwards == keys("backwards")


if __name__ == "__main__":
    print_keys(sys.argv[1] == "backwards")
