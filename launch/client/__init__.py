"""The Python client of `enfilade.v1`, and the commands that use it. Nothing here imports PyTorch."""
