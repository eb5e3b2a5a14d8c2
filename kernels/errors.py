"""The error of the kernels' compiler and loader."""


class KernelError(RuntimeError):
    """A CUDA kernel could not be compiled, loaded or started."""
