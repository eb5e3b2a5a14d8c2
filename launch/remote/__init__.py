"""The `enfilade.v1` protocol, its Python client, and the commands that use it. Nothing here imports PyTorch."""
